"""The first stage: both models are made, and the solution's gets the reference's weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from warpsmith.common.diagnostics import shorten
from warpsmith.judge.job import Stage
from warpsmith.judge.model.ipc import SharedTensors
from warpsmith.judge.model.weights import weights
from warpsmith.judge.referee.context import Context
from warpsmith.judge.referee.inputs.nests import dense_leaves
from warpsmith.judge.referee.proxies import WorkerProxy, garbled
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.verdict import Failure, Status

VARIED_WEIGHTS = "other values in constant weights"

_ALIKE = (
    "ModelNew makes its constant weights in another order than Model, so those of one size got the "
    "same values, and a mix-up between them would go unseen."
)


class BuildStage:
    def __init__(self, context: Context, reference: Reference, worker: WorkerProxy) -> None:
        self._context = context
        self._reference = reference
        self._worker = worker
        self._replaced = self._doubtful = ""
        self._in_step = True
        """Whether the solution made each varied weight under its name, and in the same order."""

    def run(self) -> None:
        """Both models are made side by side, on the CPU, before the GPU is taken."""
        context, worker, reference = self._context, self._worker, self._reference
        context.findings.notes += worker.gaps
        vary = context.job.options.strict and VARIED_WEIGHTS not in context.attempt.skip
        worker.start("load", seed=reference.seed, vary=vary)
        if dense_leaves(reference.arguments):
            context.caller.hold("checking")
        try:
            reference.construct(vary=vary)
        except Failure:
            if vary:
                context.retry_without(VARIED_WEIGHTS)
            raise
        varied = worker.finish()
        # A constant of the solution's own, such as a scale of ones, is no weight of the problem's.
        if not isinstance(varied, list) or any(
            c not in map(list, reference.constants) for c in varied
        ):
            worker("construct", seed=reference.seed, only=reference.constants)
        builds = self.list_builds()
        if context.job.stage is Stage.BUILD:
            return
        if context.device.type == "cpu" and any(build.get("kernels") for build in builds):
            message = "The solution has CUDA kernels, and this job has no GPU."
            raise Failure(Status.UNAVAILABLE, message)
        self._give_weights(by_shape=False)

    def list_builds(self) -> list[dict[str, Any]]:
        builds = self._worker("list_builds")
        if not isinstance(builds, list) or not all(
            isinstance(build, dict) and isinstance(build.get("key"), str) for build in builds
        ):
            raise garbled()
        self._context.findings.fields["builds"] = tuple(builds)
        return builds

    def settle_weights(self, check: Callable[[], None]) -> None:
        """Makes the check. After a mismatch it finds out whether the weights are the cause."""
        notes, by_shape = self._context.findings.notes, False
        if not (failure := _mismatch(check)):
            return
        varied, in_step = _names(list(self._reference.varied_weights)), self._in_step
        if self._doubtful:
            self._make_again(vary=bool(varied), by_shape=True)
            other = _mismatch(check)
            if other is None or _wrong(other) < _wrong(failure):
                notes.append(f"By shape alone, the reference's values went to {self._doubtful}.")
                failure, by_shape = other, True
            if failure is None:
                return
        if not in_step:
            self._make_again(vary=True, by_shape=by_shape, alike=True)
            if not _mismatch(check):
                notes.append(_ALIKE)
                return
        if varied:
            self._make_again(vary=False, by_shape=by_shape)
            plain = _mismatch(check)
            if plain and self._doubtful and not by_shape:
                self._make_again(vary=False, by_shape=True)
                plain = _mismatch(check) and plain
            if not plain:
                raise _needs_constants(failure, varied)
            failure = plain
        if self._replaced:
            notes.append(
                f"The reference's values replaced {self._replaced}, which ModelNew had made "
                "differently. If __init__ folds or rearranges a weight, make the layers in "
                "Model's order and give the result a new name."
            )
        raise failure

    def _make_again(self, *, vary: bool, by_shape: bool, alike: bool = False) -> None:
        reference, worker = self._reference, self._worker
        reference.construct(vary=vary, alike=alike)
        worker("construct", seed=reference.seed, only=reference.constants, alike=alike)
        self._give_weights(by_shape=by_shape)
        reference.place()
        worker("place")

    def _give_weights(self, *, by_shape: bool) -> None:
        theirs = weights(self._reference.model)
        if not theirs or not self._context.job.options.strict:
            return
        shared = SharedTensors(torch.device("cpu"))
        shared.put({name: tensor.detach() for name, tensor in theirs.items()})
        order = {"handle": shared.region.handle, "layout": shared.layout, "by_shape": by_shape}
        order["starts"] = self._reference.varied_weights
        match self._worker("take_weights", shared.region.fds, **order):
            case {"replaced": list(replaced), "doubtful": list(doubtful), "in_step": bool(in_step)}:
                self._in_step = in_step
                self._replaced = shorten(str(replaced), 150) if replaced else ""
                self._doubtful = _names(doubtful)
            case _:
                raise garbled()


def _mismatch(check: Callable[[], None]) -> Failure | None:
    try:
        check()
    except Failure as failure:
        if not failure.mismatch:
            raise
        return dataclasses.replace(failure)  # Without the frames, which hold the outputs.
    return None


def _wrong(failure: Failure) -> int:
    return failure.mismatch.wrong if failure.mismatch else 0


def _needs_constants(failure: Failure, names: str) -> Failure:
    assert failure.mismatch
    fault = failure.diagnostics[0]
    message = (
        f"Right with the constants that the weights start as, but wrong with other values in "
        f"{names}: {failure.message.partition(': ')[2]}"
    )
    hint = "Training changes these weights, so hold each under the reference's name, and use it."
    mismatch = dataclasses.replace(failure.mismatch, inputs=VARIED_WEIGHTS)
    return Failure(Status.FRAGILE, message, [dataclasses.replace(fault, hint=hint)], mismatch)


def _names(names: list[Any]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return shorten(", ".join(map(str, names[:4])), 150) + more
