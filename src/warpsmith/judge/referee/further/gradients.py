"""Checks a solution's backward pass."""

import dataclasses
import functools

import torch

from warpsmith.common.diagnostics import first_few
from warpsmith.judge.job import FurtherCheck
from warpsmith.judge.model.calls import Watch, inputs_by_path
from warpsmith.judge.model.weights import weights
from warpsmith.judge.referee.checks import OWN, Checks, Refusal, singles
from warpsmith.judge.referee.context import Context
from warpsmith.judge.referee.further.attempts import Attempts, cause_of, is_deliberate
from warpsmith.judge.referee.inputs import values
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.verdict import Failure, Status

_SCALES = {"random signs": 1, "larger values": 8}  # Far larger ones leave no gradient.


class Gradients:
    def __init__(self, context: Context, reference: Reference, checks: Checks) -> None:
        self._options = context.job.options
        self._findings = context.findings
        self._checks = checks
        self._attempt = Attempts(context, reference, checks)
        inputs = reference.traits.stand_ins
        # Tied weights go by their first name.
        trained = {
            id(t): name for name, t in reversed(weights(reference.model).items()) if t.requires_grad
        }
        self.every = Watch(
            input_gradients=tuple(i for i, t in inputs.items() if _takes_gradient(t)),
            weight_gradients=tuple(reversed(trained.values())),
        )
        self.wanted = Watch(input_gradients=tuple(i for i, t in inputs.items() if t.requires_grad))
        """Those that the problem's inputs ask for themselves."""

    def check(self) -> bool:
        """A solution with no backward pass fails only if this check was asked for by name."""
        asked = self._options.asks_for(FurtherCheck.GRADIENTS)
        required = self._options.requires(FurtherCheck.GRADIENTS)
        watch = self.every if asked else self.wanted
        try:
            report = self._attempt("gradients", watch=watch)
        except Refusal as refusal:
            if required:
                raise
            self._findings.warnings.append(
                f"With gradients, the solution fails: {cause_of(refusal)}"
            )
            return False
        if report is None:
            self._findings.notes.append("Gradients were not tried: the reference gives none.")
            return False
        if report.get("overwrites_cotangent"):
            self._findings.warnings.append(
                "The backward pass writes to the gradient that it is given. Autograd may give that "
                "tensor to another branch too, as in a residual connection. Write to a new one."
            )
        is_complete = watch == self.every
        if absent := self._excuse_labels(report["absent"]):
            fault = f"gives no {first_few(absent, 1)}"
            if required:
                message = (
                    f"Right on {OWN}, but the solution {fault}. A kernel needs a "
                    "torch.autograd.Function, and a weight needs the reference's name."
                )
                raise Failure(Status.FRAGILE, message)
            renamed = ", unless that weight has another name" * absent[0].startswith("self.")
            self._findings.warnings.append(
                f"The solution {fault}, so it can't be trained as the reference is{renamed}."
            )
        if len(report["absent"]) < len(watch.input_gradients) + len(watch.weight_gradients):
            self._at_other_values(watch)
            if asked:
                self._from_strided_cotangents(watch)
        return is_complete and not absent

    def _excuse_labels(self, absent: list[str]) -> list[str]:
        """Nobody trains labels and masks, so a backward pass may give None for them."""
        inputs = self._checks.draw() if absent else []
        labels = {
            f"{path}.grad": i
            for i, (path, leaf) in enumerate(inputs_by_path(inputs))
            if f"{path}.grad" in absent and values.holds_labels(leaf) and not leaf.requires_grad
        }
        kept = tuple(i for i in self.every.input_gradients if i not in labels.values())
        self.every = dataclasses.replace(self.every, input_gradients=kept)
        return [path for path in absent if path not in labels]

    def _at_other_values(self, watch: Watch) -> None:
        """A backward pass has branches of its own."""
        targets = values.continuous_in(self._checks.draw())
        reports = []
        for name, factor in _SCALES.items() if targets else ():
            change = functools.partial(values.both_signs, factor=factor, targets=targets)
            reports.append(self._attempt(f"{name} in training", change, watch))
            if reports[-1] is None:
                for i in singles(targets):  # One may be bound to its domain, like a variance.
                    change = functools.partial(change, targets=[i])
                    reports.append(self._attempt(f"{name} in input {i} in training", change, watch))
        if reports and all(report is None for report in reports):
            self._findings.notes.append(
                "Gradients were not tried on other values: the reference gives none there."
            )

    def _from_strided_cotangents(self, watch: Watch) -> None:
        name = "a gradient of the output that is not contiguous"
        try:
            self._attempt(name, watch=dataclasses.replace(watch, strided_cotangents=True))
        except Refusal as refusal:
            if not is_deliberate(refusal):
                raise
            self._findings.warnings.append(
                f"The solution refuses {name}, as after a sum or a transpose: {cause_of(refusal)}"
            )


def _takes_gradient(tensor: torch.Tensor) -> bool:
    return values.is_wide_float(tensor) or tensor.is_complex()
