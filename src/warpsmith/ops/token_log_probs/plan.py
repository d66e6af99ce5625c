"""Launch plans of the losses. Their views are the operands of kernels.cu, the logits first."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from warpsmith.ops.reduction.heuristics import plan_apply, plan_reduce
from warpsmith.ops.reduction.layout import Lines, Policy, axes_of, per_column, per_line
from warpsmith.ops.token_log_probs.definition import Options
from warpsmith.runtime.gpu import Gpu
from warpsmith.runtime.plan import Plan, View, instance

_SOURCE = Path(__file__).with_name("kernels.cu")


def plan_token_log_probs(gpu: Gpu, logits: View, *rest: Any) -> Plan:
    *others, labels, options, backward = rest
    arguments = (logits.dtype, labels.dtype, options.softcap is not None)
    name = instance("TokenLogProbs" + "Backward" * backward, *arguments)
    return _plan(gpu, _policy(name, options, 16), logits, [*others, labels], [], backward)


def plan_cross_entropy(gpu: Gpu, logits: View, *rest: Any) -> Plan:
    *others, labels, weight, options, backward = rest
    smoothed = options.label_smoothing > 0
    smoothing = "kUnsmoothed" if not smoothed else "kByWeight" if weight else "kEven"
    arguments = (logits.dtype, labels.dtype, options.softcap is not None, smoothing)
    name = instance("CrossEntropy" + "Backward" * backward, *arguments)
    policy = _policy(name, options, 16 if smoothed else 8)
    return _plan(gpu, policy, logits, [*others, labels], [weight], backward)


def plan_mean_loss(gpu: Gpu, loss: View, count: View, *results: View) -> Plan:
    if 0 in loss.shape[:-1]:
        return Plan(())
    strides = (per_line(view, -1, len(loss.shape)) for view in results)
    *across, along = axes_of(loss.shape, loss.strides, count.strides, *strides)
    policy = Policy(_SOURCE, "MeanLoss", padded=True)
    return plan_reduce(gpu, Lines.cut(policy, along, across, [loss, count]))


def _policy(name: str, options: Options, state_bytes: int) -> Policy:
    softcap, start = options.softcap or 1.0, options.vocab_start
    labels = (options.ignore_index, int(start is not None), start or 0)
    scales = (softcap, 1 / softcap, 1 / options.temperature)
    scalars = (*labels, *scales, options.label_smoothing, options.z_loss)
    return Policy(_SOURCE, name, scalars, state_bytes, heavy=True)


def _plan(
    gpu: Gpu,
    policy: Policy,
    logits: View,
    of_tokens: Sequence[View],
    of_classes: Sequence[View | None],
    backward: bool,
) -> Plan:
    """In the backward pass, `of_tokens` starts with the logits' gradient."""
    if 0 in logits.shape:
        return Plan(())
    rank, outputs = len(logits.shape), of_tokens[:backward]
    *across, along = axes_of(
        logits.shape,
        *(view.strides for view in (logits, *outputs)),
        *(per_line(view, -1, rank) for view in of_tokens[backward:]),
        *(per_column(view, -1, rank) for view in of_classes),
    )
    lines = Lines.cut(policy, along, across, [logits], outputs)
    return (plan_apply if backward else plan_reduce)(gpu, lines)
