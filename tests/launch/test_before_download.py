"""A model from the hub: what stops it is found before its weights are fetched, and a cached one needs no hub."""

import socket

import pytest
from safetensors.torch import load_file, save_file

from oarlock.core.errors import OarlockError, StartupError
from oarlock.core.settings import Settings
from oarlock.frontends.listening import check_ports
from oarlock.launch.rehearsal import check_fit, rehearse
from oarlock.weights.sources.locate import locate
from tests.cli.process import oarlock
from tests.cli.test_plan import run_plan
from tests.serving.toy import VOCAB_SIZE, write_toy
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_tiny_llama
from tests.support.hub import NAME, local_hub

WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub(tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.fixture
def model(tmp_path):
    return write_toy(write_tiny_llama(tmp_path / "model", vocab_size=VOCAB_SIZE), {"config.json": None})


def drop_a_tensor(model):
    tensors = load_file(model / WEIGHTS)
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, model / WEIGHTS)


def test_a_cached_model_is_found_while_the_hub_says_nothing(hub, model, monkeypatch):
    monkeypatch.setattr("oarlock.weights.sources.locate.HUB_SILENCE_SECONDS", 2)
    hub.push(model)
    folder = locate(NAME, None)
    hub.answering.clear()
    monkeypatch.setattr("oarlock.weights.sources.locate.HUB_SILENCE_SECONDS", 0.1)
    assert locate(NAME, None, before_download=pytest.fail) == folder and (folder / WEIGHTS).exists()
    with pytest.raises(OarlockError, match="downloading it failed"):
        locate(NAME, "another")


def test_a_branch_that_moves_during_the_download_changes_nothing(hub, model, tmp_path):
    hub.push(model)
    other = write_tiny_llama(tmp_path / "other", seed=1)
    folder = locate(NAME, None, before_download=lambda: hub.push(other))
    assert len(hub.commits) == 2 and (folder / WEIGHTS).read_bytes() == (model / WEIGHTS).read_bytes()


@pytest.mark.parametrize(
    ("files", "flags", "words"),
    [
        ({"generation_config.json": {"num_beams": 4}}, [], "num_beams"),
        ({"tokenizer.json": "{"}, [], "tokenizer"),
        ({"chat_template.jinja": "{% if"}, [], "chat template"),
        ({"own.jinja": ""}, ["--chat-template={}/own.jinja"], "is empty"),
        ({}, ["--max-context=513"], "the model's 512"),
        ({}, ["--max-context=100", "--kv-tokens=64"], "--kv-tokens"),
        ({}, ["--host=192.0.2.1"], "not loopback"),
        ({}, ["--lora=a={}/adapter", "--max-lora-rank=1"], "--lora a=.*rank"),
        (None, [], f"^{NAME}: tensor model.layers.1.mlp.up_proj"),
    ],
)
def test_plan_refuses_what_serve_would(hub, model, files, flags, words):
    if "--max-lora-rank=1" in flags:
        write_adapter(model / "adapter", model)
    drop_a_tensor(model) if files is None else write_toy(model, {"config.json": None} | files)
    hub.push(model)
    with pytest.raises(OarlockError, match=words):
        run_plan(NAME, *(flag.format(model) for flag in flags))
    assert WEIGHTS not in hub.downloaded


def test_weights_that_no_gpu_can_hold_are_refused(model, tmp_path):
    settings = Settings(model=str(model), gpus=2, max_streams=1)
    ranks, size = rehearse(settings, tmp_path), (model / WEIGHTS).stat().st_size
    check_fit(settings, ranks, size)
    with pytest.raises(StartupError, match="raise --gpus"):
        check_fit(settings, ranks, size // 2)


def test_ports_are_tried_ahead():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(StartupError, match=str(port)):
            check_ports("127.0.0.1", [0, None, port])
    check_ports("localhost", [0, 0, port])
    with pytest.raises(StartupError, match=str(port)):
        check_ports("127.0.0.1", [port, port])


@pytest.mark.full
def test_serve_fetches_weights_only_once_they_can_be_served(hub, model):
    arguments = NAME, "Hello", "--device=cpu", "--max-tokens=1"
    hub.push(model)
    drop_a_tensor(model)
    hub.push(model)
    refused = oarlock("generate", *arguments)
    assert refused.returncode == 1 and "up_proj" in refused.stderr.splitlines()[-1]
    assert WEIGHTS not in hub.downloaded
    served = oarlock("generate", *arguments, f"--revision={min(hub.commits)}")
    assert served.returncode == 0 and "did not finish" not in served.stderr, served.stderr
