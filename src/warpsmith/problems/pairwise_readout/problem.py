"""A dense scene-graph readout: an MLP on every pair of nodes, then each node's largest message."""

import torch
from torch import Tensor, nn

batch_size = 4
num_nodes = 24
dim = 96
pair_dim = 16
hidden = 192


class Model(nn.Module):
    def __init__(self, dim: int, pair_dim: int, hidden: int) -> None:
        super().__init__()
        self.fuse = nn.Sequential(
            nn.Linear(2 * dim + pair_dim, hidden), nn.SiLU(), nn.Linear(hidden, dim)
        )
        self.out_norm = nn.LayerNorm(dim)

    def forward(self, nodes: Tensor, pair_feats: Tensor, edge_mask: Tensor) -> Tensor:
        count = nodes.shape[1]
        own = nodes[:, :, None].expand(-1, -1, count, -1)
        other = nodes[:, None].expand(-1, count, -1, -1)
        messages = self.fuse(torch.cat([own, other, pair_feats], dim=-1))
        pooled = messages.masked_fill(edge_mask[..., None] < 0.5, -torch.inf).amax(dim=2)
        out: Tensor = nodes + self.out_norm(pooled)
        return out


def get_inputs() -> list[Tensor]:
    pairs = (batch_size, num_nodes, num_nodes)
    return [
        torch.randn(batch_size, num_nodes, dim),
        torch.randn(*pairs, pair_dim),
        (torch.rand(pairs) < 0.7).float(),
    ]


def get_init_inputs() -> list[int]:
    return [dim, pair_dim, hidden]
