"""Trains a point-cloud classifier twice from one start: with our EdgeConv, and with PyG's.

Each cloud is drawn from a sphere, a cube or a cylinder, and every point is joined to its nearest
neighbours. This needs PyTorch Geometric: pip install torch-geometric
"""

import argparse

import torch
import torch.nn.functional as F
import torch_geometric
from torch import Tensor, nn

import warpsmith as ws

SHAPES, CLOUDS, POINTS, NEIGHBOURS, WIDTH = 3, 12, 48, 6, 32


class Classifier(nn.Module):
    def __init__(self, edge_conv: type[nn.Module]) -> None:
        super().__init__()
        self.first = edge_conv(mlp(3), aggr="max")
        self.second = edge_conv(mlp(WIDTH), aggr="mean")
        self.classify = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, SHAPES))

    def forward(self, points: Tensor, edges: Tensor | ws.Graph) -> Tensor:
        features = self.second(self.first(points, edges), edges)
        return self.classify(features.view(CLOUDS, POINTS, WIDTH).mean(dim=1))


def mlp(dim: int) -> nn.Module:
    return nn.Sequential(nn.Linear(2 * dim, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))


def random_clouds(device: str) -> tuple[Tensor, Tensor]:
    """A direction over its length in some norm lies on that norm's unit ball."""
    labels = torch.arange(CLOUDS, device=device) % SHAPES
    rays = torch.randn(CLOUDS, POINTS, 3, device=device)
    cylinder = torch.maximum(rays[..., :2].norm(dim=-1), rays[..., 2].abs())
    norms = torch.stack([rays.norm(dim=-1), rays.abs().amax(dim=-1), cylinder], dim=1)
    return rays / norms[torch.arange(CLOUDS), labels, :, None], labels


def nearest_neighbours(clouds: Tensor) -> Tensor:
    """An `edge_index` over the points of all clouds."""
    nearest = torch.cdist(clouds, clouds).topk(NEIGHBOURS, largest=False).indices
    targets = torch.arange(CLOUDS * POINTS, device=clouds.device).view(CLOUDS, POINTS, 1)
    return torch.stack(torch.broadcast_tensors(targets[:, :1] + nearest, targets)).flatten(1)


def train_step(model: Classifier, optimizer: torch.optim.Optimizer, *batch: Tensor) -> float:
    *inputs, labels = batch
    loss = F.cross_entropy(model(*inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=80)
    args = parser.parse_args()

    torch.manual_seed(0)
    theirs = Classifier(torch_geometric.nn.EdgeConv).to(args.device)
    ours = Classifier(ws.nn.EdgeConv).to(args.device)
    ours.load_state_dict(theirs.state_dict())
    runs = [(model, torch.optim.SGD(model.parameters(), lr=0.05)) for model in (ours, theirs)]

    print("step  our loss  PyG's loss")
    for step in range(args.steps + 1):
        clouds, labels = random_clouds(args.device)
        points, edge_index = clouds.flatten(0, 1), nearest_neighbours(clouds)
        graph = ws.Graph.from_edge_index(edge_index, len(points))  # Sorted once, for both layers.
        our_loss = train_step(*runs[0], points, graph, labels)
        their_loss = train_step(*runs[1], points, edge_index, labels)
        if step % 10 == 0:
            print(f"{step:4}  {our_loss:8.5f}  {their_loss:10.5f}")


if __name__ == "__main__":
    main()
