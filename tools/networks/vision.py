"""The classifiers of timm and torchvision, and Ultralytics' detectors, as those libraries build them."""

import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from tools.networks.footprints import Subject, on_images

# The families that timm's training recipes and papers' baselines use.
_TIMM = (
    r"(?:se)?resnet(?:18|26|34|50|101|152|200)d?|(?:se)?resnext(?:50|101)_\d+x[48]d|wide_resnet\d+_2|resnest(?:50d|101e)",
    r"resnetv2_(?:50|101)|resnetrs(?:50|101)|res2net50_26w_4s|ecaresnet50d|cspdarknet53|darknet53|dla(?:34|60)|dpn(?:68|92)",
    r"densenet\d+|vgg\d+(?:_bn)?|inception_v[34]|inception_resnet_v2|xception(?:41|65)|hrnet_w(?:18|32)|repvgg_(?:a2|b0)",
    r"efficientnet_b[0-5]|tf_efficientnet_b[0-7]|tf_efficientnetv2_(?:[sml]|b0)|efficientnetv2_rw_[sm]|efficientnet_lite0",
    r"mobilenetv2_1[04]0|mobilenetv3_(?:small|large)_100|mobilenetv4_conv_(?:small|medium|large)|mnasnet_100|ghostnet_100",
    r"regnet[xy]_(?:002|004|008|016|032|040|080|160|320)|rexnet_100|mixnet_[sml]|dm_nfnet_f[01]|nfnet_l0|eca_nfnet_l0",
    r"convnext(?:v2)?_(?:atto|nano|tiny|small|base|large|xlarge|huge)|convmixer_768_32|poolformer_s(?:12|24)",
    r"vit_(?:tiny|small|base|large|huge)_patch(?:8|14|16|32)_(?:224|384)|vit_(?:base|large|huge)_patch1[46]_clip_224",
    r"vit_(?:small|base|large|giant)_patch14_dinov2|vit_(?:base_patch16|so400m_patch14)_siglip_224|eva02_(?:base|large)_patch14_224",
    r"deit3?_(?:tiny|small|base|large)(?:_distilled)?_patch16_224|deit_base_patch16_384|beit_(?:base|large)_patch16_224",
    r"swin_(?:tiny|small|base|large)_patch4_window\d+_\d+|swinv2_(?:tiny|small|base)_window(?:8|16)_256",
    r"mixer_[bl]16_224|resmlp_(?:12|24|36)_224|gmlp_s16_224|cait_s24_224|xcit_small_12_p16_224|pit_[sb]_224|pvt_v2_b[025]",
    r"maxvit_(?:tiny|small|base)_tf_224|coatnet_[012]_rw_224|mobilevit_(?:xxs|xs|s)|levit_(?:128|256)|twins_svt_(?:small|base)",
)
# Those that timm lacks, or names otherwise. Under a name that both have, timm's is measured.
_TORCHVISION = (
    r"alexnet|googlenet|squeezenet1_[01]|shufflenet_v2_x\w+|mnasnet1_0|mobilenet_v2|mobilenet_v3_\w+|efficientnet_b[67]"
    r"|efficientnet_v2_[sml]|regnet_[xy]_(?:400mf|800mf|1_6gf|3_2gf|8gf|16gf|32gf)|swin_(?:v2_)?[tsb]|vit_[bl]_\d+|maxvit_t"
)
_YOLO = {"yolov5": "nsmlx", "yolov8": "nsmlx", "yolov9": "tsmce", "yolov10": "nsmlx", "yolo11": "nsmlx"}
_YOLO |= {"yolo12": "nsmlx", "yolo26": "nsmlx"}
_YOLO_WITH_MASKS = ("yolov8", "yolo11")
YOLO_SIDE = 640


def timm_subjects() -> Iterator[Subject]:
    """List timm's. MAE and DeiT's scripts leave the side out of a ViT's name."""
    import timm

    for name in timm.list_models():
        if any(re.fullmatch(pattern, name) for pattern in _TIMM):
            names = f"{name} {name.removesuffix('_224')}" if re.fullmatch(r"vit_\w+_patch\d+_224", name) else name
            yield Subject(names, "timm", partial(timm.create_model, name), on_images)


def torchvision_subjects() -> Iterator[Subject]:
    """List torchvision's, at the size that their weights were trained for."""
    from torchvision import models

    for name in models.list_models(models):
        if re.fullmatch(_TORCHVISION, name):
            side = next(iter(models.get_model_weights(name))).transforms().crop_size[0]
            options = {"init_weights": False} if name == "googlenet" else {}
            yield Subject(name, "torchvision", partial(models.get_model, name, **options), on_images, side)


def yolo_subjects() -> Iterator[Subject]:
    """List the detectors. Their loss, which follows the number of labels, is not measured."""
    for family, scales in _YOLO.items():
        for scale in scales:
            name = family + scale
            names = f"{name} {name}u" if family == "yolov5" else name
            yield Subject(names, "ultralytics", partial(_yolo, name), on_images, YOLO_SIDE)
            if family in _YOLO_WITH_MASKS:
                yield Subject(f"{name}-seg", "ultralytics", partial(_yolo, f"{name}-seg"), on_images, YOLO_SIDE)


def _yolo(name: str) -> Any:
    os.environ["YOLO_OFFLINE"] = "true"
    from ultralytics.nn.tasks import DetectionModel, SegmentationModel

    return (SegmentationModel if name.endswith("-seg") else DetectionModel)(f"{name}.yaml", verbose=False)
