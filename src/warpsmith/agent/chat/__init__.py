"""The exchange with a model's server.

client        the requests, with their retries
conversation  an episode's records as the messages of a request
calls         the tool calls in a reply, however the model wrote them
"""

from warpsmith.agent.chat.client import Endpoint

__all__ = ["Endpoint"]
