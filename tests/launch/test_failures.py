"""Whichever rank fails, and whenever, streams go on and the launcher gives that rank's reason."""

import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaForCausalLM

from oarlock.core.errors import OarlockError
from oarlock.launch.failure import raised
from tests.serving.expect import eventually, health, status
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_tiny_llama
from tests.support.logprobs import assert_logprobs_agree


def test_a_checkpoint_that_a_rank_cannot_load_is_explained_in_one_line(serve, tmp_path):
    file = write_tiny_llama(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, file)
    with pytest.raises(OarlockError, match=r"layers\.1\.mlp\.up_proj") as caught, serve(tmp_path, gpus=2):
        pass
    assert "\n" not in str(caught.value)


def test_a_stream_outlives_its_replica_swapped_files_and_a_frozen_ray_but_not_the_weights(serve, tmp_path, monkeypatch):
    other = write_tiny_llama(tmp_path / "other", seed=1, rope_theta=7.0)
    model = LlamaForCausalLM.from_pretrained(write_tiny_llama(tmp_path), dtype=torch.float32)
    os.link(tmp_path / "model.safetensors", original := tmp_path / "original")
    [head] = [child for child in psutil.Process().children() if child.name() == "gcs_server"]
    monkeypatch.setattr("oarlock.launch.supervisor._FAILED_LOADS_TO_GIVE_UP", 1)
    options = {"token_ids": [5], "max_tokens": 400, "ignore_eos": True, "logprobs": 0}

    def kill_rank_1():
        os.kill(client.status().replicas[0].ranks[1].pid, signal.SIGKILL)

    with (
        pytest.raises(OarlockError, match=f"rebuilt: {tmp_path}/model.safetensors has changed"),
        serve(tmp_path, gpus=2) as client,
    ):
        stream = client.stream(**options)  # Unseeded, so the ranks must agree on the noise.
        chunks = [next(stream)]
        for name in ("model.safetensors", "config.json"):
            os.replace(other / name, tmp_path / name)
        kill_rank_1()
        eventually(lambda: health(client.address) == "NOT_SERVING")
        chunks += stream
        [replica] = client.status().replicas
        assert (replica.restarts, health(client.address)) == (1, "SERVING")
        assert replica.last_failure.startswith("rank 1 died")  # Not rank 0, which only missed it.
        tokens = [token for chunk in chunks for token in chunk.token_ids]
        assert len(tokens) == 400
        assert_logprobs_agree(model, [5, *tokens], [each for chunk in chunks for each in chunk.logprobs], exact=True)

        stream = client.stream(**options)
        next(stream)
        original.write_bytes(b"")
        head.suspend()
        try:
            kill_rank_1()
            eventually(lambda: client.status(timeout=10).replicas[0].restarts == 2)
            for _ in range(10):  # The rebuild now waits for Ray.
                assert health(client.address) == "NOT_SERVING"
                time.sleep(0.1)
        finally:
            head.resume()
        with status("UNAVAILABLE"):
            list(stream)


def test_a_queued_calls_deadline_ends_that_call_alone(serve, tmp_path):
    write_tiny_llama(tmp_path, max_position_embeddings=8192)
    with serve(tmp_path, gpus=2, max_streams=1) as client:
        running = client.stream(token_ids=[5], ignore_eos=True)
        next(running)
        for timeout in (0.01, 0.05, 0.2):
            with status("DEADLINE_EXCEEDED"):
                client.generate(token_ids=[6], max_tokens=1, timeout=timeout)
        eventually(lambda: client.status().replicas[0].open_requests == 1)
        assert client.status().replicas[0].running_requests == 1
        running.close()
        assert len(client.generate(token_ids=[6], max_tokens=9, ignore_eos=True).token_ids) == 9
        eventually(lambda: client.model_info().used_pages == 0)
        assert client.status().replicas[0].restarts == 0


@pytest.mark.parametrize("faults", [4, pytest.param(15, marks=pytest.mark.full)])
def test_no_stream_is_lost_to_ranks_that_die_raise_stop_or_hang(pytestconfig, tmp_path, device, faults):
    write_adapter(tmp_path / "adapter", write_tiny_llama(tmp_path))
    flags = f"--faults={faults} --streams=4 --device={device} --gpus=2 --replicas=2 --share-gpu --kv-tokens=4096"
    command = [sys.executable, pytestconfig.rootpath / "scripts/chaos.py", tmp_path, f"--lora=a={tmp_path}/adapter"]
    options = ["--hang-seconds=3", "--max-streams=8", "--rest-seconds=0.3"]
    finished = subprocess.run([*command, *flags.split(), *options], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    for cause in ("died", "RuntimeError: an injected fault", "was silent", "no rank moved"):
        assert cause in finished.stderr
    struck = re.findall(r"(\w+) in (\w+), replica (\d) rank (\d): noticed in ([\d.]+) s", finished.stdout)
    assert len(struck) == faults + ("dead head" in finished.stdout)
    assert ("exception", "1") in [(kind, rank) for kind, _, _, rank, _ in struck]
    for kind, phase, replica, rank, seconds in struck:
        blamed = {"kill": f"rank {rank} died", "exception": f"rank {rank} failed", "stop": f"rank {rank} hung"}
        blamed["hang"] = "loading hung" if phase == "loading" else "a step hung"
        assert f"Rebuilding replica {replica}: {blamed.get(kind, '')}" in finished.stderr
        assert float(seconds) < 10 or phase == "loading"  # NCCL, gloo and Ray would wait for a minute or more.


def test_the_cause_sorts_before_its_consequences():
    lost = raised(0, RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"))
    cause, echo = raised(2, MemoryError()), raised(1, RuntimeError("a reset"))
    assert min(lost, echo, cause).message == "rank 2 failed:\nMemoryError"
