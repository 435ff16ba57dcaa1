"""Denoisers and their autoencoders, as diffusers builds them.

Dimensions that are not diffusers' defaults are those of the pipelines' published configs, as copied in
lllyasviel/stable-diffusion-webui-forge; SD 3.5's follow diffusers' conversion script, and DiT's facebookresearch/DiT.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from preflight.sizing.model.names import size_name
from tools.networks.footprints import Subject

DOWNSCALE = 8  # pixels to a side of a latent
CLIP_TOKENS, T5_TOKENS = 77, 512
PASSES = ("full", "checkpointed", "adapters", "checkpointed adapters")

_VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
_VAE_16 = _VAE | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
_SD2 = {"attention_head_dim": (5, 10, 20, 20), "cross_attention_dim": 1024, "use_linear_projection": True}
_SDXL = {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "attention_head_dim": (5, 10, 20),
    "block_out_channels": (320, 640, 1280),
    "cross_attention_dim": 2048,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "projection_class_embeddings_input_dim": 2816,
    "transformer_layers_per_block": (1, 2, 10),
    "use_linear_projection": True,
}
_SD3 = {"num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 192}
_SD35_MEDIUM = _SD3 | {"qk_norm": "rms_norm", "pos_embed_max_size": 384, "dual_attention_layers": tuple(range(13))}
_SD35_LARGE = _SD3 | {
    "qk_norm": "rms_norm",
    "num_layers": 38,
    "num_attention_heads": 38,
    "caption_projection_dim": 2432,
}
_DIT = {"s": (12, 384, 6), "b": (12, 768, 12), "l": (24, 1024, 16), "xl": (28, 1152, 16)}  # layers, width, heads

_SD1_NAMES = (
    "stable-diffusion-v1-5 stable-diffusion-v1-4 stable-diffusion-1.5 sd-1.5 sd15 sd-v1-5 sd-v1-4 v1-5-pruned "
    "v1-5-pruned-emaonly"
)
_SDXL_NAMES = "stable-diffusion-xl-base-1.0 stable-diffusion-xl sdxl sd_xl_base_1.0 sdxl-base-1.0"


def subjects() -> Iterator[Subject]:
    """List them, the most used first."""
    clip_l, clip_h, clip_g, t5 = _clip(768, 12), _clip(1024, 23), _clip(1280, 32, projects=True), _t5_xxl()
    yield _vae("sd-vae sd-vae-ft-mse sd-vae-ft-ema sdxl-vae sdxl-vae-fp16-fix", _VAE)
    yield _vae("flux-vae sd3-vae", _VAE_16)
    unet = partial(_denoiser, "UNet2DConditionModel", _run_unet, "sd-vae")
    yield unet(_SD1_NAMES, 512, clip_l, {"cross_attention_dim": 768})
    yield unet(_SDXL_NAMES, 1024, clip_l + clip_g, _SDXL)
    flux = partial(_denoiser, "FluxTransformer2DModel", _run_flux, "flux-vae")
    yield flux("flux.1-dev flux-dev flux.1-kontext-dev flux.1-krea-dev", 1024, clip_l + t5, {"guidance_embeds": True})
    yield flux("flux.1-schnell flux-schnell", 1024, clip_l + t5, {})
    yield unet("stable-diffusion-2-1 stable-diffusion-2 sd-2.1", 768, clip_h, _SD2)
    yield unet("stable-diffusion-2-1-base stable-diffusion-2-base", 512, clip_h, _SD2)
    sd3, encoders = (
        partial(_denoiser, "SD3Transformer2DModel", _run_sd3, "flux-vae"),
        _clip(768, 12, True) + clip_g + t5,
    )
    yield sd3("stable-diffusion-3-medium sd3 sd3-medium", 1024, encoders, _SD3)
    yield sd3("stable-diffusion-3.5-medium sd3.5-medium", 1024, encoders, _SD35_MEDIUM)
    yield sd3("stable-diffusion-3.5-large sd3.5-large stable-diffusion-3.5-large-turbo", 1024, encoders, _SD35_LARGE)
    qwen = size_name("Qwen2.5-VL-7B")
    if qwen:  # its autoencoder is another, of about the same size
        yield _denoiser("QwenImageTransformer2DModel", _run_qwen, "flux-vae", "qwen-image", 1024, qwen.parameters, {})
    for size, (layers, width, heads) in _DIT.items():
        for patch in (2, 4, 8):
            build = partial(_dit, layers, width, heads, patch)
            names, frozen = f"dit-{size}/{patch} dit-{size}-{patch}-256", {"vae": "sd-vae"}
            yield Subject(names, "diffusers", build, _run_dit, 256, PASSES[:2], companions=dict(frozen))


def _build(class_name: str, dimensions: dict[str, Any]) -> Any:
    import diffusers

    return getattr(diffusers, class_name)(**dimensions)


def _denoiser(class_name: str, run: Any, vae: str, names: str, side: int, text: int, dimensions: Any) -> Subject:
    companions: dict[str, str | int] = {"vae": vae, "text_encoder": text}
    return Subject(names, "diffusers", partial(_build, class_name, dimensions), run, side, PASSES, True, companions)


def _vae(names: str, dimensions: dict[str, Any]) -> Subject:
    def encode(model: Any, batch: int, side: int, dtype: torch.dtype) -> Any:
        return model.encode(_input(dtype, batch, 3, side, side))

    return Subject(names, "diffusers", partial(_build, "AutoencoderKL", dimensions), encode, 512, ("inference",))


def _dit(layers: int, width: int, heads: int, patch: int) -> nn.Module:
    """diffusers gives every block its own embeddings of the step and the class. The original has one of each."""
    dimensions = {"num_layers": layers, "num_attention_heads": heads, "attention_head_dim": width // heads}
    model = _build("DiTTransformer2DModel", dimensions | {"patch_size": patch, "out_channels": 8})
    for block in model.transformer_blocks:
        block.norm1.emb = model.transformer_blocks[0].norm1.emb
    return model  # type: ignore[no-any-return]


def _count(model_class: Any, config: Any) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in model_class(config).parameters())


def _clip(width: int, layers: int, projects: bool = False) -> int:
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

    sizes: Any = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
    config = CLIPTextConfig(num_hidden_layers=layers, num_attention_heads=width // 64, **sizes)
    return _count(CLIPTextModelWithProjection if projects else CLIPTextModel, config)


def _t5_xxl() -> int:
    from transformers import T5Config, T5EncoderModel

    sizes: Any = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24, "feed_forward_proj": "gated-gelu"}
    return _count(T5EncoderModel, T5Config(**sizes))


def _input(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.zeros(shape, device="cuda", dtype=dtype)


def _latents(model: Any, batch: int, side: int, dtype: torch.dtype) -> torch.Tensor:
    return _input(dtype, batch, model.config.in_channels, side // DOWNSCALE, side // DOWNSCALE)


def _run_unet(model: Any, batch: int, side: int, dtype: torch.dtype) -> Any:
    prompt = _input(dtype, batch, CLIP_TOKENS, model.config.cross_attention_dim)
    added = {"text_embeds": _input(dtype, batch, 1280), "time_ids": _input(dtype, batch, 6)}  # only SDXL reads these
    return model(_latents(model, batch, side, dtype), _input(dtype, batch), prompt, added_cond_kwargs=added)


def _run_sd3(model: Any, batch: int, side: int, dtype: torch.dtype) -> Any:
    prompt = _input(dtype, batch, 2 * CLIP_TOKENS, model.config.joint_attention_dim)
    pooled = _input(dtype, batch, model.config.pooled_projection_dim)
    return model(_latents(model, batch, side, dtype), prompt, pooled, _input(dtype, batch))


def _run_flux(model: Any, batch: int, side: int, dtype: torch.dtype) -> Any:
    config, tokens = model.config, (side // DOWNSCALE // 2) ** 2
    return model(
        _input(dtype, batch, tokens, config.in_channels),
        _input(dtype, batch, T5_TOKENS, config.joint_attention_dim),
        _input(dtype, batch, config.pooled_projection_dim),
        timestep=_input(dtype, batch),
        img_ids=_input(dtype, tokens, 3),
        txt_ids=_input(dtype, T5_TOKENS, 3),
        guidance=_input(dtype, batch) if config.guidance_embeds else None,
    )


def _run_qwen(model: Any, batch: int, side: int, dtype: torch.dtype) -> Any:
    patches = side // DOWNSCALE // 2
    return model(
        _input(dtype, batch, patches**2, model.config.in_channels),
        _input(dtype, batch, T5_TOKENS, model.config.joint_attention_dim),
        timestep=_input(dtype, batch),
        img_shapes=[[(1, patches, patches)]] * batch,
    )


def _run_dit(model: Any, batch: int, side: int, dtype: torch.dtype) -> Any:
    return model(_latents(model, batch, side, dtype), _input(dtype, batch), _input(torch.long, batch))
