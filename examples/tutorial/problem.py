"""The slow model: RMS normalisation, written out in PyTorch's operators."""

import torch
from torch import nn

rows, width = 16384, 4096


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        mean_square = (x * x).mean(dim=-1, keepdim=True)
        return x * torch.rsqrt(mean_square + 1e-6) * self.weight


def get_inputs():
    return [torch.randn(rows, width)]


def get_init_inputs():
    return [width]
