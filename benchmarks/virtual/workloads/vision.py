"""A torchvision model, or timm:NAME, on random images."""

import torch
import torchvision
from loop import parser, train

p = parser()
p.add_argument("--size", type=int, default=224)
p.add_argument("--channels-last", action="store_true")
p.add_argument("--autotune", action="store_true")
args = p.parse_args()
torch.backends.cudnn.benchmark = args.autotune
layout = torch.channels_last if args.channels_last else torch.preserve_format
shape = (3, 16, args.size, args.size) if args.name == "r3d_18" else (3, args.size, args.size)
detects = any(word in args.name for word in ("rcnn", "retinanet", "fcos"))
segments = args.name.startswith(("fcn", "deeplab"))


def loss_of(model):
    images = torch.rand(args.batch, *shape, device="cuda").to(memory_format=layout)
    if detects:
        boxes = torch.tensor([[20.0, 30, 220, 260], [300, 310, 520, 700], [400, 50, 460, 120]], device="cuda")
        return sum(
            model(
                list(images), [{"boxes": boxes, "labels": torch.tensor([1, 2, 3], device="cuda")}] * args.batch
            ).values()
        )
    scores = model(images)["out"] if segments else model(images)
    return torch.nn.functional.cross_entropy(scores, torch.zeros_like(scores[:, 0], dtype=torch.long))


if args.name.startswith("timm:"):
    import timm

    network = timm.create_model(args.name[5:])
else:
    network = torchvision.models.get_model(args.name, **({"weights_backbone": None} if detects or segments else {}))
train(network.to(memory_format=layout), loss_of, args)
