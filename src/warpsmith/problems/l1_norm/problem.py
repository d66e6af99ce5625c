"""Each row over its mean magnitude: 8 GiB in and 8 GiB out, in rows of an odd length."""

import torch
from torch import Tensor, nn

batch_size = 32768
dim = 65535


class Model(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / x.abs().mean(dim=1, keepdim=True)


def get_inputs() -> list[Tensor]:
    return [torch.rand(batch_size, dim)]


def get_init_inputs() -> list[int]:
    return []
