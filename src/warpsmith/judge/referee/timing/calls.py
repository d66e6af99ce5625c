"""The calls that are timed. Under `strict` each gets new values, and its outputs are checked."""

import functools
import itertools

from warpsmith.judge.model.calls import Watch
from warpsmith.judge.referee.context import Context
from warpsmith.judge.referee.inputs import values
from warpsmith.judge.referee.inputs.nests import Inputs, dense_leaves
from warpsmith.judge.referee.inputs.shapes import FreshValues
from warpsmith.judge.referee.proxies import WorkerProxy
from warpsmith.judge.referee.reference import SHAPE_SEED, Kind, Reference, Trial
from warpsmith.judge.referee.trials import Report, Trials


class TimedCalls:
    def __init__(
        self,
        context: Context,
        reference: Reference,
        trials: Trials,
        worker: WorkerProxy,
        watch: Watch,
        *,
        trusted: bool,
    ) -> None:
        self._context = context
        self._reference = reference
        self._trials = trials
        self._watch = watch
        self._trusted = trusted
        self._numbers = itertools.count()
        self.worker = worker
        self.device = context.device
        traits = reference.traits
        self.bytes = traits.input_bytes + traits.output_bytes
        if watch.has_gradients:
            self.bytes += self.bytes + traits.weight_bytes
        if not context.job.options.strict:
            trials.share([reference.draw(context.job.options.seed or 0)])

    @property
    def layout(self) -> object:
        return self._trials.shared.layout[0]

    def single(self, mode: str = "time") -> Report:
        options = self._context.job.options
        if options.strict:
            return self._trials.run(self.worker, self._trial(), mode, trusted=self._trusted)
        return self._unchecked(options.seed or 0, mode, self._watch)

    def warm(self) -> Report:
        """A trusted call is unchecked here, lest our own model get ahead of the solution."""
        if not (self._trusted and self._context.job.options.strict):
            return self.single()
        trial = self._trial()
        self._trials.share([trial.make()])
        return self._unchecked(trial.seed, "time", self._reference.watch(trial))

    def burst(self, size: int) -> Report:
        trials = [self._trial() for _ in range(size)]
        return self._trials.burst(self.worker, trials, trusted=self._trusted)

    def _unchecked(self, seed: int, mode: str, watch: Watch) -> Report:
        report = self._trials.call(self.worker, [seed], mode, watch)
        self.worker("release", trim=False)
        return report

    def _trial(self) -> Trial:
        number, seed_for = next(self._numbers), self._context.seed_for
        purpose = number, self._watch.has_gradients
        make = functools.partial(self._draw, seed_for("timed", *purpose))
        name = f"the inputs of timed call {number + 1}"
        return Trial(Kind.TIMED, name, make, seed_for("timed call", *purpose), self._watch)

    def _draw(self, seed: int) -> Inputs:
        """Where `get_inputs()` draws its shapes, they are still the same in every timed call."""
        reference = self._reference
        if reference.has_timed_form(inputs := reference.draw(seed)):
            return values.refresh(inputs, reference.traits.fixed, seed)
        del inputs
        with FreshValues(seed) as fresh:
            inputs = reference.draw(SHAPE_SEED)
        if not (fresh.redrawn and reference.has_timed_form(inputs)):
            inputs = reference.draw(SHAPE_SEED)
        return values.refresh(inputs, dense_leaves(inputs), seed)
