"""Trains a scene-graph model twice from one start: with the fused readout, and with a plain one.

Each scene holds objects of random classes at random places, joined by an edge where they are
near. The model learns to name the class of each object's nearest neighbour.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import warpsmith as ws

CLASSES, DIM, PAIR_DIM, HIDDEN = 5, 32, 3, 64


class PlainReadout(nn.Module):
    """What `ws.nn.PairwiseReadout` replaces. It stores a message for every pair."""

    def __init__(self, dim: int, pair_dim: int, hidden: int) -> None:
        super().__init__()
        self.fuse = nn.Sequential(
            nn.Linear(2 * dim + pair_dim, hidden), nn.SiLU(), nn.Linear(hidden, dim)
        )
        self.out_norm = nn.LayerNorm(dim)

    def forward(self, nodes: Tensor, pair_feats: Tensor, edge_mask: Tensor) -> Tensor:
        receivers, senders = torch.broadcast_tensors(nodes[:, :, None], nodes[:, None])
        messages = self.fuse(torch.cat([receivers, senders, pair_feats], dim=-1))
        pooled = messages.masked_fill(~edge_mask[..., None], -torch.inf).amax(dim=2)
        return nodes + self.out_norm(pooled)


class SceneModel(nn.Module):
    def __init__(self, readout: nn.Module) -> None:
        super().__init__()
        self.embed = nn.Embedding(CLASSES, DIM)
        self.readout = readout
        self.classify = nn.Linear(DIM, CLASSES)

    def forward(self, classes: Tensor, pair_feats: Tensor, edge_mask: Tensor) -> Tensor:
        return self.classify(self.readout(self.embed(classes), pair_feats, edge_mask))


def random_scenes(scenes: int, objects: int, device: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    classes = torch.randint(CLASSES, (scenes, objects), device=device)
    places = 4 * torch.rand(scenes, objects, 2, device=device)
    offsets = places[:, None] - places[:, :, None]
    distances = offsets.norm(dim=-1)
    pair_feats = torch.cat([offsets, distances[..., None]], dim=-1)
    distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
    nearest = distances.min(dim=2)
    # Every object keeps an edge: for one with none, the plain module would give NaN.
    edge_mask = distances <= nearest.values[..., None] + 0.5
    return classes, pair_feats, edge_mask, classes.gather(1, nearest.indices)


def train_step(model: SceneModel, optimizer: torch.optim.Optimizer, *scenes: Tensor) -> float:
    *inputs, labels = scenes
    loss = F.cross_entropy(model(*inputs).flatten(0, 1), labels.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    torch.manual_seed(0)
    plain = SceneModel(PlainReadout(DIM, PAIR_DIM, HIDDEN)).to(args.device)
    fused = SceneModel(ws.nn.PairwiseReadout(DIM, PAIR_DIM, HIDDEN)).to(args.device)
    fused.load_state_dict(plain.state_dict())
    runs = [(model, torch.optim.SGD(model.parameters(), lr=0.04)) for model in (fused, plain)]

    print("step  fused loss  plain loss")
    for step in range(args.steps + 1):
        scenes = random_scenes(16, 12, args.device)
        fused_loss, plain_loss = (train_step(*run, *scenes) for run in runs)
        if step % 10 == 0:
            print(f"{step:4}  {fused_loss:10.5f}  {plain_loss:10.5f}")


if __name__ == "__main__":
    main()
