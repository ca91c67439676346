"""A list of prompts as calls, of which a window is open at a time."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import grpc

from oarlock.api import generation_pb2 as pb
from oarlock.client.requests import InvalidRequest, build_request
from oarlock.client.results import Generation, read_generation

Prompts = Sequence[str | Sequence[int] | Sequence[Mapping[str, Any]]]  # Each is a text, token ids or a chat.

_OPEN_REQUESTS = 1024  # Enough to fill several replicas.


class Window:
    """Send what `unsent` yields, and give each call's end to `finish` or `fail`, until it is `done`."""

    def __init__(self, prompts: Prompts, options: Mapping[str, Any]) -> None:
        self._requests = [
            build_request(pb.GenerateRequest, **{**options, _field(index, prompt): prompt})
            for index, prompt in enumerate(prompts)
        ]
        self._unsent = deque(range(len(prompts)))
        self._results: dict[int, Generation] = {}
        self._size = max(_OPEN_REQUESTS // max(options.get("n") or 1, 1), 1)
        self._open = 0

    @property
    def done(self) -> bool:
        return len(self._results) == len(self._requests)

    @property
    def results(self) -> list[Generation]:
        return [self._results[index] for index in range(len(self._requests))]

    def unsent(self) -> Iterator[tuple[int, pb.GenerateRequest]]:
        while self._unsent and self._open < self._size:
            self._open += 1
            yield (index := self._unsent.popleft()), self._requests[index]

    def finish(self, index: int, response: pb.GenerateResponse) -> None:
        self._open -= 1
        self._results[index] = read_generation(response)

    def fail(self, index: int, error: Any) -> None:
        """Narrows the window if the server's queue is smaller, and otherwise raises the error."""
        self._open -= 1
        queue_full = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "queue is full" in error.details()
        if not (queue_full and (self._open or self._size > 1)):
            error.add_note(f"It is the error of the prompt at index {index}.")
            raise error
        self._size = max(self._open, 1)
        self._unsent.appendleft(index)


def _field(index: int, prompt: object) -> str:
    if isinstance(prompt, str):
        return "prompt"
    if not isinstance(prompt, Sequence):
        raise InvalidRequest(f"prompt[{index}] must be a text, a list of token ids or a list of messages")
    return "messages" if prompt and isinstance(prompt[0], Mapping) else "token_ids"
