import asyncio
import os
from collections.abc import AsyncGenerator
from typing import Any, Self, Unpack, overload

import grpc

from oarlock.api import generation_pb2 as pb
from oarlock.client.connection import DEFAULT_ADDRESS, ConnectOptions, connect
from oarlock.client.many import Prompts, Window
from oarlock.client.requests import GenerateOptions, ScoreOptions, build_request
from oarlock.client.results import Completion, Generation, Score, read_completion, read_generation, read_score


class AsyncClient:
    """Client's methods for asyncio. Make it inside the event loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS, **options: Unpack[ConnectOptions]) -> None:
        self.address = address
        self._channel, self._stub = connect(grpc.aio, address, options)

    @overload
    async def generate(  # type: ignore[overload-overlap]  # A str is a sequence too.
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Generation: ...

    @overload
    async def generate(
        self, prompt: Prompts, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> list[Generation]: ...

    async def generate(
        self, prompt: str | Prompts | None = None, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Generation | list[Generation]:
        if not isinstance(prompt, list | tuple):
            request = build_request(pb.GenerateRequest, prompt=prompt, **options)
            return read_generation(await self._stub.Generate(request, timeout=timeout))
        window, calls = Window(prompt, options), {}
        ended: asyncio.Queue[Any] = asyncio.Queue()
        try:
            while not window.done:
                for index, request in window.unsent():
                    calls[call := self._stub.Generate(request, timeout=timeout)] = index
                    call.add_done_callback(ended.put_nowait)
                index = calls.pop(call := await ended.get())
                try:
                    window.finish(index, await call)
                except grpc.RpcError as error:
                    window.fail(index, error)
        finally:
            for call in calls:
                call.cancel()
        return window.results

    async def stream(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[Completion, None]:
        call = self._stub.Stream(build_request(pb.GenerateRequest, prompt=prompt, **options), timeout=timeout)
        try:
            async for message in call:
                yield read_completion(message)
        finally:
            call.cancel()

    async def score(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Score:
        return read_score(
            await self._stub.Score(build_request(pb.ScoreRequest, prompt=prompt, **options), timeout=timeout)
        )

    async def model_info(self, *, timeout: float | None = None) -> pb.ModelInfo:
        info: pb.ModelInfo = await self._stub.GetModelInfo(pb.ModelInfoRequest(), timeout=timeout)
        return info

    async def status(self, *, timeout: float | None = None) -> pb.Status:
        status: pb.Status = await self._stub.GetStatus(pb.StatusRequest(), timeout=timeout)
        return status

    async def load_adapter(self, name: str, path: str | os.PathLike[str], *, timeout: float | None = None) -> None:
        request = build_request(pb.LoadAdapterRequest, name=name, path=os.fspath(path))
        await self._stub.LoadAdapter(request, timeout=timeout)

    async def unload_adapter(self, name: str, *, timeout: float | None = None) -> None:
        await self._stub.UnloadAdapter(build_request(pb.UnloadAdapterRequest, name=name), timeout=timeout)

    async def close(self) -> None:
        await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
