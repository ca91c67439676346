"""Runs a batch's lines, enough at a time to keep every replica full."""

import asyncio
from collections.abc import Callable, Iterable

import msgspec

from oarlock.frontends.batch.files import Line, Results
from oarlock.frontends.http.apis import EXCHANGES
from oarlock.frontends.http.apis.exchange import Exchange
from oarlock.frontends.http.body import parse_object
from oarlock.frontends.http.errors import explained, http_status, openai_error
from oarlock.serving.access import Credentials
from oarlock.serving.errors import CallError, ErrorKind, InvalidArgument
from oarlock.serving.service import Service

_MOST_OPEN_REQUESTS = 3072  # What the default queue gives one client.


async def run_batch(
    service: Service, credentials: Credentials, lines: Iterable[Line], results: Results, on_line: Callable[[int], None]
) -> None:
    """Tells `on_line` of each finished line's output tokens. Returns early if the server stops taking calls."""
    settings = service.model.settings
    slots = settings.replicas * settings.max_streams
    room = min(slots + min(slots, settings.max_queue // 2), _MOST_OPEN_REQUESTS)
    running: dict[asyncio.Task[None], int] = {}  # With how many requests each is.
    ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
    stopping = False

    def refuse(line: Line, error: CallError) -> None:
        body = openai_error(error)
        summary = {"code": body["error"]["code"] or body["error"]["type"]}
        summary["message"] = f"line {line.number}: {body['error']['message']}"
        results.add(line, http_status(error), msgspec.json.encode(body), summary)
        on_line(0)

    async def answer(line: Line, exchange: Exchange) -> None:
        nonlocal stopping
        try:
            with service.admit(exchange.method, credentials, line.id) as call, explained():
                reply = await exchange.reply(call)
        except CallError as error:
            if error.kind is ErrorKind.UNAVAILABLE:
                stopping = True
            else:
                refuse(line, error)
        else:
            results.add(line, 200, reply, None)
            on_line(exchange.output_tokens)

    async def wait_for_one() -> None:
        nonlocal room
        task = await ended.get()
        room += running.pop(task)
        task.result()

    try:
        for line in lines:
            try:
                with explained():
                    exchange = _read(service, line)
            except CallError as error:
                refuse(line, error)
                continue
            size = len(exchange.requests) * max(exchange.choices, 1)
            while running and size > room:
                await wait_for_one()
            if stopping:
                break
            task = asyncio.create_task(answer(line, exchange))
            task.add_done_callback(ended.put_nowait)
            running[task], room = size, room - size
        while running:
            await wait_for_one()
    finally:
        for task in running:
            task.cancel()


def _read(service: Service, line: Line) -> Exchange:
    if line.problem:
        raise InvalidArgument(line.problem)
    fields = parse_object(line.data)
    method, url, body = fields.get("method") or "POST", fields.get("url"), fields.get("body")
    if str(method).upper() != "POST":
        raise InvalidArgument(f"method={method!r} must be POST")
    if not isinstance(url, str) or url not in EXCHANGES:
        raise InvalidArgument(f"url={url!r} must be one of {', '.join(EXCHANGES)}")
    if not isinstance(body, dict):
        raise InvalidArgument("body must be an object")
    return EXCHANGES[url](service, body | {"stream": False})
