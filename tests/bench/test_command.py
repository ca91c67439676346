import argparse
import json
import subprocess
import sys
from dataclasses import replace

import pytest

from oarlock.bench import command, shapes
from oarlock.bench.cases import Case, context_case
from oarlock.client import AsyncClient
from tests.support.checkpoints import TINY_LLAMA, write_tiny_llama


@pytest.mark.full
def test_the_command_times_a_checkpoint_with_an_adapter_and_writes_json(tmp_path):
    model, report = write_tiny_llama(tmp_path / "model"), tmp_path / "bench.json"
    flags = ["--only", "step", "first-token", "--streams", "2", "--lora-rank=4", "--serve=--device cpu"]
    line = [sys.executable, "-m", "oarlock", "bench", model, *flags, "--json", report]
    printed = subprocess.run(line, check=True, capture_output=True, text=True).stdout
    figures = {figure["case"]: figure for figure in json.loads(report.read_text())["figures"]}
    assert figures["step, 2 streams, 128 in"]["terabytes_per_second"] is not None
    assert figures["first-token, 1 stream, 128 in"]["value"] > 0
    assert "2048 in" in printed and "does not fit" in printed


@pytest.mark.full
def test_a_shape_with_a_tokenizer_is_timed_with_text_and_with_a_schema(tmp_path, smol_folder, monkeypatch):
    tiny = TINY_LLAMA | {"model_type": "llama", "vocab_size": 50_000, "hidden_size": 64, "num_hidden_layers": 1}
    monkeypatch.setitem(shapes.SHAPES, "tiny", tiny)
    cases = [replace(case, streams=2) for case in command.all_cases([], [])]
    cases = [replace(case, new_tokens=min(case.new_tokens, 4)) if case.kind == "http" else case for case in cases]
    monkeypatch.setattr(command, "all_cases", lambda *_: cases)
    command.add_arguments(parser := argparse.ArgumentParser())
    flags = ["--only", "structured", "text", "http", f"--tokenizer={smol_folder}", "--serve=--device cpu"]
    command.run(parser.parse_args(["tiny:bf16", *flags, f"--json={tmp_path / 'bench.json'}"]))
    timed = {figure["case"] for figure in json.loads((tmp_path / "bench.json").read_text())["figures"]}
    assert timed >= {"step, 2 streams, 128 in, JSON schema", "text, 2 streams, 128 in, text in, text out"}
    assert timed >= {f"http, 2 streams, 32 in, 4 out, {api}" for api in ("gRPC", "Chat Completions")}


@pytest.mark.full
def test_long_and_shared_prompts_are_timed_with_the_prefix_cache_on(tmp_path, monkeypatch):
    cases = [
        context_case("300"),
        context_case("2x200"),
        Case("agents", streams=2, prompt_tokens=64, new_tokens=4),
        Case("stall", streams=2, prompt_tokens=1500, new_tokens=8),
        Case("long-load", streams=6, prompt_tokens=400, new_tokens=20, arrivals_a_second=50),
    ]
    cached, stream = [], AsyncClient.stream

    async def recorded(*args, **options):
        async for chunk in stream(*args, **options):
            yield chunk
        cached.append((len(options["token_ids"]), chunk.cached_tokens))

    monkeypatch.setattr(AsyncClient, "stream", recorded)
    monkeypatch.setattr(command, "all_cases", lambda *_: cases)
    command.add_arguments(parser := argparse.ArgumentParser())
    model = write_tiny_llama(tmp_path / "model", max_position_embeddings=4096)
    flags = ["--only", *(case.kind for case in cases), "--serve=--device cpu", f"--json={tmp_path / 'bench.json'}"]
    command.run(parser.parse_args([str(model), *flags]))
    timed = {figure["case"] for figure in json.loads((tmp_path / "bench.json").read_text())["figures"]}
    assert timed >= {
        "context, 1 stream, 300 in, first token",
        "context, 2 streams, 200 in, step",
        "agents, 2 streams, 64 in, 4 turns",
        "stall, 2 streams, 1500 in, longest first token of a short prompt",
        "long-load, 6 streams, 400 in, between tokens, 99th percentile",
    }
    assert cached[:6] == [(300, 0)] * 2 + [(300, 288)] * 4
    assert (64 + 4 * 500 + 3 * 4, 1568) in cached  # A last turn, which finds the three before it.
