"""The checks that are made on request, and the list of those that a pass has not had."""

import ast
import contextlib
import dataclasses
import functools
from collections.abc import Callable

import torch

from warpsmith.common.diagnostics import first_few, shorten
from warpsmith.common.source import Source
from warpsmith.judge.job import FurtherCheck
from warpsmith.judge.model import exceptions
from warpsmith.judge.model.calls import Watch
from warpsmith.judge.model.outputs import Leaf, tensors
from warpsmith.judge.model.weights import weights
from warpsmith.judge.referee.checks import MOST_SINGLE_INPUTS, OWN, Checks, Refusal
from warpsmith.judge.referee.context import Context
from warpsmith.judge.referee.inputs import integers, values
from warpsmith.judge.referee.inputs.integers import EndsOfRanges
from warpsmith.judge.referee.inputs.layouts import LAYOUTS
from warpsmith.judge.referee.inputs.nests import (
    Inputs,
    dense_leaves,
    replace_tensors,
    whole_numbers,
)
from warpsmith.judge.referee.inputs.shapes import (
    CheckedAttention,
    Cut,
    Dimension,
    Place,
    crop,
    find_dimensions,
)
from warpsmith.judge.referee.reference import Kind, Reference, Trial
from warpsmith.judge.referee.trials import Report
from warpsmith.judge.verdict import Failure, Status

_INTEGER_DRAWS = 3
_GRADIENT_SCALES = {"random signs": 1, "larger values": 8}  # Far larger ones leave no gradient.
_SLIPS = ("AttributeError", "NameError", "UnboundLocalError")  # Nobody refuses an input with these.


class FurtherChecks:
    """Each kind is a method of that name, which says whether the solution was put to the test."""

    def __init__(self, context: Context, reference: Reference, checks: Checks) -> None:
        self._context = context
        self._options = context.job.options
        self._findings = context.findings
        self._reference = reference
        self._checks = checks
        traits, inputs = reference.traits, reference.traits.stand_ins
        # Tied weights go by their first name.
        trained = {
            id(t): name for name, t in reversed(weights(reference.model).items()) if t.requires_grad
        }
        self.every_gradient = Watch(
            input_gradients=tuple(i for i, t in inputs.items() if _takes_gradient(t)),
            weight_gradients=tuple(reversed(trained.values())),
        )
        has_axes = any(tensor.numel() > 1 for tensor in inputs.values())
        applies = {
            FurtherCheck.SHAPES: has_axes,
            FurtherCheck.LAYOUTS: has_axes,
            FurtherCheck.INTEGERS: any(map(integers.holds_integers, inputs.values())),
            FurtherCheck.BUFFERS: bool(traits.updates),
            FurtherCheck.GRADIENTS: traits.gives_floats and self.every_gradient.has_gradients,
        }
        self._applicable = [kind for kind in applies if applies[kind] and self._options.strict]
        self.passed: list[FurtherCheck] = []

    @property
    def untested(self) -> list[str]:
        kinds = [kind.value for kind in self._applicable if kind not in self.passed]
        several_ranks = self._options.strict and _uses_distributed(self._context.job.problem)
        return kinds + ["distributed"] * several_ranks

    def run(self, *kinds: FurtherCheck) -> None:
        """Of these kinds, makes those that apply and were asked for."""
        for kind in kinds:
            by_default = kind is FurtherCheck.GRADIENTS and self._wanted_gradients().has_gradients
            if kind not in self._applicable or not (self._options.asks_for(kind) or by_default):
                continue
            if f"all {kind}" in self._context.attempt.skip:
                self._findings.notes.append(f"There is too little memory to check {kind}.")
                continue
            self._context.caller.hold("checking")
            self._context.caller.say(f"checking {kind}")
            if self._unless_full(kind, getattr(self, kind)):
                self.passed.append(kind)

    def buffers(self) -> bool:
        watch = Watch(state=self._reference.traits.updates)
        report = self._attempt("the state that a call leaves", self._checks.draw, watch)
        if report and report["absent"]:
            message = (
                f"Right on {OWN}, but the reference updates {first_few(report['absent'], 1)}, "
                "which the solution does not have. Keep that state under the reference's names."
            )
            raise Failure(Status.FRAGILE, message)
        # A running maximum or range changes only on values that it has not met yet.
        self._attempt("the state that other values leave", self._changed(values.beyond), watch)
        return report is not None

    def gradients(self) -> bool:
        """A solution with no backward pass fails only if this check was asked for by name."""
        asked = self._options.asks_for(FurtherCheck.GRADIENTS)
        required = self._options.requires(FurtherCheck.GRADIENTS)
        watch = self.every_gradient if asked else self._wanted_gradients()
        try:
            report = self._attempt("gradients", self._checks.draw, watch)
        except Refusal as refusal:
            if required:
                raise
            self._findings.warnings.append(f"With gradients, the solution fails: {_cause(refusal)}")
            return False
        if report is None:
            self._findings.notes.append("Gradients were not tried: the reference gives none.")
        elif report["absent"]:
            fault = f"gives no {first_few(report['absent'], 1)}"
            if required:
                message = (
                    f"Right on {OWN}, but the solution {fault}. A kernel needs a "
                    "torch.autograd.Function, and a weight needs the reference's name."
                )
                raise Failure(Status.FRAGILE, message)
            self._findings.warnings.append(f"The solution {fault}, so it can't be trained.")
        else:
            self._other_gradients(watch, strided=asked)
        return bool(report and not report["absent"] and watch == self.every_gradient)

    def shapes(self) -> bool:
        tried, all_odd = False, dict[Place, int]()
        for dimension in self.dimensions():
            odd = dimension.cut(dimension.odd)
            runs = self._attempt_cut(odd)
            if runs and self._proven_gradients.has_gradients:
                self._attempt_cut(odd, self._proven_gradients)
            others = {dimension.size - 1, dimension.size // 2} - {dimension.odd, 1}
            # Where no odd size is valid, a size of 1 would run only by broadcasting.
            if runs and dimension.odd > 1:
                all_odd |= odd
                others.add(1)
            results = [self._attempt_cut(dimension.cut(size)) for size in sorted(others)[::-1]]
            tried |= runs or any(results)
        self._attempt_cut(all_odd)
        if not tried:
            self._findings.notes.append("No other shape was found on which the reference runs.")
        return tried

    def layouts(self) -> bool:
        tried, refused = False, {}
        for layout in LAYOUTS:
            targets = [i for i, t in self._reference.traits.stand_ins.items() if layout.applies(t)]
            groups = {f"{layout.name} inputs": targets} if targets else {}
            if len(targets) > 1:  # Inputs that all lie alike can hide a fault.
                groups |= {f"a {layout.name} input {i}": [i] for i in targets[:MOST_SINGLE_INPUTS]}
            for name, group in groups.items():
                try:
                    make = self._changed(functools.partial(layout.apply, targets=group))
                    tried |= self._attempt(name, make) is not None
                except Refusal as refusal:
                    if _cause(refusal).startswith(_SLIPS):
                        raise
                    tried, refused[layout.name] = True, _cause(refusal)
        if refused:
            cause = next(iter(refused.values()))
            self._findings.warnings.append(
                f"The solution refuses {', '.join(refused)} inputs: {cause}"
            )
        return tried

    def integers(self) -> bool:
        inputs, tried = self._checks.draw(), False
        sizes = {size for tensor in dense_leaves(inputs).values() for size in tensor.shape}
        numbers = whole_numbers([inputs, self._reference.arguments])
        draws = [_integer_leaves(inputs)]
        del inputs
        for number in range(1, _INTEGER_DRAWS):
            draws.append(
                _integer_leaves(self._reference.draw(self._context.seed_for("integers", number)))
            )
        for i in list(draws[0])[:MOST_SINGLE_INPUTS]:
            seen = [draw[i] for draw in draws if i in draw]
            for name, change in integers.changes_for(seen, sizes, numbers).items():
                torch.default_generator.manual_seed(self._context.seed_for(name, i))
                if not torch.equal(new := change(seen[0]), seen[0]):
                    swap = functools.partial(_with_values, place=i, new=new)
                    tried |= self._attempt_integers(f"{name} in input {i}", self._changed(swap))
        if self._drawn_at_ends():
            tried |= self._attempt_integers("integers at the ends of their range", self._at_ends)
        if not tried:
            self._findings.notes.append("No other integers were found on which the reference runs.")
        return tried

    def dimensions(self) -> list[Dimension]:
        """A size that a model is told of may be relied on, unless a weight's shape settles it."""
        drawn = [i for i, t in self._drawn_at_ends().items() if not integers.is_structured(t)]
        inputs = self._checks.draw()
        in_weights = {size for t in weights(self._reference.model).values() for size in t.shape}
        told = {*whole_numbers(self._reference.arguments), *self._reference.numbers_in_code()}
        told -= in_weights
        return find_dimensions(inputs, told | set(whole_numbers(inputs)), drawn)

    def cut_trial(self, cut: Cut) -> Trial:
        changes = ", ".join(
            f"{size} in axis {axis} of input {i}" for (i, axis), size in cut.items()
        )
        name = f"other sizes ({shorten(changes, 120)})"
        make = self._changed(functools.partial(crop, cut=cut))
        return Trial(Kind.VARIED, name, make, self._context.seed_for("call", changes))

    def _other_gradients(self, watch: Watch, *, strided: bool) -> None:
        """A backward pass has branches of its own, and gets its gradient in any layout."""
        if values.can_vary(self._checks.draw()):
            for name, factor in _GRADIENT_SCALES.items():
                change = functools.partial(values.both_signs, factor=factor)
                self._attempt(f"gradients at {name}", self._changed(change), watch)
        if strided:
            name = "a gradient of the output that is not contiguous"
            try:
                self._attempt(
                    name, self._checks.draw, dataclasses.replace(watch, strided_cotangents=True)
                )
            except Refusal as refusal:
                self._findings.warnings.append(
                    f"The solution refuses {name}, as after a sum or a cat: {_cause(refusal)}"
                )

    @property
    def _proven_gradients(self) -> Watch:
        return self.every_gradient if FurtherCheck.GRADIENTS in self.passed else Watch()

    def _at_ends(self, mode: EndsOfRanges | None = None) -> Inputs:
        with mode or EndsOfRanges():
            return self._reference.draw(self._context.seed_for("ends"))

    def _drawn_at_ends(self) -> dict[int, torch.Tensor]:
        """The integer inputs, if the problem has drawn any with `randint`."""
        if FurtherCheck.INTEGERS in self._applicable:
            with contextlib.suppress(Failure):  # It may insist on more than their range.
                leaves = _integer_leaves(self._at_ends(mode := EndsOfRanges()))
                return leaves if mode.changed else {}
        return {}

    def _attempt_integers(self, name: str, make: Callable[[], Inputs]) -> bool:
        runs = self._attempt(name, make) is not None
        if runs and self._proven_gradients.has_gradients:
            self._attempt(name, make, self._proven_gradients)
        return runs

    def _attempt_cut(self, cut: Cut, watch: Watch | None = None) -> bool:
        trial = dataclasses.replace(self.cut_trial(cut), watch=watch or Watch())
        return bool(cut) and self._run(trial, is_cut=True) is not None

    def _attempt(
        self, name: str, make: Callable[[], Inputs], watch: Watch | None = None
    ) -> Report | None:
        seed = self._context.seed_for("call", name)
        return self._run(Trial(Kind.VARIED, name, make, seed, watch or Watch()))

    def _run(self, trial: Trial, *, is_cut: bool = False) -> Report | None:
        """None if the reference gives no answer."""
        with CheckedAttention() if is_cut else contextlib.nullcontext():
            expected = self._checks.expect(trial)
        if expected is None:
            return None
        lacks = trial.watch.has_gradients and not any(path.endswith(".grad") for path in expected)
        if lacks or (is_cut and (self._mixes_samples(expected) or self._resizes(expected))):
            self._reference.undo()
            return None
        try:
            return self._checks.run(trial, expected)
        except Failure as failure:
            if failure.status is not Status.REJECTED:
                raise
            raise self._checks.as_fragile(trial, failure) from None

    def _mixes_samples(self, expected: dict[str, Leaf]) -> bool:
        """A `view(-1, width)` may run on another width, by cutting the batch up anew."""
        sizes = {size for shape in self._checks.trials.shapes for size in shape}
        batched, outputs = self._reference.traits.batched, tensors(expected).items()
        return any(path in batched and {*out.shape[:1]} - sizes for path, out in outputs)

    def _resizes(self, expected: dict[str, Leaf]) -> bool:
        """PyTorch resizes a tensor that it is given as `out=`, where a kernel would not."""
        written = (t for path, t in tensors(expected).items() if path.startswith("inputs"))
        return any(tuple(tensor.shape) not in self._checks.trials.shapes for tensor in written)

    def _changed(self, change: Callable[[Inputs], Inputs]) -> Callable[[], Inputs]:
        return lambda: change(self._checks.draw())

    def _wanted_gradients(self) -> Watch:
        inputs = self._reference.traits.stand_ins
        return Watch(input_gradients=tuple(i for i, t in inputs.items() if t.requires_grad))

    def _unless_full(self, kind: FurtherCheck, check: Callable[[], bool]) -> bool:
        """A problem that only just fits is no worse for leaving no room for one more check."""
        try:
            return check()
        except Exception as error:
            full = isinstance(error, Failure) and error.status is Status.OUT_OF_MEMORY
            if self._options.requires(kind) or not (full or exceptions.is_out_of_memory(error)):
                raise
        self._context.retry_alone()
        return self._context.retry_without(f"all {kind}")


def _takes_gradient(tensor: torch.Tensor) -> bool:
    return (tensor.is_floating_point() and tensor.element_size() > 1) or tensor.is_complex()


def _integer_leaves(inputs: Inputs) -> dict[int, torch.Tensor]:
    return {i: t.cpu() for i, t in dense_leaves(inputs).items() if integers.holds_integers(t)}


def _with_values(inputs: Inputs, place: int, new: torch.Tensor) -> Inputs:
    return replace_tensors(inputs, lambda i, t: new.to(t, copy=True) if i == place else t)


def _cause(refusal: Refusal) -> str:
    return shorten(exceptions.headline(refusal.diagnostics[0]), 200)


def _uses_distributed(problem: Source) -> bool:
    return any(
        "distributed" in ast.unparse(node)
        if isinstance(node, ast.Import | ast.ImportFrom)
        else isinstance(node, ast.Attribute) and ast.unparse(node) == "torch.distributed"
        for node in ast.walk(problem.parse())
    )
