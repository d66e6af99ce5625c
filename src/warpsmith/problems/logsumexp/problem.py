"""Merges the partial log-sum-exps of a few ranks. So small that launches are all its cost."""

import torch
from torch import Tensor, nn

shape = (4, 10, 32)


class Model(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return torch.logsumexp(x, dim=self.dim)


def get_inputs() -> list[Tensor]:
    return [torch.randn(shape)]


def get_init_inputs() -> list[int]:
    return [0]
