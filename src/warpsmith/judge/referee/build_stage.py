"""The first stage: both models are made, and the solution's gets the reference's weights."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn

import torch

from warpsmith.common.diagnostics import first_few, shorten
from warpsmith.judge.job import Stage
from warpsmith.judge.model.ipc import SharedTensors
from warpsmith.judge.model.weights import Constant, weights
from warpsmith.judge.referee.checks import OWN_TRIALS
from warpsmith.judge.referee.constants import construct_varied
from warpsmith.judge.referee.context import Context, Retry
from warpsmith.judge.referee.inputs.nests import dense_leaves
from warpsmith.judge.referee.proxies import WorkerProxy, garbled
from warpsmith.judge.referee.reference import Reference
from warpsmith.judge.verdict import Failure, Status

VARIED_WEIGHTS = "other values in constant weights"
_MOST_SET_APART = 8  # Each makes both models again.
_VARIED_TRIALS = 7  # At least this many follow the problem's own inputs, where those hold floats.


@dataclasses.dataclass(frozen=True)
class Pairing:
    """One way for the solution's weights to come by their values. The default goes by name."""

    by_shape: bool = False
    """Also pair those that only their shape joins."""
    in_order: bool = False
    """Pair all that have other names by the order in which they are made."""
    keep_own: bool = False
    """Copy none: the solution made them from the same seed, and may have folded them in place."""
    any_order: bool = False
    """Give all constant weights of one size the same values."""
    apart: tuple[int | None, int | None] = (None, None)
    """But not the reference's or the solution's weight of this number among those of one size."""


@dataclasses.dataclass(frozen=True)
class Differences:
    """How the solution's weights differ from the reference's, under the reference's names."""

    replaced: Sequence[str] = ()
    by_shape: Sequence[str] = ()
    in_order: Sequence[str] = ()
    unpaired: Sequence[str] = ()
    same_order: bool = True
    """Whether the order in which the solution made its varied weights can't have mattered."""

    @property
    def could_be_copied(self) -> set[str]:
        return {*self.replaced, *self.by_shape, *self.in_order}

    def other_pairings(self) -> list[Pairing]:
        """Those that could give another result than the default."""
        others = [Pairing(by_shape=True)] if self.by_shape else []
        others += [Pairing(keep_own=True)] if self.replaced else []
        guess = [Pairing(in_order=True)] if self.in_order else []
        alike = [dataclasses.replace(pairing, any_order=True) for pairing in (Pairing(), *others)]
        return others + guess + ([] if self.same_order else alike)

    def notes(self, pairing: Pairing) -> Iterator[str]:
        if pairing.by_shape:
            yield f"ModelNew got the reference's {listed(self.by_shape)} by shape alone."
        if pairing.keep_own:
            yield f"ModelNew kept its own {listed(self.replaced)}, and can't load the reference's."

    def warnings(self, pairing: Pairing) -> Iterator[str]:
        if pairing.in_order:
            yield (
                f"ModelNew got the reference's {listed(self.in_order)} by their order and shapes, "
                "so the way in which its __init__ makes them is not checked."
            )
        if pairing.any_order:
            yield (
                "ModelNew is right only if constant weights of one size all get the same values. "
                "It makes them in another order than Model, or mixes them up. Give them Model's "
                "names to have that checked."
            )


class BuildStage:
    def __init__(self, context: Context, reference: Reference, worker: WorkerProxy) -> None:
        self._context = context
        self._reference = reference
        self._worker = worker
        self._differences = Differences()
        self._only: Collection[Constant] = ()
        """The constants that are varied."""
        self._varies_its_own = False
        """Whether the solution makes any constant weight like one of the reference's."""
        self._tables: list[str] = []
        """These are part of the model's definition, so the solution must make them itself."""
        self._check_seconds = 0.0
        """What the solution took for its last check."""

    def run(self) -> None:
        """Both models are made side by side, on the CPU, before the GPU is taken."""
        context, worker, reference = self._context, self._worker, self._reference
        context.findings.notes += worker.gaps
        allowed = context.attempt.constants if context.job.options.strict else ()
        only = None if allowed is None else {(int(size), value) for size, value in allowed}
        worker.start("load", seed=reference.seed, only=only)
        if dense_leaves(reference.arguments):
            context.caller.hold("checking")
        self._make_reference(only)
        varied = worker.finish()
        # A constant of the solution's own, such as a scale of ones, is no weight of the problem's.
        if (
            reference.copied
            or not isinstance(varied, list)
            or any(c not in map(list, reference.constants) for c in varied)
        ):
            self._make_solution(Pairing())
        self._varies_its_own = isinstance(varied, list) and any(
            list(constant) in varied for constant in reference.constants
        )
        builds = self.list_builds()
        if context.job.stage is Stage.BUILD:
            return
        if context.device.type == "cpu" and any(build.get("kernels") for build in builds):
            message = "The solution has CUDA kernels, and this job has no GPU."
            raise Failure(Status.UNAVAILABLE, message)
        self._differences = found = self._give_weights(Pairing())
        frozen = {name for name, t in weights(reference.model).items() if not t.requires_grad}
        if (frozen - reference.varied_weights.keys()) & found.could_be_copied:
            self._tables = reference.tables()
            self._make_solution(Pairing())
            self._differences = self._give_weights(Pairing())

    def _make_reference(self, only: Collection[Constant] | None) -> None:
        try:
            construct_varied(self._reference, only)
        except Failure:
            if only is None or only:
                raise Retry(constants=[], kept=[]) from None
            raise
        self._only = self._reference.constants

    def _make_solution(self, pairing: Pairing) -> None:
        reference = self._reference
        order = {"any_order": pairing.any_order, "apart": pairing.apart[1]}
        constants = {"only": reference.constants, "copied": reference.copied}
        self._worker("construct", seed=reference.seed, **constants, **order)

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
        if not (failure := self._try(check)):
            return
        try:
            self._try_other_weights(failure, check)
        except Failure as last:
            if last.status is Status.TIMEOUT:
                self._give_up(failure)
            raise

    def _try_other_weights(self, failure: Failure, check: Callable[[], None]) -> None:
        notes, differences = self._context.findings.notes, self._differences
        varied, closest = list(self._reference.varied_weights), Pairing()
        for pairing in differences.other_pairings():
            self._stop_if_slow(failure, check)
            other = self._mismatch_with(pairing, check, vary=bool(varied))
            if pairing.any_order and not other:
                if self._leaves_one_out(pairing, check):
                    continue
                other = self._mismatch_with(pairing, check, vary=True)  # Its weights again.
            if not other:
                notes += differences.notes(pairing)
                self._context.findings.warnings += differences.warnings(pairing)
                return
            if _wrong(other) < _wrong(failure):
                failure, closest = other, pairing
        if varied:
            if not (plain := self._with_constants(failure, check)):
                raise _needs_constants(failure, listed(varied))
            failure = plain
        if closest.by_shape:
            notes += differences.notes(Pairing(by_shape=True))
        if differences.unpaired:
            notes.append(
                "The weights may be the cause: none of ModelNew's has the name or values of "
                f"{listed(differences.unpaired)}. To rule that out, make the same layers as Model, "
                "and pack or rearrange their weights afterwards."
            )
        if differences.replaced:
            notes.append(
                f"ModelNew makes {listed(differences.replaced)} differently, and is wrong with the "
                "reference's values as with its own. If __init__ folds or rearranges a weight, "
                "make the layers in Model's order."
            )
        raise failure

    def _with_constants(self, failure: Failure, check: Callable[[], None]) -> Failure | None:
        """The least mismatch when no weight is varied, or None if some pairing then passes."""
        mismatches = []
        for pairing in Pairing(), *self._differences.other_pairings():
            if not pairing.any_order:
                self._stop_if_slow(failure, check)
                if not (mismatch := self._mismatch_with(pairing, check, vary=False)):
                    return None
                mismatches.append(mismatch)
        return min(mismatches, key=_wrong)

    @property
    def _seconds_for_a_call(self) -> float:
        """What each call that a pass still needs can take."""
        inputs = self._reference.traits.stand_ins.values()
        calls = OWN_TRIALS + _VARIED_TRIALS * any(t.is_floating_point() for t in inputs)
        return self._worker.seconds_left / calls

    def _stop_if_slow(self, failure: Failure, check: Callable[[], None]) -> None:
        """A solution that has no time left to pass in is wrong, and holds up no other job."""
        if self._check_seconds > self._seconds_for_a_call:
            with self._worker.within(self._seconds_for_a_call):
                self._try(check)  # A new model's first call may have tuned or compiled it.
        if self._check_seconds > self._seconds_for_a_call:
            self._give_up(failure)

    def _give_up(self, failure: Failure) -> NoReturn:
        self._context.findings.notes.append(
            "The weights may be the cause, but the solution is too slow to be tried with "
            "others. Give them Model's names and use them all, or raise --timeout."
        )
        raise failure

    def _leaves_one_out(self, pairing: Pairing, check: Callable[[], None]) -> bool:
        """Whether the solution's output depends on fewer weights of one size than the reference's.
        With the same values in all, it would pass on one norm's weights in place of two."""
        starts = self._reference.varied_weights
        kinds = {
            tensor.data_ptr(): (tensor.numel(), starts[name], tensor.requires_grad)
            for name, tensor in weights(self._reference.model).items()
            if name in starts
        }
        alike = max(Counter(kinds.values()).values(), default=0) if self._varies_its_own else 0
        numbers = range(min(alike, _MOST_SET_APART))

        def ignores(*apart: Any) -> bool:
            changed = dataclasses.replace(pairing, apart=apart)
            return not self._mismatch_with(changed, check, vary=True)

        ignored = sum(ignores(None, number) for number in numbers)
        return ignored > 0 and ignored > sum(ignores(number, None) for number in numbers)

    def _mismatch_with(
        self, pairing: Pairing, check: Callable[[], None], *, vary: bool
    ) -> Failure | None:
        """Makes both models again, and then the check."""
        reference, worker = self._reference, self._worker
        reference.construct(self._only if vary else (), pairing.any_order, pairing.apart[0])
        self._make_solution(pairing)
        self._give_weights(pairing)
        reference.place()
        worker("place")
        return self._try(check)

    def _try(self, check: Callable[[], None]) -> Failure | None:
        before = self._worker.seconds_left
        failure = _mismatch(check)
        self._check_seconds = before - self._worker.seconds_left
        return failure

    def _give_weights(self, pairing: Pairing) -> Differences:
        theirs = weights(self._reference.model)
        if not theirs or not self._context.job.options.strict:
            return Differences()
        apart = [] if pairing.apart == (None, None) else self._reference.varied_weights
        shared = SharedTensors(torch.device("cpu"))
        shared.put({name: tensor.detach() for name, tensor in theirs.items()})
        report = self._worker(
            "take_weights",
            shared.region.fds,
            handle=shared.region.handle,
            layout=shared.layout,
            starts=self._reference.varied_weights,
            has_repeats=self._reference.has_repeats,
            withheld=list(theirs) if pairing.keep_own else [*self._tables, *apart],
            by_shape=pairing.by_shape,
            in_order=pairing.in_order,
        )
        match report:
            case {
                "replaced": list(replaced),
                "by_shape": list(by_shape),
                "in_order": list(in_order),
                "unpaired": list(unpaired),
                "same_order": bool(same),
            }:
                return Differences(
                    _texts(replaced), _texts(by_shape), _texts(in_order), _texts(unpaired), same
                )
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
    message = (
        f"Right with the constants that the weights start as, but wrong with other values in "
        f"{names}: {failure.message.partition(': ')[2]}"
    )
    hint = (
        "A trained model has other values there. Hold each under the reference's name, and use it."
    )
    mismatch = dataclasses.replace(failure.mismatch, inputs=VARIED_WEIGHTS)
    cause = "A weight that starts as a constant is ignored, or taken for another."
    fault = dataclasses.replace(failure.diagnostics[0], message=cause, hint=hint)
    return Failure(Status.FRAGILE, message, [fault], mismatch)


def _texts(names: list[object]) -> list[str]:
    return list(map(str, names))


def listed(names: Sequence[str]) -> str:
    return shorten(first_few(names, 4), 200)
