"""Times the same streamed chats over gRPC and over Chat Completions, in alternate runs."""

import asyncio
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import msgspec
from aiohttp import ClientSession, ClientTimeout, TCPConnector

from oarlock.bench.cases import Case
from oarlock.client import AsyncClient
from oarlock.core.errors import OarlockError

_RUNS = 2
_FIRST_TOKEN_RUNS = 25

Chat = list[dict[str, str]]


async def compare_apis(
    client: AsyncClient, url: str, adapter: str | None, case: Case, prose: Callable[[int], str]
) -> dict[str, float]:
    """By API: for one new token its median milliseconds, and otherwise the best run's tokens a second."""

    async def over_grpc(chat: Chat, new_tokens: int) -> int:
        chunks = client.stream(messages=chat, max_tokens=new_tokens, adapter=adapter, **options)
        received = 0
        async for chunk in chunks:
            received += len(chunk.token_ids)
            arrivals.append(time.perf_counter())
        return received

    async def over_http(chat: Chat, new_tokens: int) -> int:
        body = {"model": adapter, "messages": chat, "max_tokens": new_tokens, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post("/v1/chat/completions", json=body) as reply:
            if not reply.ok:
                raise OarlockError(f"Chat Completions answered {await reply.text()}")
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    chunk = msgspec.json.decode(line.removeprefix(b"data: "))
                    arrivals.append(time.perf_counter())
        return int(chunk["usage"]["completion_tokens"])

    async def run(stream: Any, new_tokens: int) -> float:
        chats = [[{"role": "user", "content": prose(case.prompt_tokens)}] for _ in range(case.streams)]
        arrivals.clear()
        began = time.perf_counter()
        if (counts := set(await asyncio.gather(*(stream(chat, new_tokens) for chat in chats)))) != {new_tokens}:
            raise RuntimeError(f"streams gave {counts} of {new_tokens} tokens")
        if new_tokens == 1:
            return 1e3 * (arrivals[0] - began)
        return case.streams * new_tokens / (arrivals[-1] - began)

    options: Any = case.options
    arrivals: list[float] = []
    apis = {"gRPC": over_grpc, "Chat Completions": over_http}
    runs, summary = (_FIRST_TOKEN_RUNS, median) if case.new_tokens == 1 else (_RUNS, max)
    async with ClientSession(url, connector=TCPConnector(limit=0), timeout=ClientTimeout()) as session:
        await run(over_http, 1)  # It opens the connections, as gRPC's already is.
        rounds = [[await run(stream, case.new_tokens) for stream in apis.values()] for _ in range(runs)]
    return {name: summary(values) for name, values in zip(apis, zip(*rounds, strict=True), strict=True)}
