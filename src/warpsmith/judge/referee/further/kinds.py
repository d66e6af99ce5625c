"""Each kind of further check, and the list of those that a pass has not had."""

import ast
import contextlib
import functools
from collections.abc import Callable

import torch

from warpsmith.common.diagnostics import first_few, shorten
from warpsmith.common.source import Source
from warpsmith.judge.job import FurtherCheck
from warpsmith.judge.model import exceptions
from warpsmith.judge.model.calls import Watch
from warpsmith.judge.model.weights import weights
from warpsmith.judge.referee.accuracy import compare
from warpsmith.judge.referee.checks import MOST_SINGLE_INPUTS, OWN, Checks, Refusal, singles
from warpsmith.judge.referee.context import Context
from warpsmith.judge.referee.further.attempts import Attempts, cause_of, is_deliberate
from warpsmith.judge.referee.further.gradients import Gradients
from warpsmith.judge.referee.inputs import integers, values
from warpsmith.judge.referee.inputs.integers import EndsOfRanges, IndexedWrites
from warpsmith.judge.referee.inputs.layouts import LAYOUTS
from warpsmith.judge.referee.inputs.nests import (
    Inputs,
    dense_leaves,
    replace_tensors,
    whole_numbers,
)
from warpsmith.judge.referee.inputs.shapes import Cut, Dimension, Place, crop, find_dimensions
from warpsmith.judge.referee.reference import Reference, Trial
from warpsmith.judge.verdict import Failure, Status

_INTEGER_DRAWS = 3


class FurtherChecks:
    """Each kind is a method of that name, which says whether the solution was put to the test."""

    def __init__(self, context: Context, reference: Reference, checks: Checks) -> None:
        self._context = context
        self._options = context.job.options
        self._findings = context.findings
        self._reference = reference
        self._checks = checks
        self._attempt = Attempts(context, reference, checks)
        self._gradients = Gradients(context, reference, checks)
        traits, inputs = reference.traits, reference.traits.stand_ins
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
    def every_gradient(self) -> Watch:
        return self._gradients.every

    @property
    def untested(self) -> list[str]:
        kinds = [kind.value for kind in self._applicable if kind not in self.passed]
        several_ranks = self._options.strict and _uses_distributed(self._context.job.problem)
        return kinds + ["distributed"] * several_ranks

    def run(self, *kinds: FurtherCheck) -> None:
        """Of these kinds, makes those that apply and were asked for."""
        for kind in kinds:
            by_default = kind is FurtherCheck.GRADIENTS and self._gradients.wanted.has_gradients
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
        report = self._attempt("the state that a call leaves", watch=watch)
        if report and report["absent"]:
            message = (
                f"Right on {OWN}, but the reference updates {first_few(report['absent'], 1)}, "
                "which the solution does not have. Keep that state under the reference's names."
            )
            raise Failure(Status.FRAGILE, message)
        # A running maximum or range changes only on values that it has not met yet.
        self._attempt("the state that other values leave", values.beyond, watch)
        return report is not None

    def gradients(self) -> bool:
        return self._gradients.check()

    def shapes(self) -> bool:
        tried, all_odd = False, dict[Place, int]()
        for dimension in self.dimensions():
            if self._leaves_input_unread(dimension):
                continue
            odd = dimension.cut(dimension.odd)
            runs = self._attempt_cut(odd)
            if runs and FurtherCheck.GRADIENTS in self.passed:
                self._attempt_cut(odd, self.every_gradient)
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
            # Inputs that all lie alike can hide a fault.
            groups |= {f"a {layout.name} input {i}": [i] for i in singles(targets)}
            for name, group in groups.items():
                try:
                    change = functools.partial(layout.apply, targets=group)
                    tried |= self._attempt(name, change) is not None
                except Refusal as refusal:
                    if not is_deliberate(refusal):
                        raise
                    tried, refused[layout.name] = True, cause_of(refusal)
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
                    tried |= self._attempt_integers(f"{name} in input {i}", swap)
        if self._drawn:
            at_ends = functools.partial(self._at_ends, often=not self._writes_by_index())
            tried |= self._attempt_integers("integers at the ends of their range", at_ends)
        if not tried:
            self._findings.notes.append("No other integers were found on which the reference runs.")
        return tried

    def dimensions(self) -> list[Dimension]:
        """A size that a model is told of may be relied on, unless a weight's shape settles it."""
        drawn = self._drawn  # Its draws come first, so that no two are held at once.
        inputs = self._checks.draw()
        in_weights = {size for t in weights(self._reference.model).values() for size in t.shape}
        told = {*whole_numbers(self._reference.arguments), *self._reference.numbers_in_code()}
        told -= in_weights
        if any(2 in tensor.shape[1:] for tensor in dense_leaves(inputs).values()):
            told |= in_weights & {2}  # It could only become 1, and be broadcast against the weight.
        return find_dimensions(inputs, told | set(whole_numbers(inputs)), drawn)

    def cut_trial(self, cut: Cut, watch: Watch | None = None) -> Trial:
        changes = ", ".join(
            f"{size} in axis {axis} of input {i}" for (i, axis), size in cut.items()
        )
        name = f"other sizes ({shorten(changes, 120)})"
        return self._attempt.trial(name, functools.partial(crop, cut=cut), watch)

    def _leaves_input_unread(self, dimension: Dimension) -> bool:
        """A loop over one input's length runs on a longer partner, and skips the rest of it."""
        cut = dimension.cut(dimension.odd)
        if not (
            cut and dimension.partners and (alone := self._attempt.answer(self.cut_trial(cut)))
        ):
            return False
        return any(
            compare.all_same(alone, self._attempt.answer(self.cut_trial(wider)), 0)
            for wider in ({**cut, place: dimension.odd} for place in dimension.partners)
        )

    def _at_ends(self, inputs: Inputs, *, often: bool = True) -> Inputs:
        """Draws the same inputs again, in their place."""
        inputs.clear()
        with EndsOfRanges(often=often):
            return self._checks.draw()

    @functools.cached_property
    def _drawn(self) -> list[int]:
        """The inputs that the problem draws with `randint`."""
        if FurtherCheck.INTEGERS in self._applicable:
            with contextlib.suppress(Failure):  # It may insist on more than their range.
                usual = _integer_leaves(inputs := self._checks.draw())
                ends = _integer_leaves(self._at_ends(inputs))
                return [i for i in usual if i in ends and not torch.equal(usual[i], ends[i])]
        return []

    def _writes_by_index(self) -> bool:
        twin, inputs, writes = self._reference.twin(), self._checks.draw(), IndexedWrites()
        with contextlib.suppress(Failure), writes:
            self._reference.call(twin, inputs, self._reference.seed)
        return writes.seen

    def _attempt_integers(self, name: str, change: Callable[[Inputs], Inputs]) -> bool:
        runs = self._attempt(name, change) is not None
        if runs and FurtherCheck.GRADIENTS in self.passed:
            self._attempt(name, change, self.every_gradient)
        return runs

    def _attempt_cut(self, cut: Cut, watch: Watch | None = None) -> bool:
        return bool(cut) and self._attempt.run(self.cut_trial(cut, watch), is_cut=True) is not None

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


def _integer_leaves(inputs: Inputs) -> dict[int, torch.Tensor]:
    return {i: t.cpu() for i, t in dense_leaves(inputs).items() if integers.holds_integers(t)}


def _with_values(inputs: Inputs, place: int, new: torch.Tensor) -> Inputs:
    return replace_tensors(inputs, lambda i, t: new.to(t, copy=True) if i == place else t)


def _uses_distributed(problem: Source) -> bool:
    return any(
        "distributed" in ast.unparse(node)
        if isinstance(node, ast.Import | ast.ImportFrom)
        else isinstance(node, ast.Attribute) and ast.unparse(node) == "torch.distributed"
        for node in ast.walk(problem.parse())
    )
