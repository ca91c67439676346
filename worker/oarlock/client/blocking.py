import os
from collections.abc import Generator
from queue import SimpleQueue
from typing import Any, Self, Unpack, overload

import grpc

from oarlock.api import generation_pb2 as pb
from oarlock.client.connection import DEFAULT_ADDRESS, ConnectOptions, connect
from oarlock.client.many import Prompts, Window
from oarlock.client.requests import GenerateOptions, ScoreOptions, build_request
from oarlock.client.results import Completion, Generation, Score, read_completion, read_generation, read_score


class Client:
    """Threads may share one. A failed call raises a grpc.RpcError; `timeout` is in seconds, for the whole call."""

    def __init__(self, address: str = DEFAULT_ADDRESS, **options: Unpack[ConnectOptions]) -> None:
        self.address = address
        self._channel, self._stub = connect(grpc, address, options)

    @overload
    def generate(  # type: ignore[overload-overlap]  # A str is a sequence too.
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Generation: ...

    @overload
    def generate(
        self, prompt: Prompts, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> list[Generation]: ...

    def generate(
        self, prompt: str | Prompts | None = None, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Generation | list[Generation]:
        """A list of prompts gives a list of results, in its order. `timeout` is then for each prompt's call."""
        if not isinstance(prompt, list | tuple):
            request = build_request(pb.GenerateRequest, prompt=prompt, **options)
            return read_generation(self._stub.Generate(request, timeout=timeout))
        window, calls = Window(prompt, options), {}
        ended: SimpleQueue[Any] = SimpleQueue()
        try:
            while not window.done:
                for index, request in window.unsent():
                    calls[call := self._stub.Generate.future(request, timeout=timeout)] = index
                    call.add_done_callback(ended.put)
                index = calls.pop(call := ended.get())
                if error := call.exception():
                    window.fail(index, error)
                else:
                    window.finish(index, call.result())
        finally:
            for call in calls:
                call.cancel()
        return window.results

    def stream(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Generator[Completion, None, None]:
        """The call starts with the iteration. Closing or dropping the iterator cancels it."""
        call = self._stub.Stream(build_request(pb.GenerateRequest, prompt=prompt, **options), timeout=timeout)
        try:
            yield from map(read_completion, call)
        finally:
            call.cancel()

    def score(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Score:
        return read_score(self._stub.Score(build_request(pb.ScoreRequest, prompt=prompt, **options), timeout=timeout))

    def model_info(self, *, timeout: float | None = None) -> pb.ModelInfo:
        info: pb.ModelInfo = self._stub.GetModelInfo(pb.ModelInfoRequest(), timeout=timeout)
        return info

    def status(self, *, timeout: float | None = None) -> pb.Status:
        status: pb.Status = self._stub.GetStatus(pb.StatusRequest(), timeout=timeout)
        return status

    def load_adapter(self, name: str, path: str | os.PathLike[str], *, timeout: float | None = None) -> None:
        """`path` is on the server, under its --lora-folder. An adapter that has this name is replaced."""
        self._stub.LoadAdapter(build_request(pb.LoadAdapterRequest, name=name, path=os.fspath(path)), timeout=timeout)

    def unload_adapter(self, name: str, *, timeout: float | None = None) -> None:
        self._stub.UnloadAdapter(build_request(pb.UnloadAdapterRequest, name=name), timeout=timeout)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
