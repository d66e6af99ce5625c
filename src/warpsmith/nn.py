"""The operators as modules."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from warpsmith.ops.core.checks import check_shape, check_tensors
from warpsmith.ops.edge_mlp.checks import AGGREGATIONS, Names, check_choice, check_nodes
from warpsmith.ops.edge_mlp.definition import pass_messages
from warpsmith.ops.edge_mlp.function import apply_layers, join_sides, list_edges
from warpsmith.ops.edge_mlp.graph import Graph
from warpsmith.ops.edges.plan import Form
from warpsmith.ops.edges.problem import Inputs
from warpsmith.ops.importance_sampling.function import Estimate, importance_sampling
from warpsmith.ops.l1_normalize.function import check_options, l1_normalize
from warpsmith.ops.logsumexp.function import logsumexp
from warpsmith.ops.pairwise_readout.checks import check_graph
from warpsmith.ops.pairwise_readout.function import (
    broadcast_mask,
    no_pair_features,
    pairwise_readout,
)
from warpsmith.ops.token_log_probs.checks import loss_options
from warpsmith.ops.token_log_probs.function import cross_entropy

__all__ = [
    "CrossEntropyLoss",
    "EdgeConv",
    "ImportanceSampling",
    "L1Norm",
    "LogSumExp",
    "PairwiseReadout",
]

_AFFINE = ("weight", "bias")
_EDGE_CONV_NAMES = Names(
    "x", "edge_index", "nn[0].weight", "nn[0].bias", "nn[2].weight", "nn[2].bias"
)
_READOUT_LAYERS: tuple[tuple[str, type[nn.Module]], ...] = (
    ("out_norm", nn.LayerNorm),
    ("fuse", nn.Sequential),
    ("fuse[0]", nn.Linear),
    ("fuse[1]", nn.SiLU),
    ("fuse[2]", nn.Linear),
)
_ACTIVATIONS = {
    nn.SiLU.forward: "silu",
    nn.ReLU.forward: "relu",
    nn.LeakyReLU.forward: "leaky_relu",
    nn.GELU.forward: "gelu",
    nn.Tanh.forward: "tanh",
}
_DISTRIBUTIONS = ("mix_weights", "mix_mus", "mix_stds", "q_mu", "q_std")


class L1Norm(nn.Module):
    """See `warpsmith.l1_normalize`."""

    def __init__(self, dim: int = 1, *, reduction: str = "mean", eps: float = 0.0) -> None:
        super().__init__()
        check_options(reduction, eps)
        self.dim, self.reduction, self.eps = dim, reduction, eps

    def forward(self, x: Tensor) -> Tensor:
        return l1_normalize(x, self.dim, reduction=self.reduction, eps=self.eps)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, reduction={self.reduction!r}, eps={self.eps}"


class LogSumExp(nn.Module):
    """See `warpsmith.logsumexp`."""

    def __init__(self, dim: int | Sequence[int] = 0, keepdim: bool = False) -> None:
        super().__init__()
        self.dim, self.keepdim = dim, keepdim

    def forward(self, x: Tensor) -> Tensor:
        return logsumexp(x, self.dim, self.keepdim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, keepdim={self.keepdim}"


class CrossEntropyLoss(nn.Module):
    """See `warpsmith.cross_entropy`. `weight` is a buffer, as in PyTorch's module."""

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
    ) -> None:
        super().__init__()
        loss_options(ignore_index, reduction, label_smoothing, z_loss, softcap)
        self.register_buffer("weight", weight)
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.z_loss, self.softcap = label_smoothing, z_loss, softcap

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(input, target, self.weight, **self._options())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())

    def _options(self) -> dict[str, Any]:
        names = ("ignore_index", "reduction", "label_smoothing", "z_loss", "softcap")
        return {name: getattr(self, name) for name in names}


class ImportanceSampling(nn.Module):
    """See `warpsmith.importance_sampling`. The distributions' tensors are buffers, unless one is
    given as a `Parameter`. The defaults take the device and dtype of those given."""

    mix_weights: Tensor
    mix_mus: Tensor
    mix_stds: Tensor
    q_mu: Tensor
    q_std: Tensor

    def __init__(
        self,
        dim: int,
        num_components: int = 3,
        *,
        mix_weights: Tensor | None = None,
        mix_mus: Tensor | None = None,
        mix_stds: Tensor | None = None,
        q_mu: Tensor | None = None,
        q_std: Tensor | None = None,
    ) -> None:
        super().__init__()
        if num_components < 1:
            raise ValueError(f"num_components must be at least 1, not {num_components}")
        self.dim, self.num_components = dim, num_components
        table = (num_components, dim)
        buffers = (
            ("mix_weights", mix_weights, table[:1], "(K,)", lambda s: torch.ones(s) / s[0]),
            ("mix_mus", mix_mus, table, "(K, D)", lambda s: 2 * torch.randn(s)),
            ("mix_stds", mix_stds, table, "(K, D)", torch.ones),
            ("q_mu", q_mu, table[1:], "(D,)", torch.zeros),
            ("q_std", q_std, table[1:], "(D,)", lambda s: 3 * torch.ones(s)),
        )
        given = {name: _adopt(value) for name, value, *_ in buffers if value is not None}
        like = next(iter(given.values()), torch.empty(0))
        for name, _, shape, symbols, default in buffers:
            value = given[name] if name in given else default(shape).to(like)
            check_shape(name, value, shape, symbols)
            if isinstance(value, nn.Parameter):
                self.register_parameter(name, value)
            else:
                self.register_buffer(name, value)

    def forward(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the effective sample size."""
        mean, ess, _ = self.estimate(samples)
        return mean, ess

    def estimate(self, samples: Tensor) -> Estimate:
        return importance_sampling(samples, *_read(self, _DISTRIBUTIONS))

    def extra_repr(self) -> str:
        return f"dim={self.dim}, num_components={self.num_components}"


class PairwiseReadout(nn.Module):
    """See `warpsmith.pairwise_readout`. `fuse` and `out_norm` hold the parameters under the plain
    module's names, so its checkpoints load. If one of their layers is swapped or has a
    hook, the layers are called as the plain module calls them, with a warning."""

    def __init__(
        self,
        dim: int,
        pair_dim: int,
        hidden: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, device=device, dtype=dtype)
        self.fuse = nn.Sequential(
            linear(2 * dim + pair_dim, hidden), nn.SiLU(), linear(hidden, dim)
        )
        self.out_norm = nn.LayerNorm(dim, device=device, dtype=dtype)

    def forward(
        self, nodes: Tensor, pair_feats: Tensor | None = None, edge_mask: Tensor | None = None
    ) -> Tensor:
        fuse, norm = _read(self, ("fuse", "out_norm"))
        layers = (norm, fuse, *fuse._modules.values())
        if not (odd := _odd_readout_layer(layers)):
            _, _, first, _, second = layers
            rest = [
                *_read(first, _AFFINE),
                *_read(second, _AFFINE),
                *_read(norm, _AFFINE),
                norm.eps,
            ]
            if rest[1] is not None and rest[3] is not None and rest[5] is not None:
                return pairwise_readout(nodes, pair_feats, edge_mask, *rest)
            odd = "a layer with no bias"
        if not torch.compiler.is_compiling():
            message = f"PairwiseReadout runs as plain PyTorch, because of {odd}."
            warnings.warn(message, stacklevel=1)
        return self._call_layers(nodes, pair_feats, edge_mask)

    def _call_layers(
        self, nodes: Tensor, pair_feats: Tensor | None, edge_mask: Tensor | None
    ) -> Tensor:
        pair_feats = no_pair_features(nodes) if pair_feats is None else pair_feats
        check_tensors(nodes=nodes, pair_feats=pair_feats)
        if (edge_mask := broadcast_mask(edge_mask, nodes)) is not None:
            check_tensors(edge_mask=edge_mask)
        check_graph(nodes, pair_feats, edge_mask)
        ends = torch.broadcast_tensors(nodes[:, :, None], nodes[:, None])
        edges = torch.cat([*ends, pair_feats], -1)
        if nodes.shape[1] == 0:  # amax refuses an empty dimension.
            pooled = self.fuse(edges).sum(2)
        elif edge_mask is None:
            pooled = self.fuse(edges).amax(2)
        else:
            dead = ~(edge_mask >= 0.5)[..., None]
            # NaN on a masked edge would reach the gradients. Other values stay, for a batch norm.
            edges = edges.masked_fill(dead & ~edges.isfinite(), 0)
            pooled = self.fuse(edges).masked_fill(dead, -torch.inf).amax(2)
            pooled = pooled.masked_fill(dead.all(2), 0)
        out: Tensor = nodes + self.out_norm(pooled)
        return out


class EdgeConv(nn.Module):
    """PyTorch Geometric's `EdgeConv`: `out[i]` is the `aggr` of `nn([x[i], x[j] − x[i]])` over the
    edges from some j to i. Like PyG's, it resets the parameters of `nn`.

    A `Sequential` of a Linear, an activation and a Linear runs on `warpsmith.edge_mlp`. Any other
    `nn` is called on all edges, and `repr` says which it is.
    """

    def __init__(self, nn: Callable[[Tensor], Tensor], aggr: str = "max") -> None:
        super().__init__()
        if not callable(nn):
            raise TypeError(f"nn must be a module or a function, not {type(nn).__name__}")
        check_choice("aggr", aggr, AGGREGATIONS)
        self.nn, self.aggr = nn, aggr
        self.reset_parameters()

    def __init_subclass__(cls) -> None:
        if steps := [name for name in ("message", "aggregate", "update") if hasattr(cls, name)]:
            raise TypeError(
                f"{cls.__name__}.{steps[0]} would never be called: this EdgeConv is no "
                "MessagePassing layer. Override forward, or derive from PyG's EdgeConv"
            )

    def reset_parameters(self) -> None:
        _reset(self.nn)

    def forward(self, x: Tensor | tuple[Tensor, Tensor], edge_index: Tensor | Graph) -> Tensor:
        """`x` is (N, D), or the sources and the targets of a bipartite graph."""
        if isinstance(x, tuple | list):
            return self._convolve(*join_sides(*x, edge_index))[: x[1].shape[0]]
        return self._convolve(x, edge_index)

    def _convolve(self, x: Tensor, edge_index: Tensor | Graph) -> Tensor:
        check_nodes("x", x)
        check_choice("aggr", self.aggr, AGGREGATIONS)
        mlp: Any = self.nn
        if _odd_mlp_layer(mlp):
            return pass_messages(
                lambda own, other: mlp(torch.cat((own, other - own), dim=1)),
                x,
                list_edges("edge_index", edge_index, x),
                self.aggr,
            )
        first, activation, second = mlp._modules.values()
        weight, bias = _read(first, _AFFINE)
        if weight.shape[1] != 2 * x.shape[1]:
            raise ValueError(
                f"nn takes {weight.shape[1]} features, but x has {x.shape[1]} for each of two ends"
            )
        name = _ACTIVATIONS[type(activation).forward]
        if name == "gelu" and activation.approximate == "tanh":
            name = "gelu_tanh"
        slope = float(activation.negative_slope) if name == "leaky_relu" else 0.0
        inputs = Inputs(x, None, weight, bias, *_read(second, _AFFINE))
        form = Form(name, slope, differences=True)
        return apply_layers(inputs, edge_index, form, self.aggr, _EDGE_CONV_NAMES)

    def extra_repr(self) -> str:
        odd = _odd_mlp_layer(self.nn)
        return f"aggr={self.aggr!r}, " + (f"plain PyTorch because of {odd}" if odd else "fused")


def _reset(module: Any) -> None:
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    elif isinstance(module, nn.Module):
        for child in module.children():
            _reset(child)


def _odd_readout_layer(layers: Sequence[nn.Module]) -> str | None:
    if len(layers) != len(_READOUT_LAYERS):
        return "fuse, which is no Sequential of a Linear, a SiLU and a Linear"
    return _odd_layer(layers, _READOUT_LAYERS)


def _odd_mlp_layer(mlp: Any) -> str | None:
    if not isinstance(mlp, nn.Sequential) or len(mlp._modules) != 3:
        return "nn, which is no Sequential of a Linear, an activation and a Linear"
    layers: list[Any] = [mlp, *mlp._modules.values()]
    activation = type(layers[2])
    if activation.forward not in _ACTIVATIONS:
        return f"nn[1], which is a {activation.__name__}"
    kinds = (nn.Sequential, nn.Linear, activation, nn.Linear)
    return _odd_layer(layers, list(zip(("nn", "nn[0]", "nn[1]", "nn[2]"), kinds, strict=True)))


def _odd_layer(
    layers: Sequence[nn.Module], expected: Sequence[tuple[str, type[nn.Module]]]
) -> str | None:
    """The first of the layers that does something else than the kernels do."""
    for layer, (name, kind) in zip(layers, expected, strict=True):
        if type(layer).forward is not kind.forward:
            return f"{name}, which is a {type(layer).__name__} in place of nn.{kind.__name__}"
        hooked = layer._forward_pre_hooks or layer._forward_hooks or layer._backward_hooks
        if hooked or layer._backward_pre_hooks or "forward" in layer.__dict__:
            return f"{name}, which has a hook"
    return None


def _read(module: nn.Module, names: Sequence[str]) -> list[Any]:
    """The attributes, without `Module.__getattr__` where that can be: it takes a microsecond for
    each, and a whole small call takes ten."""
    if not torch.compiler.is_compiling():
        for store in (module._parameters, module._buffers, module._modules):
            if names[0] in store:
                try:
                    return [store[name] for name in names]
                except KeyError:  # Some lie elsewhere, such as behind a parametrization.
                    break
    return [getattr(module, name) for name in names]


def _adopt(value: Tensor) -> Tensor:
    """A copy of a plain tensor, so that loading a checkpoint leaves the caller's alone."""
    tensor = torch.as_tensor(value)
    if not (tensor.requires_grad or isinstance(tensor, nn.Parameter)):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())
