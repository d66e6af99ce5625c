"""Where a model is served."""

import json
import os
import re
from dataclasses import dataclass, field
from enum import StrEnum
from urllib.parse import SplitResult, urlsplit

from warpsmith.judge import UsageError

RETRIES = 8
RETRIES_IF_NEVER_REACHED = 2  # The address is more likely wrong than the server down.

_OPENAI = "api.openai.com"


class Api(StrEnum):
    CHAT = "chat"
    RESPONSES = "responses"


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    base_url: str | None = None
    """By default $OPENAI_BASE_URL, else OpenAI's own. A query in it goes with each request."""
    key: str | None = field(default=None, repr=False)
    retries: int | None = None
    """By default `RETRIES`, and fewer while the server has never answered."""
    timeout: float = 1200.0
    """The longest that the server may stay silent."""
    api: Api | None = None
    """By default Responses on OpenAI's own address, and chat completions elsewhere."""

    def __post_init__(self) -> None:
        if self.base_url is None:
            base_url = os.environ.get("OPENAI_BASE_URL")
            if not base_url and not self.key:
                raise UsageError("set OPENAI_API_KEY, or name a server with --base-url")
            object.__setattr__(self, "base_url", base_url or f"https://{_OPENAI}/v1")
        if not self._is_web_address():
            raise UsageError("--base-url must be like http://127.0.0.1:8000/v1")
        if self.key and not re.fullmatch(r"[!-~]+", self.key):
            raise UsageError("the API key has a space or a character that is not ASCII")
        if self.api is None:
            is_openai = f".{self.url.hostname}".endswith(f".{_OPENAI}")  # Such as eu.api.openai.com
            object.__setattr__(self, "api", Api.RESPONSES if is_openai else Api.CHAT)
        elif self.api not in list(Api):
            raise UsageError(f"{self.api!r} is not an API: use {' or '.join(Api)}")

    @property
    def url(self) -> SplitResult:
        return urlsplit(self.base_url or "")

    def redact(self, text: str) -> str:
        """A placeholder such as `EMPTY` or `ollama` is no secret, and may well occur in code."""
        if not self.key or len(self.key) < 8 or (self.key.isalpha() and len(self.key) < 16):
            return text
        return text.replace(self.key, "[key]").replace(json.dumps(self.key)[1:-1], "[key]")

    def _is_web_address(self) -> bool:
        try:
            url = self.url
            return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
        except ValueError:
            return False
