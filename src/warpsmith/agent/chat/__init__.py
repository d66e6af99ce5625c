"""The exchange with a model's server. Only `client` needs the `openai` package.

endpoint       the server's address, key and API
client         sends a request, streams the reply, and retries
errors         what a server's error means
workarounds    changes to a request that some servers ask for
chat_api       the format of chat completions; `deltas` joins their streamed pieces
responses_api  the format of the Responses API
completion     a reply, the same for both
conversation   an episode's turns, shortened to fit the context
calls          the tool calls in a reply, however the model wrote them
"""

from warpsmith.agent.chat.endpoint import Api, Endpoint

__all__ = ["Api", "Endpoint"]
