"""Shows a solve run on standard error: each turn as it ends, and what is under way."""

import threading
from typing import Self

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.text import Text

from warpsmith.agent.episode import Event, Receiving, Retrying, describe
from warpsmith.agent.run import Result
from warpsmith.agent.transcript import Outcome, Turn
from warpsmith.common.diagnostics import printable, shorten

_FIRST_SIGN_OF_LIFE, _LONGEST_SILENCE = 10.0, 60.0  # Seconds, in a log.


class LiveTurns:
    """A watcher for `solve`. A model's text is never read as markup, nor sent raw."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        self._rows = Progress(
            SpinnerColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._tasks: dict[str, TaskID] = {}
        self._next_sign: dict[str, float] = {}
        self._mutex = threading.Lock()

    def __enter__(self) -> Self:
        self._rows.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._rows.disable:
            self._rows.stop()

    def __call__(self, label: str, event: Event | Result) -> None:
        with self._mutex:
            if label not in self._tasks and not isinstance(event, Retrying):
                self._tasks[label] = self._rows.add_task(label)
            match event:
                case Retrying():
                    self._print(label, (event.message, "yellow"))
                case Receiving():
                    self._show_life(label, event)
                case Turn():
                    self._print(label, (_heading(event), ""), *_details(event))
                case Outcome():
                    self._print(label, (f"round {event.round}: {describe(event)}", ""))
                case Result():
                    self._rows.remove_task(self._tasks.pop(label))
                    self._print(label, (event.message, "bold"))
                case _:
                    self._next_sign[label] = _FIRST_SIGN_OF_LIFE
                    self._rows.reset(self._tasks[label], description=_line(f"{label}  {event}"))

    def _show_life(self, label: str, reply: Receiving) -> None:
        text = f"turn {reply.turn}: receiving the reply, {reply.chunks:,} chunks so far"
        self._rows.update(self._tasks[label], description=_line(f"{label}  {text}"))
        if self._rows.disable and reply.seconds >= self._next_sign[label]:
            self._next_sign[label] = reply.seconds + min(reply.seconds, _LONGEST_SILENCE)
            self._print(label, (f"{text}, after {reply.seconds:.0f} s", "dim"))

    def _print(self, label: str, *lines: tuple[str, str]) -> None:
        body = Text("\n  ").join(Text(_line(text), style) for text, style in lines)
        self._console.print(Text.assemble((label, "cyan"), "  ", body))


def _heading(turn: Turn) -> str:
    return (
        f"round {turn.round}, " * (turn.round > 1)
        + f"turn {turn.turn}: model {turn.model_seconds:.1f} s, tools {turn.tool_seconds:.1f} s, "
        + f"{turn.tokens_in:,} tokens in, {turn.tokens_out:,} out"
    )


def _details(turn: Turn) -> list[tuple[str, str]]:
    lines = [(shorten(turn.reasoning or turn.content, 160), "dim")]
    for call in turn.calls:
        colour = "green" if call.passed else "red" if call.counted else "yellow"
        lines.append((call.reply.partition("\n")[0], colour))
    lines.append((turn.notice, "yellow"))
    return [line for line in lines if line[0]]


def _line(text: str) -> str:
    return shorten(printable(" ".join(text.split())), 400)
