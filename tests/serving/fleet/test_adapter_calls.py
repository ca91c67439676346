"""Naming, loading and unloading adapters, as the driver does it."""

import shutil

import pytest

from oarlock import AsyncClient
from oarlock.core.errors import StartupError
from oarlock.core.messages import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from oarlock.serving.fleet import adapters
from tests.serving.expect import eventually, status


def write(folder, weights=b"weights", config="{}"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ADAPTER_CONFIG).write_text(config)
    (folder / ADAPTER_WEIGHTS).write_bytes(weights)
    return folder


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "adapters" / "a").parent


def test_every_kind_of_call_names_its_adapter(drive, root):
    with drive(settings={"lora": (f"x={root}/a",)}) as (client, replica):
        assert client.model_info().adapters == ["x"]
        client.generate("a", max_tokens=1, adapter="x")
        list(client.stream("a", max_tokens=1, adapter="x"))
        client.score("a", adapter="x")
        client.generate("a", max_tokens=1)
        assert [replica.adapters.get(request.adapter) for request in replica.requests] == [b"weights"] * 3 + [None]
        with status("NOT_FOUND", "adapter='y'"):
            client.generate("a", adapter="y")
        with status("FAILED_PRECONDITION", "--lora-folder"):
            client.load_adapter("y", root / "a")
        with status("FAILED_PRECONDITION", "--lora-folder"):
            client.unload_adapter("x")


def test_open_calls_keep_their_weights_through_a_reload_an_unload_and_a_rebuild(drive_crew, root):
    large = bytes(range(256)) * 4000
    with drive_crew(settings={"lora_folder": str(root)}, context=10**6) as (client, crew):
        streams = []
        for weights in (large, b"second"):
            client.load_adapter("x", write(root / "a", weights))
            streams.append(client.stream("a", adapter="x"))
            next(streams[-1])
        client.unload_adapter("x")
        assert client.model_info().adapters == []
        shutil.rmtree(root / "a")
        crew[0].alive = False
        eventually(lambda: len(crew) == 2 and len(crew[1].open) == 2)
        assert [crew[1].adapters[request.adapter] for request in crew[1].requests] == [large, b"second"]
        for left, stream in zip((1, 0), streams, strict=True):
            stream.close()
            eventually(lambda left=left: len(crew[1].adapters) == left)
        with status("NOT_FOUND", "name='x'"):
            client.unload_adapter("x")


def test_a_failed_load_changes_nothing(drive_crew, root, monkeypatch):
    with drive_crew(settings={"lora_folder": str(root), "replicas": 2}) as (client, crew):
        client.load_adapter("x", "a")
        write(root / "broken", b"broken")
        write(root / "unreadable", config="{")
        for name, path, words in [
            ("x", "broken", "damaged"),
            ("x", "unreadable", "not valid JSON"),
            ("x", "absent", ADAPTER_CONFIG),
            ("x", "a\0", "null"),
            ("x", "a" * 5000, "adapter"),
            ("", "a", "name"),
            ("two\nlines", "a", "name"),
        ]:
            with status("INVALID_ARGUMENT", words):
                client.load_adapter(name, path)
        monkeypatch.setattr(adapters, "MAX_ADAPTERS", 1)
        with status("RESOURCE_EXHAUSTED", "1 adapters"):
            client.load_adapter("y", "a")
        assert client.generate("a", max_tokens=1, adapter="x").text == "a"
        eventually(lambda: [replica.adapters for replica in crew] == [{0: b"weights"}] * 2)


def test_nothing_is_loaded_from_outside_the_folder(drive, root, tmp_path):
    outside = write(tmp_path / "adapters-private")
    (root / "link").symlink_to(outside)
    (root / "loop").symlink_to("loop")
    (root / "inside").symlink_to("a")
    for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        (write(root / file) / file).unlink()
        (root / file / file).symlink_to(outside / file)
    with drive(settings={"lora_folder": str(root)}) as (client, replica):
        escapes = [outside, "../adapters-private", "../absent", "link", "loop/../link", ADAPTER_CONFIG, ADAPTER_WEIGHTS]
        for path in escapes:
            with status("PERMISSION_DENIED", "--lora-folder"):
                client.load_adapter("x", path)
        assert replica.adapters == {}
        client.load_adapter("x", "inside")


def test_a_broken_adapter_stops_start_up(drive, root):
    with pytest.raises(StartupError, match=r"--lora x=.*damaged"):
        drive(settings={"lora": (f"x={write(root / 'a', b'broken')}",)}).__enter__()


def test_the_asyncio_client_loads_and_unloads(drive, root, background):
    async def converse(address):
        async with AsyncClient(address) as client:
            await client.load_adapter("x", "a")
            assert (await client.model_info()).adapters == ["x"]
            await client.unload_adapter("x")
            assert (await client.model_info()).adapters == []
            assert (await client.status()).replicas[0].state == "serving"

    with drive(settings={"lora_folder": str(root)}) as (client, _):
        background(converse(client.address)).result()
