"""One model's attempts at one problem: rounds of turns, each ending in a judged solution."""

import dataclasses
import json
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from pathlib import Path

from warpsmith.agent import prompt
from warpsmith.agent.chat import conversation
from warpsmith.agent.chat.calls import fenced_code, find_calls, read_arguments
from warpsmith.agent.chat.client import Chat
from warpsmith.agent.chat.completion import UNREADABLE, Completion, ToolCall
from warpsmith.agent.chat.errors import ContextFullError
from warpsmith.agent.folder import Problem
from warpsmith.agent.placement import EpisodeTools
from warpsmith.agent.settings import Settings
from warpsmith.agent.standalone import save_standalone
from warpsmith.agent.tools import CHECK, CODE, PROFILE, SUBMIT, Reply
from warpsmith.agent.transcript import (
    Call,
    End,
    Ending,
    Outcome,
    Record,
    Round,
    Start,
    Transcript,
    Turn,
)
from warpsmith.judge import Options, Verdict
from warpsmith.judge.summary import summarize

_SHORTEST_REPLY = 256  # Tokens; no kernel fits in fewer.
_LIMIT_THAT_ALL_ACCEPT = 8192  # Servers refuse a max_tokens above what their model can give.
_SECONDS_BETWEEN_REPORTS = 0.5
_ENDINGS = {
    Ending.SUBMITTED: "The submission failed",
    Ending.OUT_OF_TURNS: "The turns ran out with no submission",
    Ending.OUT_OF_CALLS: "The tool calls ran out with no submission",
    Ending.OUT_OF_TOKENS: "The tokens ran out with no submission",
    Ending.CONTEXT_FULL: "The prompt does not fit in the model's context",
}


@dataclasses.dataclass(frozen=True)
class Retrying:
    """A setback that the episode is getting over by itself."""

    message: str


@dataclasses.dataclass(frozen=True)
class Receiving:
    """The model's reply is still arriving."""

    turn: int
    chunks: int
    seconds: float


Event = str | Retrying | Receiving | Turn | Outcome
"""What an episode reports to its watcher. A string says what it is doing now."""


class CannotJudgeError(RuntimeError):
    """The machine or the problem is at fault. The episode stays unfinished, to be resumed."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.message.rstrip("."))
        self.status = verdict.status


@dataclasses.dataclass(kw_only=True)
class Episode:
    problem: Problem
    sample: int
    folder: Path
    transcript: Transcript
    settings: Settings
    options: Options
    chat: Chat
    tools: EpisodeTools
    notify: Callable[[Event], None]
    stop: threading.Event

    def __post_init__(self) -> None:
        # A run that never gets an answer leaves no file, so its settings can still be corrected.
        self._unwritten: list[Record] = []
        if not self.transcript.records:
            problem = self.problem
            start = Start(
                problem=problem.name,
                level=problem.level,
                problem_id=problem.problem_id,
                sample=self.sample,
                model=self.settings.model,
                problem_source=problem.source.text,
                helpers_digest=problem.helpers_digest,
            )
            self._unwritten.append(start)

    def run(self) -> End:
        """Does what the transcript lacks. Raises `ServerError` and `CannotJudgeError`."""
        while not self._is_over():
            outcome = self._play_round(len(self.transcript.all(Outcome)) + 1)
            self._store(outcome)
            self._save_best()
            if self.settings.rounds > 1:
                self.notify(outcome)
        solution = self._save_best()
        if not isinstance(self.transcript.records[-1], End):
            self._store(self._end(solution))
        return self.transcript.all(End)[-1]

    def _is_over(self) -> bool:
        outcomes = self.transcript.all(Outcome)
        if not outcomes:
            return False
        return len(outcomes) >= self.settings.rounds or self._out_of_tokens()

    def _play_round(self, number: int) -> Outcome:
        if begun := self.transcript.all(Round, number):
            opening = begun[0]
        else:
            self.notify("checking the reference")
            reference = self.tools.check_reference()
            if reference.status.exit_code == 2:
                raise CannotJudgeError(reference)
            opening = self._opening(number, reference)
            self._unwritten.append(opening)
        while not (ending := self._ending(turns := self.transcript.all(Turn, number))):
            try:
                self._store(self._play_turn(opening, turns))
            except ContextFullError as error:
                if not self.transcript.records:  # Only another server can help.
                    raise ContextFullError(f"{_ENDINGS[Ending.CONTEXT_FULL]}: {error}") from None
                ending = Ending.CONTEXT_FULL
                break
            self.notify(self.transcript.all(Turn)[-1])
        return self._conclude(number, ending, _calls(turns))

    def _opening(self, number: int, reference: Verdict) -> Round:
        best, feedback = self._best() if number > 1 else None, ""
        if best and best.speedup is not None:
            feedback = self._use(PROFILE, best.code).text
        elif best and best.verdict:
            feedback = summarize(Verdict.from_json(best.verdict))
        return Round(
            round=number,
            system=prompt.system(self.settings, self.options, reference),
            prompt=prompt.task(self.problem.source, best, feedback),
        )

    def _ending(self, turns: Sequence[Turn]) -> Ending | None:
        if _submission(_calls(turns)):
            return Ending.SUBMITTED
        if len(turns) >= self.settings.max_turns:
            return Ending.OUT_OF_TURNS
        if self._calls_left(_calls(turns)) <= 0:
            return Ending.OUT_OF_CALLS
        return Ending.OUT_OF_TOKENS if self._out_of_tokens() else None

    def _play_turn(self, opening: Round, turns: Sequence[Turn]) -> Turn:
        number, started = len(turns) + 1, time.monotonic()
        self.notify(f"turn {number}: waiting for the model")
        completion, forgotten = self._ask(opening, turns)
        model_seconds = time.monotonic() - started
        earlier = _calls(turns)
        calls = self._answer(completion, earlier, number)
        return Turn(
            round=opening.round,
            turn=number,
            reasoning=completion.reasoning,
            content=completion.content,
            finish_reason=completion.finish_reason,
            calls=calls,
            notice=self._notice(completion, calls, earlier, number),
            forgotten=forgotten,
            model_seconds=round(model_seconds, 3),
            tool_seconds=round(sum(call.seconds for call in calls), 3),
            tokens_in=completion.tokens_in,
            tokens_out=completion.tokens_out,
            message=completion.message,
            items=completion.items,
        )

    def _ask(self, opening: Round, turns: Sequence[Turn]) -> tuple[Completion, int]:
        """A full context costs the older half of the turns, and in the end the reply's room."""
        forgotten = turns[-1].forgotten if turns else 0
        limit, room = self.settings.max_tokens, self._room_for_reply()
        if room is not None and room < (limit or _LIMIT_THAT_ALL_ACCEPT):
            limit = room
        on_chunk = self._chunk_counter(len(turns) + 1)
        while True:
            history = conversation.recall(opening, turns, forgotten)
            try:
                completion = self.chat.complete(history, limit, self._warn, on_chunk)
                return completion, min(forgotten, len(turns))
            except ContextFullError:
                if turns and forgotten <= len(turns):
                    forgotten += max(1, (len(turns) - forgotten + 1) // 2)
                elif limit is not None and limit >= 2 * _SHORTEST_REPLY:
                    limit //= 2
                else:
                    raise
                self._warn("the context is full: shortening the request")

    def _chunk_counter(self, turn: int) -> Callable[[int], None]:
        started, reported = time.monotonic(), -math.inf

        def on_chunk(chunks: int) -> None:
            nonlocal reported
            if (seconds := time.monotonic() - started) - reported >= _SECONDS_BETWEEN_REPORTS:
                reported = seconds
                self.notify(Receiving(turn, chunks, seconds))

        return on_chunk

    def _warn(self, message: str) -> None:
        self.notify(Retrying(message))

    def _answer(self, completion: Completion, earlier: Sequence[Call], turn: int) -> list[Call]:
        requests, from_fence = find_calls(completion), False
        if not requests and (code := fenced_code(completion)):
            # A model that can't call tools submits by repeating the code that passed.
            checks = CHECK in self.settings.tools and code not in _checked(earlier)
            requests = [ToolCall("", CHECK if checks else SUBMIT, json.dumps({CODE: code}))]
            from_fence = True
        calls: list[Call] = []
        for request in requests:
            started, before = time.monotonic(), [*earlier, *calls]
            arguments = read_arguments(request, cut_off=completion.finish_reason == "length")
            if excuse := self._why_not(before):
                reply = Reply.refusal(request.name, f"Not run: {excuse}.")
            elif request.name not in self.settings.tools:
                known = ", ".join(self.settings.tools)
                reply = Reply.refusal(request.name, f"There is no such tool. Use one of {known}.")
            elif arguments.fault:
                reply = Reply.refusal(request.name, arguments.fault)
            else:
                reply = self._use(request.name, arguments.code, f"turn {turn}: ")
            is_fresh = request.id and all(call.id != request.id for call in before)
            call = Call(
                id=request.id if is_fresh else f"call{len(before):05}",  # Mistral wants 9 letters.
                name=request.name,
                arguments=request.arguments,
                code=arguments.code,
                from_fence=from_fence,
                reply=reply.text,
                status=reply.status,
                counted=reply.counts and not excuse,
                seconds=round(time.monotonic() - started, 3),
                data=dict(reply.data),
            )
            calls.append(call)
        return calls

    def _why_not(self, before: Sequence[Call]) -> str | None:
        if _submission(before):
            return "the submission has ended the episode"
        return "the budget of tool calls is spent" if self._calls_left(before) <= 0 else None

    def _use(self, tool: str, code: str | None, when: str = "") -> Reply:
        self.notify(f"{when}{tool}")
        return self.tools.call(tool, code)

    def _notice(
        self, completion: Completion, calls: Sequence[Call], earlier: Sequence[Call], turn: int
    ) -> str:
        if _submission(calls):
            return ""
        notice = ""
        if completion.finish_reason == "length":
            notice = prompt.CUT_OFF
        elif completion.finish_reason == UNREADABLE:
            notice = prompt.UNREADABLE_CALL
        elif not calls and "```" in completion.content:
            notice = f"{prompt.NO_MODEL} {prompt.NO_CALL}"
        elif not calls:
            notice = prompt.NO_CALL
        elif calls[0].from_fence:
            notice = prompt.FENCE_PASSED if calls[0].passed else prompt.FENCE_FAILED
        spent, tokens = completion.tokens_in + completion.tokens_out, self._tokens_left()
        warning = prompt.budget_warning(
            turns=self.settings.max_turns - turn,
            calls=self._calls_left([*earlier, *calls]),
            tokens=None if tokens is None else tokens - spent,
            next_turn_tokens=spent + 2 * completion.tokens_out,
        )
        return f"{notice}\n{warning}".strip()

    def _conclude(self, number: int, ending: Ending, calls: Sequence[Call]) -> Outcome:
        """With no submission that passed, each checked solution is timed and the fastest taken.

        Those that the machine failed on are tried too. If it fails again on the model's last
        attempt, and no other can stand in, the round stays open.
        """
        submission = _submission(calls)
        if submission and submission.passed:
            return Outcome(
                round=number, ending=ending, code=submission.code, verdict=submission.data
            )
        fallbacks, checked, fault = [], _checked(calls), None
        for code in dict.fromkeys([*checked, *_unjudged(calls)]):
            if submission and code == submission.code:
                continue
            reply = self._use(SUBMIT, code, "falling back: ")
            if not reply.counts:
                fault = CannotJudgeError(Verdict.from_json(reply.data))
                if code in checked:
                    raise fault
                continue
            fallbacks.append(
                Outcome(
                    round=number, ending=ending, fallback=True, code=code, verdict={**reply.data}
                )
            )
        best = max(fallbacks, key=lambda outcome: outcome.speedup or 0, default=None)
        if best and (best.speedup is not None or not submission):
            return best
        judged = (CHECK, SUBMIT, "compile_kernel")
        failures = [c for c in calls if c.name in judged and c.status and not c.passed]
        if fault and failures and not failures[-1].counted and not submission:
            raise fault
        if not failures:
            return Outcome(round=number, ending=ending)
        last = submission or failures[-1]
        return Outcome(round=number, ending=ending, code=last.code, verdict=last.data)

    def _best(self) -> Outcome:
        """The fastest round; if none passed, the last that had code."""
        outcomes = reversed(self.transcript.all(Outcome))
        return max(outcomes, key=lambda outcome: (outcome.speedup or 0, outcome.code is not None))

    def _save_best(self) -> Path | None:
        best, path = self._best(), self.problem.solution(self.sample)
        if best.speedup is None or best.code is None:
            return None
        # A finished episode's file may since have been edited by hand.
        if not (isinstance(self.transcript.records[-1], End) and (self.folder / path).exists()):
            save_standalone(self.folder / path, best.code, self.problem.source)
        return path

    def _end(self, solution: Path | None) -> End:
        best, turns = self._best(), self.transcript.all(Turn)
        return End(
            **dataclasses.asdict(best),
            message=describe(best),
            solution=str(solution) if solution else None,
            turns=len(turns),
            tool_calls=sum(call.counted for call in _calls(turns)),
            tokens_in=sum(turn.tokens_in for turn in turns),
            tokens_out=sum(turn.tokens_out for turn in turns),
            model_seconds=round(sum(turn.model_seconds for turn in turns), 3),
            tool_seconds=round(sum(turn.tool_seconds for turn in turns), 3),
        )

    def _store(self, record: Record) -> None:
        if self.stop.is_set():  # Ctrl-C also kills the compilers, and the model is not to blame.
            raise CancelledError("the run was stopped")
        self._unwritten.append(record)
        while self._unwritten:
            self.transcript.append(self._unwritten.pop(0))

    def _calls_left(self, calls: Sequence[Call]) -> int:
        return self.settings.max_tool_calls - sum(call.counted for call in calls)

    def _tokens_left(self) -> int | None:
        budget, turns = self.settings.token_budget, self.transcript.all(Turn)
        return None if budget is None else budget - sum(turn.tokens for turn in turns)

    def _room_for_reply(self) -> int | None:
        """The next request will be about as long as the last one with its reply."""
        left, turns = self._tokens_left(), self.transcript.all(Turn)
        return left - turns[-1].tokens if left is not None and turns else left

    def _out_of_tokens(self) -> bool:
        room = self._room_for_reply()
        return room is not None and room <= 0


def describe(outcome: Outcome) -> str:
    """One or two sentences on how a round ended."""
    result = f"{outcome.status}"
    if outcome.speedup is not None:
        result += f", with a speedup of {outcome.speedup:.3g}×"
    if outcome.ending == Ending.SUBMITTED and not outcome.fallback:
        return f"Submitted: {result}."
    cause = _ENDINGS[Ending(outcome.ending)]
    if outcome.fallback:
        return f"{cause}, so it fell back to its best checked solution: {result}."
    last = f" The last attempt: {result}." if outcome.verdict else ""
    return f"{cause}, and no solution had passed a check.{last}"


def _calls(turns: Sequence[Turn]) -> list[Call]:
    return [call for turn in turns for call in turn.calls]


def _submission(calls: Sequence[Call]) -> Call | None:
    """One that was malformed, or that the machine could not judge, ends nothing."""
    return next((c for c in calls if c.name == SUBMIT and c.status and c.counted), None)


def _unjudged(calls: Sequence[Call]) -> list[str]:
    """The solutions that the machine failed on, and has not judged since."""
    latest = {c.code: c for c in calls if c.name in (CHECK, PROFILE, SUBMIT) and c.status}
    return [code for code, call in latest.items() if code and not call.counted]


def _checked(calls: Sequence[Call]) -> list[str]:
    passed = (c.code for c in calls if c.name in (CHECK, PROFILE) and c.passed and c.code)
    return list(dict.fromkeys(passed))
