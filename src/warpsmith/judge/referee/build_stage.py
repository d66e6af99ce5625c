"""The first stage: both models are made, and the solution's gets the reference's weights."""

from typing import Any

import torch

from warpsmith.common.diagnostics import shorten
from warpsmith.judge.job import Stage
from warpsmith.judge.model import loading
from warpsmith.judge.model.ipc import SharedTensors
from warpsmith.judge.referee.context import Context
from warpsmith.judge.referee.proxies import WorkerProxy, garbled
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.verdict import Failure, Status


class BuildStage:
    def __init__(self, context: Context, reference: Reference, worker: WorkerProxy) -> None:
        self._context = context
        self._reference = reference
        self._worker = worker
        self._replaced_weights: object = None

    def run(self) -> None:
        """Both models are made side by side, on the CPU, before the GPU is taken."""
        context, worker = self._context, self._worker
        context.findings.notes += worker.gaps
        worker.start("load", seed=self._reference.seed)
        if self._reference.has_tensor_arguments:
            context.caller.hold("checking")
        self._reference.construct()
        worker.finish()
        builds = self.list_builds()
        if context.job.stage is Stage.BUILD:
            return
        if context.device.type == "cpu" and any(build.get("kernels") for build in builds):
            message = "The solution has CUDA kernels, and this job has no GPU."
            raise Failure(Status.UNAVAILABLE, message)
        weights = loading.weights(self._reference.model)
        if weights and context.job.options.strict:
            shared = SharedTensors(torch.device("cpu"))
            shared.put(weights)
            self._replaced_weights = worker(
                "take_weights", shared.region.fds, handle=shared.region.handle, layout=shared.layout
            )

    def list_builds(self) -> list[dict[str, Any]]:
        builds = self._worker("list_builds")
        if not isinstance(builds, list) or not all(
            isinstance(build, dict) and isinstance(build.get("key"), str) for build in builds
        ):
            raise garbled()
        self._context.findings.fields["builds"] = tuple(builds)
        return builds

    def explain_mismatch(self) -> None:
        if self._replaced_weights:
            self._context.findings.notes.append(
                f"The reference's values replaced {shorten(str(self._replaced_weights), 150)}, "
                "which ModelNew had made differently. If __init__ folds or rearranges a "
                "weight, make the layers in Model's order and give the result a new name."
            )
