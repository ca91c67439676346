"""A server's whole life."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

import uvloop

from oarlock.core.errors import StartupError
from oarlock.core.settings import Settings
from oarlock.core.tasks import race
from oarlock.frontends.driver import Driver, open_driver
from oarlock.launch.checks import check_model
from oarlock.launch.download import check_before_download
from oarlock.launch.ray.cluster import Cluster, embedded_ray, joined_ray
from oarlock.launch.ray.reaper import reaped_folder
from oarlock.serving.access import Access
from oarlock.serving.model import ServedModel
from oarlock.weights.sources.locate import locate

log = logging.getLogger(__name__)

_ALLOCATIONS_A_COLLECTION = 50_000  # At Python's default, one step's outputs set off a collection.

Use = Callable[[Driver], Awaitable[None]]  # Called when the server is ready. The server stops when it returns.


def run_server(settings: Settings, use: Use) -> None:
    """Once Ray is up, SIGINT ends it with KeyboardInterrupt, and so does SIGTERM after the open calls."""

    async def serve_until_terminated(model: ServedModel, cluster: Cluster) -> bool:
        terminated, loop = asyncio.Event(), asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, terminated.set)  # In place of Ray's handler.
        loop.add_signal_handler(signal.SIGHUP, thread.submit, _reload, model.access)
        await serve(model, cluster, use, terminated)
        return terminated.is_set()

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # An import can swallow KeyboardInterrupt, and the reaper cleans up.
    ray = joined_ray(settings.ray_address) if settings.ray_address else embedded_ray(settings.gpus * settings.replicas)
    with ExitStack() as stack:
        scratch, thread = stack.enter_context(reaped_folder()), stack.enter_context(ThreadPoolExecutor(1))
        start_ray = cache(lambda: stack.enter_context(ray))
        before_download = cache(lambda: check_before_download(settings, start_ray(), scratch))
        read = check_model(settings, partial(locate, before_download=before_download), scratch)
        model = thread.submit(read)  # A large tokenizer takes a second, which Ray's start hides.
        cluster = start_ray()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tune_collector()
        if uvloop.run(serve_until_terminated(model.result(), cluster)):
            raise KeyboardInterrupt


def tune_collector() -> None:
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_A_COLLECTION)


async def serve(model: ServedModel, cluster: Cluster, use: Use, drain: asyncio.Event | None = None) -> None:
    """Serves until `use` returns, or `drain` is set and the open calls have ended."""
    from oarlock.launch.supervisor import supervise  # It imports Ray, which launch.cluster must be the first to do.

    async def use_when_ready() -> None:
        await fleet.open()
        if (context := fleet.require_open().max_context) < model.context:
            log.warning("The context is cut from %d to %d tokens, which is what fits", model.context, context)
        if not model.encoder:
            log.warning("%s has no tokenizer.json, so it is served by token ids", model.settings.model)
        if driver.http_url:
            log.info("The OpenAI API is at %s/v1", driver.http_url)
        await use(driver)

    async def drain_when_told() -> None:
        await (drain or asyncio.Event()).wait()
        log.info("Stopping, with %d calls to finish", driver.service.admission.open_calls)
        await driver.service.drain(model.settings.drain_seconds)

    async with open_driver(model) as driver:
        fleet = driver.service.fleet
        supervisors = (supervise(slot, fleet, model, cluster) for slot in fleet.replica_slots)
        await race(use_when_ready(), drain_when_told(), *supervisors)


def _reload(access: Access) -> None:
    try:
        access.reload()
        log.info("Reloaded the keys and certificates")
    except StartupError as error:
        log.error("Keeping the keys and certificates as they were: %s", error)
