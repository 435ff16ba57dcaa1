"""Small models of three kinds, for comparing a trace with a real step."""

import torch
from torch import nn


def _block(inputs, outputs, norm, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm(outputs), nn.ReLU())


def _group_norm(channels):
    return nn.GroupNorm(4, channels)


def cnn():
    widths = [(3, 16, 1), (16, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)]
    blocks = [_block(inputs, outputs, nn.BatchNorm2d, stride) for inputs, outputs, stride in widths]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 10))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(self._double(*widths) for widths in [(3, 16), (16, 32), (32, 64)])
        self.up = nn.ModuleList(self._double(*widths) for widths in [(96, 32), (48, 16)])
        self.head = nn.Conv2d(16, 3, 1)

    @staticmethod
    def _double(inputs, outputs):
        return nn.Sequential(_block(inputs, outputs, _group_norm), _block(outputs, outputs, _group_norm))

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for block in self.up:
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], dim=1))
        return self.head(x)


def unet():
    return UNet()


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(1000, 128), nn.TransformerEncoder(layer, 4), nn.Linear(128, 1000))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 1000}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2))
