"""Diffusion with a frozen VAE, a recurrent model and a 3-D convolutional one."""

from itertools import pairwise

import torch
from loop import parser, train
from torch import nn

p = parser()
p.add_argument("--size", type=int, default=512)
args = p.parse_args()


def diffusion():
    import diffusers

    with torch.device("cuda"):
        unet = diffusers.UNet2DConditionModel(cross_attention_dim=768)
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        vae = diffusers.AutoencoderKL(
            block_out_channels=[128, 256, 512, 512], layers_per_block=2, **blocks
        ).requires_grad_(False)
    if args.checkpoint:
        unet.enable_gradient_checkpointing()

    def loss_of(model):
        latents = vae.encode(torch.rand(args.batch, 3, args.size, args.size, device="cuda")).latent_dist.sample()
        times, text = torch.randint(1000, (args.batch,), device="cuda"), torch.randn(args.batch, 77, 768, device="cuda")
        return nn.functional.mse_loss(model(latents, times, text).sample.float(), torch.randn_like(latents).float())

    return unet, loss_of


def lstm():
    model = nn.LSTM(1024, 1024, 3, bidirectional=True)
    return (
        model,
        lambda model: model(torch.randn(args.size, args.batch, 1024, device="cuda"))[0].float().square().mean(),
    )


def volume():
    widths = [1, 32, 32, 64, 64, 32, 4]
    layers = [
        nn.Sequential(nn.Conv3d(a, b, 3, padding=1), nn.InstanceNorm3d(b), nn.LeakyReLU()) for a, b in pairwise(widths)
    ]
    return nn.Sequential(
        *layers
    ), lambda model: model(torch.randn(args.batch, 1, *[args.size] * 3, device="cuda")).float().mean()


train(*{"diffusion": diffusion, "lstm": lstm, "volume": volume}[args.name](), args)
