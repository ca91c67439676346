"""Fixtures import Ray, gRPC and torch only when used, so that each test needs only its own packages."""

import asyncio
import os
import threading
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "covers(*kernels, **parameters): an emulated case that runs without --full")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("long; runs with --full")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def smol_folder():
    if folder := os.environ.get("OARLOCK_TEST_MODEL"):
        return Path(folder)
    from oarlock.weights.sources.locate import locate

    return locate("HuggingFaceTB/SmolLM2-135M-Instruct", None)


@pytest.fixture(scope="session")
def background():
    """Starts a coroutine on the one event loop that all tests share, as gRPC prefers, and returns its future."""
    import uvloop

    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop)


@pytest.fixture(scope="session")
def host(background):
    """`with host(run) as value`: runs the coroutine `run(use)`, whose `await use(value)` lasts as long as the block."""

    @contextmanager
    def host(run):
        value, finished = Future(), Future()

        async def use(given):
            value.set_result(given)
            await asyncio.shield(asyncio.wrap_future(finished))

        life = background(run(use))
        try:
            wait([value, life], return_when=FIRST_COMPLETED)
            if value.done():
                yield value.result()
        finally:
            finished.set_result(None)
            if not value.done():
                life.cancel()
            life.result()

    return host


@pytest.fixture(scope="session")
def ray_cluster():
    from oarlock.launch.ray.cluster import embedded_ray

    with embedded_ray(workers=2) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def serve(ray_cluster, host):
    """`with serve(folder, **settings) as client`: the real driver and ranks."""
    from oarlock import Client
    from oarlock.core.settings import Settings
    from oarlock.launch import server

    @contextmanager
    def serve(folder, **settings):
        model = server.check_model(Settings(model=str(folder), **{"port": 0, "device": "cpu"} | settings))()
        with host(lambda use: server.serve(model, ray_cluster, use)) as driver, Client(driver.address) as client:
            client.http_url = driver.http_url
            yield client

    return serve


@pytest.fixture(
    params=["reference", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu-native", "gpu-portable"))]
)
def target(request):
    """Where a rank in this process runs its kernels. None is the reference back end."""
    from tests.kernels.rig import Target

    if request.param != "reference":
        emulated, portable = request.param == "emulated", request.param == "gpu-portable"
        return Target(emulated, portable, request.config.cache.mkdir("kernels"))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def serve_on(serve, device):
    """Like `serve`, on each device in turn, with a small pool and every rank on one GPU."""

    def start(folder, gpus=1, **settings):
        return serve(folder, device=device, gpus=gpus, share_gpu=True, kv_tokens=8192, max_streams=16, **settings)

    return start


@pytest.fixture
def drive_crew(host, tmp_path):
    """`with drive_crew(script) as (client, crew)`: the real driver before stand-in replicas, with no Ray or torch."""
    from tests.serving.stand_in import driven

    return lambda *args, **options: driven(host, tmp_path, *args, **options)


@pytest.fixture
def drive(drive_crew):
    """`with drive(script) as (client, replica)`: the same with one stand-in."""

    @contextmanager
    def drive(*args, **options):
        with drive_crew(*args, **options) as (client, [replica]):
            yield client, replica

    return drive
