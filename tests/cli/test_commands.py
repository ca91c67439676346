"""The commands as a user runs them, each with a Ray of its own."""

import ipaddress
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from oarlock import Client
from tests.cli.process import COMMAND, is_running, oarlock, on_own_disk, serving
from tests.serving.expect import eventually, health, status
from tests.support.checkpoints import write_tiny_llama

ENDLESS = {"token_ids": [5], "ignore_eos": True}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("tiny"), max_position_embeddings=8192)


def assert_all_end(children):
    eventually(lambda: not any(map(is_running, children)), seconds=30)


def assert_one_line(finished, words):
    assert (finished.returncode, finished.stdout) == (1, "")
    [line] = finished.stderr.splitlines()
    assert words in line


def is_loopback(host):
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def test_generate_chats_with_a_real_model(smol_folder):
    finished = oarlock("generate", smol_folder, "What is the capital of France?", "--temperature=0", "--max-tokens=20")
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout == "The capital of France is Paris.\n"


@pytest.mark.full
def test_generate_takes_a_constraint(smol_folder):
    question = "What is the capital of France?"
    finished = oarlock("generate", smol_folder, question, "--temperature=0", "--choice=Rome", "--choice=Paris")
    assert (finished.returncode, finished.stdout) == (0, "Paris\n"), finished.stderr


def test_serve_stays_on_loopback_keeps_torch_out_of_the_driver_and_obeys_signals(tiny, tmp_path):
    (keys := tmp_path / "keys").write_text("kept\nrevoked")
    flags = "--gpus=2", "--kv-tokens=4096", "--drain-seconds=5", f"--api-key-file={keys}"
    with (
        serving(tiny, *flags) as (server, address, children),
        Client(address, api_key="kept") as client,
        Client(address, api_key="revoked") as revoked,
    ):
        assert health(address) == "SERVING"
        assert (client.model_info().ranks, client.model_info().max_context) == (2, 4096)
        driver = psutil.Process(server.pid)
        assert not any("libtorch" in mapping.path for mapping in driver.memory_maps())
        sockets = [each for process in (driver, *children) for each in process.net_connections()]
        assert sum(each.status == psutil.CONN_LISTEN for each in sockets) > 4
        assert [end for each in sockets for end in (each.laddr, each.raddr) if end and not is_loopback(end.ip)] == []
        assert not any("dashboard.py" in " ".join(child.cmdline()) for child in children)

        revoked.status()
        keys.write_text("kept")
        server.send_signal(signal.SIGHUP)
        with status("UNAUTHENTICATED"):
            eventually(lambda: not revoked.status())

        stream, short = client.stream(**ENDLESS), client.stream(**ENDLESS, max_tokens=20)
        next(stream), next(short)
        server.send_signal(signal.SIGTERM)
        assert list(short)[-1].finish_reason == "length"
        eventually(lambda: health(address) == "NOT_SERVING")
        with status("UNAVAILABLE"):
            list(stream)
        assert server.wait(30) == 0
        assert_all_end(children)
        assert server.stdout.read() == ""
        assert "cut from 8192 to 4096" in server.stderr.read()


@pytest.mark.parametrize(
    ("ending", "code"), [(signal.SIGKILL, -9), pytest.param(signal.SIGINT, 0, marks=pytest.mark.full)]
)
def test_no_process_outlives_the_driver(tiny, ending, code):
    with serving(tiny) as (server, address, children), Client(address) as client:
        stream = client.stream(**ENDLESS)
        next(stream)
        ray_home = Path(next(child for child in children if child.name() == "raylet").environ()["HOME"])
        assert ray_home.stat().st_mode & 0o777 == 0o700
        server.send_signal(ending)
        assert server.wait(30) == code
        assert_all_end(children)
    assert not ray_home.exists()


@pytest.mark.full
def test_a_server_starts_again_on_the_port_of_a_killed_one(tiny):
    with serving(tiny) as (server, address, _), Client(address) as client:
        stream = client.stream(**ENDLESS)
        next(stream)
        server.kill()
    with serving(tiny, f"--port={address.rpartition(':')[2]}"), Client(address) as client:
        assert len(client.generate(**ENDLESS, max_tokens=3).token_ids) == 3


def test_an_interrupt_while_ray_starts_leaves_no_process(tiny):
    with subprocess.Popen([*COMMAND, "serve", tiny, "--port=0"]) as server:
        driver = psutil.Process(server.pid)
        try:
            eventually(lambda: any("Agent" in child.name() for child in driver.children(recursive=True)), seconds=60)
            children = driver.children(recursive=True)
        finally:
            server.send_signal(signal.SIGINT)
    assert_all_end(children)


@pytest.mark.full
def test_a_taken_port_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        assert_one_line(oarlock("serve", tiny, "--port", port), f"127.0.0.1:{port}")


def test_what_cannot_be_served_is_refused_in_one_line(tiny, tmp_path):
    assert_one_line(oarlock("serve", tmp_path), "config.json")
    assert_one_line(oarlock("serve", tiny, "--gpus=5"), "4 query heads")
    assert_one_line(oarlock("serve", tiny, "--max-context=9000"), "8192")
    assert_one_line(oarlock("serve", tiny, f"--lora=a={tmp_path}"), "adapter_config.json")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert_one_line(oarlock("serve", tiny, f"--ray-address=127.0.0.1:{deaf.getsockname()[1]}"), "cannot reach")


@pytest.mark.parametrize("options", ["size=64k", "nr_inodes=3", "ro"])
def test_a_temporary_folder_with_no_room_is_named_in_one_line(tiny, options):
    with tempfile.TemporaryDirectory(dir="/tmp") as small:
        command = [*on_own_disk(small, options), *COMMAND, "serve", tiny]
        assert_one_line(subprocess.run(command, capture_output=True, text=True), f"the temporary folder {small}")


def test_without_the_server_extra_the_command_says_how_to_get_it():
    program = "import sys; sys.modules['msgspec'] = None; import oarlock.__main__"
    finished = subprocess.run([sys.executable, "-c", program, "serve", "model"], capture_output=True, text=True)
    assert_one_line(finished, "pip install '.[server]'")
