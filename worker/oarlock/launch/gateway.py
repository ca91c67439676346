"""--openai-port: callers reach our front, which leads to the smg gateway, which calls a gRPC port of its own.

The last two are on loopback. The gateway takes only a key that the front holds, and its gRPC port only passes.
"""

import asyncio
import json
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from aiohttp import ClientError, ClientSession, ClientTimeout, TCPConnector

from oarlock.core.errors import OarlockError, StartupError
from oarlock.core.settings import LOOPBACK, Settings
from oarlock.core.tasks import race
from oarlock.frontends.driver import Driver
from oarlock.frontends.http.openai_front import OpenAiFront
from oarlock.frontends.http.passes import Passes
from oarlock.frontends.http.server import open_http
from oarlock.frontends.listening import bind_grpc
from oarlock.frontends.vllm.service import VllmService
from oarlock.frontends.vllm.tokenizer_files import write_tokenizer
from oarlock.serving.model import ServedModel

_START_SECONDS = 60.0
_POLL_SECONDS = 0.1
# With one worker, retries and a circuit breaker would only delay a refusal, or spread one caller's errors to all.
_FIXED_ARGUMENTS = [
    "--policy=round_robin",
    "--disable-retries",
    "--disable-circuit-breaker",
    "--disable-health-check",
    "--log-level=error",
    f"--host={LOOPBACK}",
    f"--prometheus-host={LOOPBACK}",
]


async def serve_openai(model: ServedModel, driver: Driver, port: int, use: Callable[[str], Awaitable[None]]) -> None:
    """`use` gets the port's URL. Call it once the fleet is open; it raises if the gateway ends."""
    if not model.encoder:
        raise StartupError(f"--openai-port needs a tokenizer, and {model.folder} has no tokenizer.json")
    passes, key = Passes(), secrets.token_hex()

    async def open_front() -> None:
        await _wait_until_ready(session)
        async with open_http(model.settings.host, port, model.access, front.routes) as url:
            await use(f"{url}/v1")

    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="oarlock-tokenizer-")))
        await asyncio.to_thread(write_tokenizer, model, folder)
        worker, worker_address = bind_grpc(LOOPBACK, 0, None)
        VllmService(driver.service, passes, replace(model, folder=folder)).add_to(worker)
        await worker.start()
        stack.push_async_callback(worker.stop, None)
        url, arguments = _arguments(model.settings, worker_address, key, folder)
        process = stack.enter_context(_gateway_process(arguments, folder))
        headers = {"authorization": f"Bearer {key}"}
        session = ClientSession(url, headers=headers, connector=TCPConnector(limit=0), timeout=ClientTimeout())
        await stack.enter_async_context(session)
        front = OpenAiFront(session, passes, model.name, model.encoder, driver.service.fleet.adapters)
        await race(open_front(), _watch(process))


def _arguments(settings: Settings, worker_address: str, key: str, folder: Path) -> tuple[str, list[str]]:
    """The gateway's URL, and its arguments."""
    with socket.create_server((LOOPBACK, 0)) as first, socket.create_server((LOOPBACK, 0)) as second:
        port, metrics_port = first.getsockname()[1], second.getsockname()[1]  # It cannot pick its own.
    values = {
        "port": port,
        "prometheus-port": metrics_port,
        "api-key": key,
        "worker-urls": f"grpc://{worker_address}",
        "chat-template": settings.chat_template and folder / "chat_template.jinja",  # The copy has no BOM or CRLF.
        "tool-call-parser": settings.tool_call_parser,
    }
    chosen = [f"--{flag}={value}" for flag, value in values.items() if value]
    return f"http://{LOOPBACK}:{port}", _FIXED_ARGUMENTS + chosen


@contextmanager
def _gateway_process(arguments: list[str], folder: Path) -> Iterator["subprocess.Popen[str]"]:
    command = [sys.executable, "-P", "-m", "oarlock.launch.gateway_process", str(folder)]
    # Its stdout has a banner, and a log that may quote requests. In its own session, it outlasts Ctrl-C and the drain.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, start_new_session=True
    ) as process:
        print(json.dumps(arguments), file=process.stdin, flush=True)
        try:
            yield process
        finally:
            process.kill()


async def _wait_until_ready(session: ClientSession) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_START_SECONDS):
            while True:
                with suppress(ClientError):
                    async with session.get("/readiness") as reply:
                        if reply.ok:
                            return
                await asyncio.sleep(_POLL_SECONDS)
    raise StartupError(f"the OpenAI gateway was not ready within {_START_SECONDS:g} s")


async def _watch(process: "subprocess.Popen[str]") -> NoReturn:
    while process.poll() is None:
        await asyncio.sleep(_POLL_SECONDS)
    raise OarlockError(f"the OpenAI gateway ended with status {process.returncode}")
