import argparse
import gc
import json
import re

import pytest
import torch

from oarlock.bench.shapes import SHAPES
from oarlock.cli import plan
from oarlock.core.errors import OarlockError
from oarlock.core.settings import Settings
from oarlock.engine.preview import choices, empty_decoders, memory_needs
from oarlock.kernels.buffers import Region
from oarlock.runner.runner import step_work
from oarlock.weights.sources.config import read_spec
from tests.cli.process import oarlock
from tests.kernels.rig import Target
from tests.kernels.test_compile import GPUS, Recorder
from tests.runner.harness import LocalRank
from tests.support.checkpoints import projections, quantize, write_tiny_llama
from tests.support.families import write_family
from tests.weights import writers
from tests.weights.helpers import K_PROJ, edited_json, edited_tensors

# Llama 3 8B: the parameters of its layers' projections, and of its embedding and head.
PROJECTIONS, VOCABULARY = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 2 * 128_256 * 4096


@pytest.fixture
def llama_8b(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["8b"]))
    return tmp_path


def run_plan(*arguments):
    parser = argparse.ArgumentParser()
    plan.add_arguments(parser)
    return plan.run(parser.parse_args(map(str, arguments)))


def tables(output):
    """The kernels, the memory and the streams, each a list of rows by column name."""
    for text in output.split("\n\n")[:-1]:
        _, names, *rows = (re.split(" {2,}", line) for line in text.splitlines())
        yield [dict(zip(names, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    ("family", "write", "options"),
    [
        ("llama3", None, {}),
        ("llama2", None, {"decode_weights": "fp8+int4", "fp8_kv": True}),
        ("phi3", projections(writers.gptq, group=32, act_order=True), {"lora_folder": "."}),
        ("qwen2", projections(writers.awq, group=128), {"max_context": 100}),
        ("qwen3", projections(writers.modelopt, algorithm="NVFP4"), {}),
        ("mistral", projections(writers.compressed_fp8, block=(128, 128)), {}),
        ("gemma4-multimodal", None, {}),
        ("deepseek-v3", None, {}),
        ("gpt-oss", None, {}),
    ],
)
def test_the_plan_is_what_a_loaded_decoder_holds(tmp_path, family, write, options):
    write_family(family, folder := tmp_path / "model")
    if write:
        quantize(folder, folder := tmp_path / "quantized", write)
    target, options = Target(emulated=True, portable=False, cache=tmp_path), {"max_streams": 8} | options
    loaded = LocalRank(folder, target, pages=4, **options).decoder
    settings = Settings(model=str(folder), **options)
    planned, _ = empty_decoders(settings, folder, 0, target.launcher(loaded.context.backend.ops.dtype))
    assert choices(planned) == choices(loaded)

    needs, buffers = memory_needs(planned), loaded.context.buffers
    assert needs == memory_needs(loaded) and bool(needs["adapters"]) == ("lora_folder" in options)
    scratch = [buffers.view(region, torch.uint8, buffers.size(region)) for region in Region]
    assert needs["buffers"] == allocated_bytes([*scratch, loaded.context.backend.state.words])
    pages = [part for layer in loaded.kv_cache.layers.values() for part in layer[:2]]
    assert planned.kv_cache.layout.page_bytes * pages[0].shape[1] == allocated_bytes(pages)

    # Norms, biases, RoPE's angles and column orders are small, and the plan leaves them out.
    held = allocated_bytes(tensors_in(loaded, set())) - allocated_bytes(pages)
    assert sum(needs.values()) - needs["CUDA"] == pytest.approx(held, abs=500_000)


def allocated_bytes(tensors):
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def tensors_in(value, seen):
    """Every tensor that can be reached through containers and Oarlock's own objects."""
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in seen and (isinstance(value, list | tuple | dict) or "oarlock" in type(value).__module__):
        seen.add(id(value))
        for part in gc.get_referents(value):
            yield from tensors_in(part, seen)


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90"])
@pytest.mark.parametrize("weights", ["bf16", "int4-act-order"])
def test_every_step_fits_the_planned_buffers(llama_8b, gpu, weights):
    """`Buffers.view` raises where a step takes more than was reserved before the KV pool was sized."""
    with edited_json(llama_8b / "config.json") as config:
        config["num_hidden_layers"] = 1
    spec, settings = read_spec(llama_8b), Settings(model="", random_weights=weights, lora_folder=".")
    decoder, _ = empty_decoders(settings, llama_8b, 0, Recorder(GPUS[gpu], torch.bfloat16, llama_8b))
    planned = memory_needs(decoder)
    decoder.kv_cache.allocate(8)
    for work in step_work(decoder, spec.vocab_size).values():
        work()
    assert memory_needs(decoder) == planned


def test_a_configuration_alone_is_planned_with_no_gpu(llama_8b, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    finished = oarlock("plan", llama_8b, "--gpus=2")
    assert finished.returncode == 0, finished.stderr
    kernels, memory, _ = tables(finished.stdout)
    assert sorted(int(row["count"]) for row in kernels) == [1, 32, 32, 32, 32]
    assert {row["decode"] for row in kernels} == {
        "small_gemm to 32, gemm to 128, cuBLAS to 256",
        "small_gemm to 32, gemm to 256",
    }
    assert [row["GPU"] for row in memory] == ["0", "1"]
    for row in memory:
        assert float(row["weights"]) == pytest.approx((PROJECTIONS + VOCABULARY) / 1e9, abs=0.01)
        assert float(row["KV of 1000 tokens"]) == pytest.approx(1000 * 32 * 1024 * 2 / 1e9, abs=0.005)
        parts = (float(row[name]) for name in ("weights", "draft", "adapters", "buffers", "CUDA"))
        assert float(row["total"]) == pytest.approx(sum(parts), abs=0.025)


def test_four_long_streams_of_gemma_3_27b_fit_since_its_windows_hold_little(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["gemma3-27b"]))
    assert run_plan(tmp_path, "--random-weights=int4") == 0
    *_, [streams] = tables(capsys.readouterr().out)
    assert int(streams["100000"]) >= 4


def test_declared_int4_is_planned_packed(llama_8b, capsys):
    with edited_json(llama_8b / "config.json") as config:
        config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
    assert run_plan(llama_8b) == 0
    kernels, [memory], _ = tables(capsys.readouterr().out)
    packed = [row for row in kernels if "g128" in row["weight"]]
    assert [row["prefill"] for row in packed] == ["small_gemm to 32, gemm to 2048"] * 4
    weights = PROJECTIONS * (1 / 2 + 2 / 128) + VOCABULARY * 2
    assert float(memory["weights"]) == pytest.approx(weights / 1e9, abs=0.01)


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({}, ["--gpus=33"], "--gpus 33 exceeds the model's 32 query heads"),
        ({"model_type": "phimoe"}, [], "phimoe"),
        ({"quantization_config": {"quant_method": "hqq"}}, [], "hqq"),
        ({"head_dim": 1024}, [], "head_dim is 1024"),
        ({"head_dim": 40}, ["--fp8-kv"], "--fp8-kv"),
    ],
)
def test_what_could_not_be_served_is_refused_by_name(llama_8b, changes, flags, cause, capsys):
    with edited_json(llama_8b / "config.json") as config:
        config |= changes
    with pytest.raises(OarlockError, match=cause):
        run_plan(llama_8b, *flags)
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("shape", "flags", "parameters", "fewest"),
    [
        ("deepseek-v3", ["--gpus=8", "--gpu-memory=139.8"], 671.0e9, 6),
        ("qwen3-235b-a22b", ["--gpus=4"], 235.1e9, 4),
    ],
)
def test_a_large_mixture_is_sized(tmp_path, shape, flags, parameters, fewest, capsys):
    """In block FP8 each published parameter takes a byte, and its scales and the replicated parts add a little."""
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape] | {"quantization_config": fp8}))
    assert run_plan(tmp_path, *flags) == 0
    output = capsys.readouterr().out
    _, memory, _ = tables(output)
    assert 1 < sum(float(row["weights"]) for row in memory) * 1e9 / parameters < 1.08
    assert f"{flags[0].replace('=', ' ')} leaves KV for" in output and f"--gpus {fewest} is the fewest" in output


def test_the_fewest_gpus_have_room_for_the_context(llama_8b, capsys):
    """Its weights take 16 GB, and 100,000 tokens 13 GB."""
    for flags, verdict in (
        (["--gpu-memory=24", "--max-context=8192"], "--gpus 1 is the fewest"),
        (["--gpu-memory=24", "--max-context=100000"], "--gpus 2 is the fewest"),
        (["--gpu-memory=1"], "--gpus 1 does not fit.\nNo number of GPUs fits"),
    ):
        run_plan(llama_8b, *flags)
        assert verdict in capsys.readouterr().out


def test_a_layer_unlike_the_others_is_planned_apart(tmp_path):
    def write(name, weight):
        return name.endswith("2.mlp.up_proj") and writers.gptq(weight)

    quantize(write_tiny_llama(tmp_path, num_hidden_layers=4), folder := tmp_path / "quantized", write)
    decoder, _ = empty_decoders(Settings(model=""), folder, 0, Recorder(GPUS["sm_90"], torch.bfloat16, tmp_path))
    assert [each.role for each in decoder.projections if each.matrix.packed] == ["up_proj"]


def test_a_missing_tensor_is_found_from_the_headers(tmp_path):
    with edited_tensors(write_tiny_llama(tmp_path)) as tensors:
        del tensors[name := f"{K_PROJ.replace('0', '1')}.weight"]
    with pytest.raises(OarlockError, match=f"{name} is missing"):
        run_plan(tmp_path)
