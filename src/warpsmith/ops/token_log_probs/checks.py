"""Checks of the losses' arguments."""

import math
import numbers

import torch
from torch import Tensor

from warpsmith.ops.core.checks import (
    as_number,
    check_device,
    check_dtype,
    check_floating,
    check_shape,
)
from warpsmith.ops.core.routes import are_within, can_read_values, records_gradient
from warpsmith.ops.token_log_probs.definition import Options

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def token_options(temperature: float, softcap: float | None, ignore_index: int) -> Options:
    ignore_index = _integer("ignore_index", ignore_index)
    cap = None if softcap is None else _positive("softcap", softcap)
    return Options(ignore_index, cap, _positive("temperature", temperature))


def loss_options(
    ignore_index: int, reduction: str, label_smoothing: float, z_loss: float, softcap: float | None
) -> Options:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if not 0 <= as_number("label_smoothing", label_smoothing) <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    if not 0 <= as_number("z_loss", z_loss) < math.inf:
        raise ValueError(f"z_loss must be finite and 0 or more, not {z_loss}")
    ignore_index, softcap, *_ = token_options(1.0, softcap, ignore_index)
    return Options(ignore_index, softcap, 1.0, None, float(label_smoothing), float(z_loss))


def checked_start(vocab_start: int) -> int:
    if (start := _integer("vocab_start", vocab_start)) < 0:
        raise ValueError(f"vocab_start must be 0 or more, not {vocab_start}")
    return start


def _integer(name: str, value: int) -> int:
    if not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    return int(value)


def _positive(name: str, value: float) -> float:
    if not 1e-30 <= as_number(name, value) <= 1e30:  # Its inverse must be a float32 too.
        raise ValueError(f"{name} must be above 0, from 1e-30 to 1e30, not {value}")
    return float(value)


def check_logits(name: str, logits: Tensor, *, allow_empty: bool = False) -> None:
    check_floating(name, logits)
    if logits.ndim == 0 or not (allow_empty or logits.shape[-1]):
        raise ValueError(
            f"{name} must have at least one class, not the shape {tuple(logits.shape)}"
        )


def checked_labels(name: str, labels: Tensor, like_name: str, like: Tensor) -> Tensor:
    """One for each row of `like`, in a dtype that the kernels take."""
    check_dtype(name, labels, _INTEGERS)
    check_device(name, labels, like_name, like)
    if labels.shape != (shape := like.shape[:-1]):
        check_shape(name, labels, tuple(shape), f"(one for each token of {like_name})")
    if (mesh := getattr(like, "device_mesh", None)) and not hasattr(labels, "device_mesh"):
        labels = like.from_local(labels, mesh)  # type: ignore[attr-defined]  # As `loss_parallel`.
    return labels if labels.dtype in _INTEGERS[:2] else labels.long()


def check_target_shape(input: Tensor, target: Tensor) -> None:
    """Names the two common slips."""
    if target.is_floating_point() and target.shape != input.shape:
        raise ValueError(
            f"target must hold integer labels, or class probabilities of shape "
            f"{tuple(input.shape)}, not {target.dtype} of shape {tuple(target.shape)}"
        )
    if input.ndim > 2 and input.shape[:1] + input.shape[2:] != target.shape == input.shape[:-1]:
        raise ValueError(
            f"the classes lie along dimension 1 of input {tuple(input.shape)}, so target can't "
            f"have shape {tuple(target.shape)}: pass input.movedim(-1, 1)"
        )


def check_range(name: str, labels: Tensor, classes: int, ignore_index: int) -> None:
    """Only where that waits for no GPU. Elsewhere such a label gives NaN."""
    if can_read_values(labels) and not are_within(labels, -1, classes):
        outside = ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
        refuse_labels(name, labels, outside, f"be from 0 to {classes - 1}", ignore_index)


def refuse_labels(name: str, labels: Tensor, outside: Tensor, rule: str, ignore_index: int) -> None:
    if outside.any():
        found = int(labels[outside][0])
        raise IndexError(f"{name} must {rule}, or be ignore_index={ignore_index}, not {found}")


def check_class_weights(weight: Tensor, logits: Tensor) -> None:
    check_floating("weight", weight)
    check_device("weight", weight, "input", logits)
    check_shape("weight", weight, (logits.shape[-1],), "(C,)")
    if records_gradient(weight):
        raise ValueError("weight gets no gradient, as in PyTorch: pass weight.detach()")


def check_layer(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_floating("hidden", hidden)
    if hidden.ndim == 0:
        raise ValueError("hidden must have shape (..., H), not ()")
    if weight.shape[1:] != hidden.shape[-1:] or not weight.shape[0]:
        raise ValueError(
            f"weight must have shape (V, H) = (at least 1, {hidden.shape[-1]}), "
            f"not {tuple(weight.shape)}"
        )
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            check_dtype(name, tensor, (hidden.dtype,), ", like hidden")
            check_device(name, tensor, "hidden", hidden)
    if bias is not None:
        check_shape("bias", bias, (weight.shape[0],), "(V,)")
