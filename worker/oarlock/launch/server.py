"""A server's whole life."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import uvloop

from oarlock.checkpoint.config import read_spec
from oarlock.checkpoint.locate import locate
from oarlock.core.errors import OarlockError, StartupError
from oarlock.core.settings import Settings
from oarlock.core.sharding import check_rank_count
from oarlock.driver.model import ServedModel, read_model
from oarlock.driver.server import open_driver
from oarlock.launch.cluster import embedded_ray
from oarlock.launch.progress import ProgressBars

log = logging.getLogger(__name__)

_ALLOCATIONS_A_COLLECTION = 50_000  # At Python's default, one step's outputs set off a collection.

Use = Callable[[str], Awaitable[None]]  # Gets HOST:PORT when the server is ready. The server stops when it returns.


def run_server(settings: Settings, use: Use) -> None:
    """Serves on an embedded Ray. Once that is up, SIGINT and SIGTERM end it with KeyboardInterrupt."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # An import can swallow KeyboardInterrupt, and the reaper cleans up.
    read = check_model(settings)
    with ThreadPoolExecutor(1) as thread:
        model = thread.submit(read)  # A large tokenizer takes a second, which Ray's start hides.
        with embedded_ray(settings.gpus) as scratch:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # In place of Ray's handler.
            gc.freeze()
            gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
            uvloop.run(serve(model.result(), scratch, use))


def check_model(settings: Settings) -> Callable[[], ServedModel]:
    """Finds the checkpoint and makes the quick checks. Returns the slower rest of reading it."""
    folder = locate(settings.model, settings.revision)
    spec = read_spec(folder)
    check_rank_count(spec, settings.gpus)
    if (settings.max_context or 0) > spec.max_context:
        raise StartupError(f"--max-context {settings.max_context} exceeds the model's {spec.max_context}")
    return partial(read_model, settings, folder, spec)


async def serve(model: ServedModel, scratch: Path, use: Use) -> None:
    """Serves on the Ray cluster that this process has joined. If a rank fails, raises with its reason."""
    from oarlock.launch.group import RankGroup  # It imports Ray, which embedded_ray must be the first to do.

    async def use_when_ready() -> None:
        await driver.serving.wait()
        bars.close()
        if (context := driver.replica.require_ready().max_context) < model.context:
            log.warning("The context is cut from %d to %d tokens, which is what fits", model.context, context)
        if not model.encoder:
            log.warning("%s has no tokenizer.json, so it is served by token ids", model.settings.model)
        await use(driver.address)

    with closing(ProgressBars()) as bars:
        async with RankGroup(model.settings) as ranks, open_driver(model, bars.show) as driver:
            await ranks.place()
            log.info("Loading %s on %s", model.settings.model, ", ".join(ranks.devices))
            ranks.start(model, driver.replica, scratch)
            work, watched = asyncio.create_task(use_when_ready()), [driver.relay, *ranks.runs]
            try:
                await asyncio.wait([work, *watched], return_when=asyncio.FIRST_COMPLETED)
            finally:
                work.cancel()
            if not any(task.done() for task in watched):
                return work.result()
            driver.relay.cancel()  # Open calls need not wait for the reason.
            raise OarlockError(await ranks.explain_failure())
