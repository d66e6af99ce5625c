"""Plain PyTorch under Warpsmith's torch.compile backend, beside the same code under Inductor."""

import importlib.util
import math
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

import warpsmith as ws
from warpsmith.bench.operators.language_models import CrossEntropy, TokenLogProbs
from warpsmith.bench.programs import chain_step, sinkhorn
from warpsmith.bench.targets import AS_FAST_AS_COMPILED, Target
from warpsmith.bench.workload import Case, Cost, Function, Tensors, Workload, randn
from warpsmith.runtime.loaded_plan import load_plan

_VOCABULARY = 151936


class Compiled(Case):
    """Ours is the plain code under a backend."""

    operator = "backend"
    cold = False
    """Whether the time is that of the first call, with empty caches."""

    @cached_property
    def compiled(self) -> Function:
        return _compile(self.plain, ws.backend)

    def ours(self, *inputs: Tensor) -> Any:
        return self.compiled(*inputs)

    @staticmethod
    def workloads(small: bool) -> list[Workload]:
        """Those with `targets` are timed forward, and the others with backward."""
        return list(_workloads(shrink=32 if small else 1))

    @classmethod
    def standard(cls) -> list[Workload]:
        return cls.workloads(small=False)

    @classmethod
    def quick(cls) -> list[Case]:
        return [workload.case for workload in cls.workloads(small=True)]

    @classmethod
    def sweep(cls, rng: random.Random, max_bytes: int) -> Iterator[Any]:
        return iter(())


def _compile(function: Function, backend: Any) -> Function:
    return torch.compile(function, backend=backend, dynamic=False, fullgraph=True)


@contextmanager
def empty_caches() -> Iterator[None]:
    """Those of Dynamo, Inductor, Triton and our kernels."""
    from torch._inductor.utils import fresh_cache

    torch.compiler.reset()
    load_plan.cache_clear()
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, WARPSMITH_CACHE_DIR=folder),
        fresh_cache(),
    ):
        yield


class _Input(NamedTuple):
    """Normal numbers, or with `classes` uniform labels. It gets no gradient if it is `prepared`."""

    shape: tuple[int, ...]
    classes: int = 0
    prepared: Callable[[Tensor], Tensor] | None = None
    scale: float = 1.0

    def draw(self, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
        if self.classes:
            device = generator.device
            return torch.randint(self.classes, self.shape, generator=generator, device=device)
        x = randn(generator, dtype, *self.shape).mul_(self.scale)
        return self.prepared(x) if self.prepared else x


@dataclass(frozen=True)
class _Function(Compiled):
    title: str
    function: Function
    operands: tuple[_Input, ...]
    dtype: torch.dtype = torch.float32
    passes: tuple[float, float] = (0, 0)
    """Bytes to move, forward and with backward, over the first input's. 0 means no roofline."""
    by_sample: bool = False
    cold: bool = False

    @property
    def label(self) -> str:
        shape = "×".join(map(str, self.operands[0].shape))
        return f"{'cold compilation of ' * self.cold}{self.title} {shape}"

    @property
    def constants(self) -> frozenset[int]:  # type: ignore[override]
        return frozenset(k for k, x in enumerate(self.operands) if x.classes or x.prepared)

    @property
    def input_bytes(self) -> int:
        return math.prod(self.operands[0].shape) * self.dtype.itemsize

    def cost(self, backward: bool) -> Cost:
        return Cost(0 if self.cold else round(self.passes[backward] * self.input_bytes))

    def inputs(self, generator: torch.Generator) -> Tensors:
        return tuple(operand.draw(generator, self.dtype) for operand in self.operands)

    def plain(self, *inputs: Tensor) -> Tensor | Tensors:
        return self.function(*inputs)

    def independent_axes(self) -> tuple[int, int] | None:
        return (0, 0) if self.by_sample else None


@dataclass(frozen=True)
class _WithOperator(_Function):
    """The function's first argument is `ws.logsumexp` for ours, and PyTorch's for the baselines."""

    under_inductor: bool = False

    @property
    def label(self) -> str:
        return f"{super().label} with ws.logsumexp{' under Inductor' * self.under_inductor}"

    @cached_property
    def compiled(self) -> Function:
        backend = "inductor" if self.under_inductor else ws.backend
        return _compile(partial(self.function, ws.logsumexp), backend)

    def plain(self, *inputs: Tensor) -> Tensor | Tensors:
        return self.function(torch.logsumexp, *inputs)


class _Entropy(Compiled, TokenLogProbs):
    @property
    def label(self) -> str:
        return f"log-probability and entropy {super().label}"


class _CrossEntropy(Compiled, CrossEntropy):
    @property
    def label(self) -> str:
        return f"cross-entropy {super().label}"

    def rivals(self) -> list[Any]:
        return []


@dataclass(frozen=True)
class _CausalModel(Compiled):
    """The loss of a Hugging Face model with random weights. Its inputs are tokens and weights."""

    constants = frozenset({0})

    batch: int
    length: int
    width: int
    vocabulary: int
    dtype: torch.dtype = torch.bfloat16

    @property
    def label(self) -> str:
        return f"Qwen3 of 2 layers {self.batch}×{self.length}×{self.width} V={self.vocabulary}"

    @property
    def input_bytes(self) -> int:
        return self.batch * self.length * self.vocabulary * self.dtype.itemsize

    def cost(self, backward: bool) -> Cost:
        return Cost(0)

    def inputs(self, generator: torch.Generator) -> Tensors:
        # Dynamo can't trace the model's construction, and `plain` does not know the device.
        model = vars(self)["model"] = causal_model(self.width, self.vocabulary, generator.device)
        weights = (
            _Input(tuple(p.shape), scale=0.02).draw(generator, self.dtype) + (p.ndim == 1)
            for p in model.parameters()
        )
        tokens = _Input((self.batch, self.length), self.vocabulary).draw(generator, self.dtype)
        return tokens, *weights

    def plain(self, *inputs: Tensor) -> Tensor:
        model, (tokens, *weights) = self.model, inputs  # type: ignore[attr-defined]
        named = dict(zip(dict(model.named_parameters()), weights, strict=True))
        loss: Tensor = torch.func.functional_call(model, named, tokens, {"labels": tokens}).loss
        return loss


def causal_model(width: int, vocabulary: int, device: torch.device | str) -> Any:
    """A Qwen3 of two layers, made from its config."""
    transformers = importlib.import_module("transformers")
    config = transformers.Qwen3Config(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=width // 4,
        use_cache=False,
    )
    with torch.device(device):
        return transformers.Qwen3ForCausalLM(config)


def _workloads(shrink: int) -> Iterator[Workload]:
    """`shrink` divides every size that is over 32."""

    def cut(size: int) -> int:
        return max(size // shrink, min(size, 32))

    def normal(*shape: int, **options: Any) -> _Input:
        return _Input(tuple(map(cut, shape)), **options)

    def labels(count: int, classes: int) -> _Input:
        return _Input((cut(count),), cut(classes))

    even = (AS_FAST_AS_COMPILED,)
    for case in _single_layers(normal, labels):
        yield Workload(case, even)
    for rows, words in (8192, 50257), (8192, _VOCABULARY):
        yield Workload(_Entropy(cut(rows), cut(words)), (), (Target("vs_compiled", 2.5),))
    for rows, words in (16384, 32000), (8192, 50257), (8192, _VOCABULARY), (4096, 262144):
        yield Workload(_CrossEntropy(cut(rows), cut(words)), (), (Target("vs_compiled", 1.2),))
    for case in (*_model_parts(normal, labels), *_with_logsumexp(normal, labels)):
        yield Workload(case, (), even)
    if importlib.util.find_spec("transformers"):
        model = _CausalModel(8, cut(512), cut(512), cut(150_000))
        yield Workload(model, (), (Target("vs_compiled", 1),))

    patient = (Target("vs_compiled", 1 / 1.3),)
    cold = partial(_Function, cold=True)
    image, affine = normal(8, 64, 256, 256), [normal(64)] * 2
    yield Workload(cold("softmax", _softmax, (normal(1024, 32768),)), patient)
    yield Workload(cold("group norm", _group_norm, (image, *affine)), patient)
    entropy, logits = _Entropy(0, 0).plain, (normal(1024, 50257), labels(1024, 50257))
    yield Workload(cold("entropy", entropy, logits, torch.bfloat16), (), patient)


_Maker = Callable[..., _Input]


def _single_layers(normal: _Maker, labels: _Maker) -> Iterator[Case]:
    """The norms, reductions and losses of KernelBench's first level, at its sizes."""

    def layer(title: str, passes: float, function: Function, *operands: _Input) -> _Function:
        return _Function(title, function, operands, passes=(passes, 0))

    def by_sample(title: str, passes: float, function: Function, x: _Input) -> Case:
        return replace(layer(title, passes, function, x), by_sample=True)

    logits, images, rows = normal(4096, 393216), normal(112, 64, 512, 512), normal(32768, 65535)
    affine = [normal(64)] * 2
    yield by_sample("softmax", 2, _softmax, logits)
    yield by_sample("log_softmax", 2, lambda x: x.log_softmax(1), logits)
    running = normal(64), normal(64, prepared=torch.abs)
    yield layer("batch norm", 2, _batch_norm, normal(64, 64, 512, 512), *affine, *running)
    yield by_sample("instance norm", 2, functional.instance_norm, images)
    yield layer("group norm", 2, _group_norm, images, *affine)
    yield by_sample("RMS norm of channels", 2, _channel_rms_norm, images)
    yield layer("Frobenius norm", 2, lambda x: x / x.norm(), images)
    yield by_sample("L1 norm", 2, lambda x: x / x.abs().mean(1, keepdim=True), rows)
    yield by_sample("L2 norm", 2, lambda x: x / x.norm(dim=1, keepdim=True), rows)
    affine = [normal(64, 256, 256)] * 2
    yield layer("layer norm", 2 + 2 / 16, _layer_norm, normal(16, 64, 256, 256), *affine)

    columns = normal(128, 4096, 4095)
    for name in ("sum", "mean", "argmax", "argmin"):
        yield by_sample(f"{name} of columns", 1, partial(getattr(torch, name), dim=1), columns)
    yield by_sample("max of columns", 1, lambda x: x.max(1).values, columns)
    yield by_sample("min of columns", 1, lambda x: x.min(1).values, columns)

    square, signs = normal(32768, 32768), normal(32768, prepared=torch.sign)
    yield layer("squared error", 2, functional.mse_loss, square, square)
    logits = normal(32768, 4096)
    yield layer("cross-entropy", 1, functional.cross_entropy, logits, labels(32768, 4096))
    yield layer("Huber loss", 2, functional.smooth_l1_loss, square, square)
    probabilities = [normal(16384, 16384, prepared=_softmax)] * 2
    yield layer("KL divergence", 2, _divergence, *probabilities)
    yield layer("triplet loss", 3, functional.triplet_margin_loss, *[normal(32768, 8192)] * 3)
    yield layer("hinge loss", 1, lambda x, y: (1 - x * y).clamp(min=0).mean(), square, signs)


def _model_parts(normal: _Maker, labels: _Maker) -> Iterator[Case]:
    part = partial(_Function, dtype=torch.bfloat16)
    logits = normal(2048, _VOCABULARY)
    teacher = logits._replace(prepared=torch.clone)
    yield part("distillation", _distillation, (logits, teacher), passes=(2, 5))
    smoothed = logits, labels(2048, _VOCABULARY)
    yield part("smoothed cross-entropy", _smoothed_loss, smoothed, passes=(1, 3))
    scores, mask = normal(16, 4096, 4096), normal(4096, 4096, prepared=lambda x: x > 1)
    yield part("masked softmax", _masked_softmax, (scores, mask), passes=(2, 5))
    rows = [normal(4096, 32768)] * 2
    yield part("RMS norm with residual", _add_and_norm, (*rows, normal(32768)), passes=(4, 8))
    yield part("cosine similarity", functional.cosine_similarity, tuple(rows), passes=(2, 6))


def _with_logsumexp(normal: _Maker, labels: _Maker) -> Iterator[Case]:
    head = normal(4096, 1024), normal(_VOCABULARY, 1024, scale=0.03), labels(4096, _VOCABULARY)
    for case in (
        _WithOperator("CRF step", chain_step, (normal(256, 512), normal(512, 512))),
        _WithOperator("Sinkhorn", partial(sinkhorn, iterations=2), (normal(8, 1025, 1025),)),
        _WithOperator("head and z-loss", _head_with_z_loss, head, torch.bfloat16),
    ):
        yield case
        yield replace(case, under_inductor=True)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _softmax(x: Tensor) -> Tensor:
    return x.softmax(1)


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, *running: Tensor) -> Tensors:
    """In training. It updates copies of the running statistics, so that every call is alike."""
    mean, variance = (statistic.clone() for statistic in running)
    return functional.batch_norm(x, mean, variance, weight, bias, training=True), mean, variance


def _group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.group_norm(x, 8, weight, bias)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


def _channel_rms_norm(x: Tensor) -> Tensor:
    return x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt()


def _divergence(q: Tensor, p: Tensor) -> Tensor:
    return functional.kl_div(q.log(), p, reduction="batchmean")


def _distillation(student: Tensor, teacher: Tensor) -> Tensor:
    log_q, p = _wide(student).log_softmax(1), _wide(teacher).softmax(1)
    return functional.kl_div(log_q, p, reduction="batchmean")


def _smoothed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(_wide(logits), labels, label_smoothing=0.1)


def _masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return (scores / 8).masked_fill(mask, -math.inf).softmax(-1)


def _add_and_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensors:
    total = x + residual
    return total, functional.rms_norm(total, weight.shape, weight, 1e-6)


def _head_with_z_loss(logsumexp: Any, hidden: Tensor, weight: Tensor, labels: Tensor) -> Any:
    logits = _wide(hidden @ weight.T)
    log_z = logsumexp(logits, 1)
    return (log_z - logits.gather(1, labels[:, None])[:, 0] + 1e-4 * log_z.square()).mean()
