"""What a run asks of the model, and how much it may spend."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from warpsmith.agent.tools import TOOLS, choose_tools
from warpsmith.judge import UsageError


class Backend(StrEnum):
    CUDA = "cuda"
    TRITON = "triton"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """They are stored with the run, so the server's address and key are not among them."""

    model: str
    backend: Backend = Backend.CUDA
    tools: tuple[str, ...] = tuple(TOOLS)
    """`submit_kernel` is always added."""
    max_turns: int = 10
    max_tool_calls: int = 30
    """Both are for each round."""
    rounds: int = 1
    samples: int = 1
    max_tokens: int | None = None
    """For one reply."""
    token_budget: int | None = None
    """For one episode, in and out together."""
    temperature: float | None = None
    top_p: float | None = None
    reasoning_effort: str | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    """More fields for each request, such as `top_k`."""
    instructions: str = ""
    """The user's own text, for the end of the system prompt."""

    def __post_init__(self) -> None:
        if not self.model.strip():
            raise UsageError("name the model")
        if self.backend not in list(Backend):
            raise UsageError(f"{self.backend!r} is not a backend: use {' or '.join(Backend)}")
        counts = ("max_turns", "max_tool_calls", "rounds", "samples", "max_tokens", "token_budget")
        for name in counts:
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"--{name.replace('_', '-')} must be at least 1, not {value}")
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise UsageError(f"--temperature must be 0 or more, not {self.temperature}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UsageError(f"--top-p must be above 0 and at most 1, not {self.top_p}")
        object.__setattr__(self, "backend", Backend(self.backend))
        object.__setattr__(self, "tools", choose_tools(self.tools))
