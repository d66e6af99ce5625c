"""The entries of softmax and the losses, on a language model's logits."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

import warpsmith as ws
from warpsmith.bench.check import map_slices
from warpsmith.bench.rivals import Rival
from warpsmith.bench.targets import SWEEP_FLOOR, Target
from warpsmith.bench.workload import Case, Cost, Function, Tensors, Workload, log_uniform, randn
from warpsmith.ops.core.checks import accumulator

# BERT, T5, StarCoder, GPT-NeoX, Whisper, cl100k, Llama 3, o200k, XLM-R and Gemma.
_VOCABULARIES = (30522, 32128, 49152, 50277, 51865, 100277, 128256, 200019, 250002, 256000)
_LARGE_BYTES = 256 << 20
_AT_THE_LIMIT = (Target("limit_share", 0.95),)


@dataclass(frozen=True)
class _OfLogits(Case):
    compile_one_in = 1

    tokens: int
    vocabulary: int
    dtype: torch.dtype = torch.bfloat16

    @property
    def label(self) -> str:
        return f"{self.tokens}×{self.vocabulary}"

    @property
    def input_bytes(self) -> int:
        return self.tokens * self.vocabulary * self.dtype.itemsize

    def logits(self, generator: torch.Generator) -> Tensor:
        return randn(generator, self.dtype, self.tokens, self.vocabulary).mul_(3)

    def labels(self, generator: torch.Generator) -> Tensor:
        size = (self.tokens,)
        return torch.randint(self.vocabulary, size, generator=generator, device=generator.device)

    def sweep_targets(self) -> tuple[Target, ...]:
        return (SWEEP_FLOOR,) if self.input_bytes > _LARGE_BYTES else ()

    @classmethod
    def quick(cls) -> list[Case]:
        return [cls(16, 30522)]

    @classmethod
    def sweep(cls, rng: random.Random, max_bytes: int) -> Iterator[Self]:
        for vocabulary in _VOCABULARIES:
            tokens = min(log_uniform(rng, 64, 16384), max_bytes // vocabulary)
            yield cls(max(tokens, 1), vocabulary)


class Softmax(_OfLogits):
    operator = "softmax"
    times_backward_alone = True

    def cost(self, backward: bool) -> Cost:
        return Cost((2 + backward) * self.input_bytes)

    def inputs(self, generator: torch.Generator) -> Tensors:
        return (self.logits(generator),)

    def ours(self, *inputs: Tensor) -> Tensor:
        return ws.softmax(inputs[0])

    def plain(self, *inputs: Tensor) -> Tensor:
        return inputs[0].softmax(-1)

    def rivals(self) -> list[Rival]:
        return [Rival("liger", "liger_softmax"), Rival("quack", "softmax")]

    def independent_axes(self) -> tuple[int, int]:
        return 0, 0

    @classmethod
    def standard(cls) -> list[Workload]:
        cases = [cls(65536, 4096), cls(8192, 32768), cls(8192, 50257), cls(4096, 151936)]
        cases.append(cls(2048, 262144, torch.float32))
        headline = cls is Softmax
        return [Workload(case, _AT_THE_LIMIT, _AT_THE_LIMIT, headline=headline) for case in cases]


class LogSoftmax(Softmax):
    operator = "log_softmax"
    logarithms = frozenset({0})

    def ours(self, *inputs: Tensor) -> Tensor:
        return ws.log_softmax(inputs[0])

    def plain(self, *inputs: Tensor) -> Tensor:
        return inputs[0].log_softmax(-1)

    def rivals(self) -> list[Rival]:
        return []


class TokenLogProbs(_OfLogits):
    """Log-probability and entropy, as a policy-gradient step needs them."""

    operator: ClassVar[str] = "token_log_probs"
    logarithms = frozenset({0})
    constants = frozenset({1})

    def cost(self, backward: bool) -> Cost:
        return Cost((3 if backward else 1) * self.input_bytes)

    def inputs(self, generator: torch.Generator) -> Tensors:
        return self.logits(generator), self.labels(generator)

    def ours(self, *inputs: Tensor) -> Tensor | Tensors:
        return ws.token_log_probs(*inputs)[:2]

    def plain(self, *inputs: Tensor) -> Tensor | Tensors:
        return _log_prob_and_entropy(*inputs)

    def reference(self, inputs: Tensors, backward: bool) -> Function:
        def of_rows(*rows: Tensor) -> Tensor:
            return torch.stack(_log_prob_and_entropy(*rows), 1)

        return lambda *whole: self._in_slices(of_rows, whole).unbind(1)

    def _in_slices(self, function: Function, sliced: Tensors, shared: Tensors = ()) -> Tensor:
        return map_slices(function, sliced, shared, dim=0, elements_each=self.vocabulary)

    @classmethod
    def standard(cls) -> list[Workload]:
        cases = cls(8192, 50257), cls(8192, 151936)
        return [Workload(case, _AT_THE_LIMIT, _AT_THE_LIMIT) for case in cases]


@dataclass(frozen=True)
class CrossEntropy(TokenLogProbs):
    operator = "cross_entropy"

    softcap: float | None = None
    smoothing: float = 0.0

    @property
    def label(self) -> str:
        options = {"cap": self.softcap, "smoothing": self.smoothing}
        return super().label + "".join(f" {k} {v:g}" for k, v in options.items() if v)

    def cotangents(self, generator: torch.Generator, outputs: Tensors) -> Tensors:
        return (torch.ones_like(outputs[0]),)  # As from loss.backward(), which saves Liger a pass.

    def ours(self, *inputs: Tensor) -> Tensor:
        return ws.cross_entropy(*inputs, softcap=self.softcap, label_smoothing=self.smoothing)

    def plain(self, *inputs: Tensor) -> Tensor:
        return self._loss(*inputs, reduction="mean")

    def rivals(self) -> list[Rival]:
        options = {"softcap": self.softcap, "label_smoothing": self.smoothing}
        liger = Rival("liger", "liger_cross_entropy", options)
        return [liger] if any(options.values()) else [liger, Rival("quack", "cross_entropy")]

    def reference(self, inputs: Tensors, backward: bool) -> Function:
        return lambda *whole: self._in_slices(self._loss, whole).mean()

    def _loss(self, *inputs: Tensor, reduction: str = "none") -> Tensor:
        logits, labels = inputs
        z = logits.to(accumulator(logits.dtype))
        z = self.softcap * torch.tanh(z / self.softcap) if self.softcap else z
        return functional.cross_entropy(
            z, labels, reduction=reduction, label_smoothing=self.smoothing
        )

    @classmethod
    def standard(cls) -> list[Workload]:
        cases = cls(16384, 32000), cls(8192, 50257), cls(8192, 151936), cls(4096, 262144)
        ahead = Target("vs_compiled", 1), Target("vs_liger", 1)
        return [
            *(Workload(case, _AT_THE_LIMIT, _AT_THE_LIMIT) for case in cases),
            Workload(cls(4096, 262144, softcap=30.0), ahead, ahead),
            Workload(cls(8192, 151936, smoothing=0.1), ahead, ahead),
        ]


@dataclass(frozen=True)
class LinearTokenLogProbs(TokenLogProbs):
    """With the head's product. Unless `chunked`, ours is `token_log_probs` of the whole logits."""

    operator = "linear_token_log_probs"
    constants = frozenset({2})

    hidden: int = 32
    chunked: bool = True

    @property
    def label(self) -> str:
        return f"{super().label} H={self.hidden}" + ("" if self.chunked else " unchunked")

    def cost(self, backward: bool) -> Cost:
        size = (self.tokens + self.vocabulary) * self.hidden * self.dtype.itemsize
        flops = 2 * self.tokens * self.vocabulary * self.hidden
        return Cost((1 + backward) * size, (3 if backward else 1) * flops, "bf16")

    def inputs(self, generator: torch.Generator) -> Tensors:
        hidden = randn(generator, self.dtype, self.tokens, self.hidden)
        weight = randn(generator, self.dtype, self.vocabulary, self.hidden)
        return hidden, weight.mul_(3 * self.hidden**-0.5), self.labels(generator)

    def ours(self, *inputs: Tensor) -> Tensors:
        hidden, weight, labels = inputs
        if self.chunked:
            return ws.linear_token_log_probs(hidden, weight, labels)[:2]
        return ws.token_log_probs(functional.linear(hidden, weight), labels)[:2]

    def plain(self, *inputs: Tensor) -> Tensors:
        hidden, weight, labels = inputs
        return _log_prob_and_entropy(functional.linear(hidden, weight), labels)

    def reference(self, inputs: Tensors, backward: bool) -> Function:
        def of_rows(hidden: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
            return torch.stack(self.plain(hidden, weight, labels), 1)

        return lambda *whole: self._in_slices(of_rows, whole[::2], whole[1:2]).unbind(1)

    @classmethod
    def standard(cls) -> list[Workload]:
        case = cls(8192, 151936, hidden=2048)
        whole = replace(case, chunked=False)
        targets = Target("vs_baseline", 1 / 1.45, baseline=whole.name), Target("extra_mib", 1024)
        ahead = (Target("vs_eager", 1),)
        return [
            Workload(case, targets, targets, headline=False),
            Workload(whole, ahead, ahead, headline=False),
        ]

    @classmethod
    def sweep(cls, rng: random.Random, max_bytes: int) -> Iterator[Self]:
        return iter(())  # Its time is cuBLAS's.


def _log_prob_and_entropy(*inputs: Tensor) -> Tensors:
    logits, labels = inputs
    log_p = logits.to(accumulator(logits.dtype)).log_softmax(-1)
    return log_p.gather(-1, labels[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)
