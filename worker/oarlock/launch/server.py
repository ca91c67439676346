"""A server's whole life."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import uvloop
from msgspec.structs import replace

from oarlock.core.errors import StartupError
from oarlock.core.messages import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from oarlock.core.settings import Settings
from oarlock.core.tasks import race
from oarlock.frontends.driver import open_driver
from oarlock.launch.ray.cluster import Cluster, embedded_ray, joined_ray
from oarlock.models.checks import check_draft, check_rank_count
from oarlock.serving.access import Access
from oarlock.serving.checkpoint import read_model
from oarlock.serving.model import ServedModel
from oarlock.weights.sources.config import read_spec
from oarlock.weights.sources.locate import locate

log = logging.getLogger(__name__)

_ALLOCATIONS_A_COLLECTION = 50_000  # At Python's default, one step's outputs set off a collection.

Use = Callable[[str], Awaitable[None]]  # Gets HOST:PORT when the server is ready. The server stops when it returns.


def run_server(settings: Settings, use: Use) -> None:
    """Once Ray is up, SIGINT ends it with KeyboardInterrupt, and so does SIGTERM after the open calls."""

    async def serve_until_terminated(model: ServedModel, cluster: Cluster) -> bool:
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)  # In place of Ray's handler.
        await serve(model, cluster, use, terminated)
        return terminated.is_set()

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # An import can swallow KeyboardInterrupt, and the reaper cleans up.
    read = check_model(settings)
    ray = joined_ray(settings.ray_address) if settings.ray_address else embedded_ray(settings.gpus * settings.replicas)
    with ThreadPoolExecutor(1) as thread:
        model = thread.submit(read)  # A large tokenizer takes a second, which Ray's start hides.
        with ray as cluster:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            tune_collector()
            if uvloop.run(serve_until_terminated(model.result(), cluster)):
                raise KeyboardInterrupt


def tune_collector() -> None:
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_A_COLLECTION)


def check_model(settings: Settings) -> Callable[[], ServedModel]:
    """Finds the checkpoint and makes the quick checks. Returns the slower rest of reading it."""
    access = Access(settings)
    settings = replace(settings, api_key=())  # Settings travel to the ranks.
    _check_adapters(settings)
    folder = locate(settings.model, settings.revision)
    spec = read_spec(folder)
    check_rank_count(spec, settings.gpus)
    if (settings.max_context or 0) > spec.max_context:
        raise StartupError(f"--max-context {settings.max_context} exceeds the model's {spec.max_context}")
    if settings.draft:
        draft_folder = locate(settings.draft, None)
        check_draft(spec, draft := read_spec(draft_folder))
        check_rank_count(draft, settings.gpus)
        settings = replace(settings, draft=str(draft_folder))
    return partial(read_model, settings, access, folder, spec)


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
        await use(driver.address)

    async def drain_when_told() -> None:
        await (drain or asyncio.Event()).wait()
        log.info("Stopping, with %d calls to finish", driver.service.admission.open_calls)
        await driver.service.drain(model.settings.drain_seconds)

    if model.settings.openai_port is not None and not model.encoder:
        raise StartupError(f"--openai-port needs a tokenizer, and {model.folder} has none")
    async with open_driver(model) as driver:
        fleet = driver.service.fleet
        supervisors = (supervise(slot, fleet, model, cluster) for slot in fleet.replica_slots)
        await race(use_when_ready(), drain_when_told(), *supervisors)


def _check_adapters(settings: Settings) -> None:
    """Their contents are checked only once the model has loaded."""
    if len(settings.startup_adapters) < len(settings.lora):
        raise StartupError("--lora gives one name twice")
    for name, path in settings.startup_adapters.items():
        for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            if not (path / file).is_file():
                raise StartupError(f"--lora {name}={path}: the folder has no {file}")
    if settings.lora_folder and not Path(settings.lora_folder).is_dir():
        raise StartupError(f"--lora-folder {settings.lora_folder} is not a folder")
