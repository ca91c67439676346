"""NVRTC needs no GPU. The variants are those that real models would launch."""

import json
from functools import partial

import pytest
import torch

from oarlock.bench.shapes import SHAPES
from oarlock.core.settings import Settings
from oarlock.engine.preview import empty_decoders
from oarlock.kernels.cuda.runtime.compiler import KERNELS, Compiler
from oarlock.kernels.cuda.runtime.gpu import H100, Gpu
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.state import Carry, LogitsShard, Purpose, StepShape
from oarlock.weights.sources.config import read_spec

GPUS = {
    "sm_80": Gpu((8, 0), 108, 166_912, tma=False, dependent_launch=False),
    "sm_89": Gpu((8, 9), 142, 101_376, tma=False, dependent_launch=False),
    "sm_90": H100,
    "sm_100": Gpu((10, 0), 148, 232_448, tma=True, dependent_launch=True),
    "sm_120": Gpu((12, 0), 170, 101_376, tma=False, dependent_launch=False),
}
# A shape, changes to its config, and settings.
MODELS = [
    ("8b", {}, {"random_weights": "int4-act-order", "lora_folder": "."}),
    ("8b", {}, {"random_weights": "fp8-block", "fp8_kv": True}),
    ("1b", {}, {"random_weights": "fp8"}),
    ("gemma4-31b", {"layer_types": ["sliding_attention", "full_attention"]}, {"random_weights": "nvfp4"}),
    ("1b", {"dtype": "float16"}, {"random_weights": "bf16", "decode_weights": "fp8+int4"}),
    ("qwen3.5-27b", {"layer_types": ["linear_attention", "full_attention"]}, {"random_weights": "fp8-block"}),
    ("8b", {"model_type": "deepseek_v3"}, {"random_weights": "fp8-block", "lora_folder": "."}),
    ("qwen3-4b", {}, {"random_weights": "affine8"}),
    ("qwen3-30b-a3b", {"num_experts": 16}, {"random_weights": "int4-act-order"}),
    ("gpt-oss-20b", {}, {"random_weights": "mxfp4"}),
]


class Recorder(Launcher):
    def _tensor_map(self, *_):
        return b""

    def _run(self, variant, *_):
        self._functions[variant] = None


def check_scaled_mm(capability, x, weight, x_scales, weight_scales, *, out_dtype, use_fast_accum, out):
    """What torch and cuBLASLt require of the call."""
    (tokens, columns), rows = x.shape, weight.shape[1]
    assert capability == (8, 9) or capability[0] in (9, 10, 12)
    assert columns % 16 == rows % 16 == 0 and x.is_contiguous() and weight.T.is_contiguous()
    assert out.dtype == out_dtype == torch.bfloat16 and out.is_contiguous()
    if x_scales.shape == (tokens, 1):
        assert weight_scales.shape == (1, rows)
    else:
        assert capability[0] == 9 and tokens % 4 == 0 and not use_fast_accum
        assert x_scales.shape == (tokens, columns // 128) and x_scales.stride() == (1, tokens)
        assert weight_scales.shape == (columns // 128, rows) and weight_scales.is_contiguous()


def launched_variants(gpu, folder):
    variants = {}
    for name, changes, options in MODELS:
        (folder / "config.json").write_text(json.dumps(SHAPES[name] | {"num_hidden_layers": 2} | changes))
        spec, settings = read_spec(folder), Settings(model="", **options)
        launcher = Recorder(gpu, getattr(torch, spec.dtype), folder)
        decoder, _ = empty_decoders(settings, folder, 0, launcher)
        decoder.kv_cache.allocate(8)
        for tokens, decoding in ((1, True), (32, True), (64, True), (2048, False)):
            decoder.step(StepShape(tokens, decoding, settings.adapter_slots > 0), spec.vocab_size)
        decoder.step(StepShape(1, True, purpose=Purpose.DRAFT), spec.vocab_size)
        decoder.step(StepShape(8, purpose=Purpose.VERIFY), spec.vocab_size)
        decoder.context.backend.sampler.reserve(8, ranks=2)
        decoder.context.buffers.allocate()
        shard = LogitsShard(torch.empty(1, 8, device="meta"), 0, 2, lambda part, parts: None)
        decoder.context.backend.sampler.sample_shard(shard, 8, None, Purpose.PLAIN)
        decoder.context.backend.speculation.ngram_lookup()
        decoder.context.backend.speculation.draft_loop(lambda: None)
        decoder.context.backend.sampler.sync_tokens(8)
        rows = torch.empty(8, 8, device="meta")
        decoder.context.backend.ops.mean_squares(rows, rows, (8, 8), rows)
        decoder.context.backend.ops.copy_rows(rows, rows)
        decoder.context.backend.speculation.carry_hidden(rows, rows, Carry.LOAD)
        decoder.finish(StepShape(8), spec.vocab_size)
        variants |= launcher._functions
    return list(variants)


@pytest.mark.parametrize("every_variant", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", GPUS)
def test_every_kernel_compiles(name, every_variant, tmp_path, monkeypatch):
    gpu = GPUS[name]
    monkeypatch.setattr(torch, "_scaled_mm", partial(check_scaled_mm, gpu.capability))  # It takes no meta tensors.
    variants = launched_variants(gpu, tmp_path)
    absent = {"unpack_weights"} if gpu.has_wgmma else {"gemm"}
    absent |= set() if gpu.has_fp8 else {"quantize_rows"}
    assert {variant.kernel for variant in variants} == KERNELS.keys() - absent
    compiler = Compiler(gpu.architecture, tmp_path)
    for variant in variants if every_variant else {variant.kernel: variant for variant in variants}.values():
        assert compiler.cubin(variant).startswith(b"\x7fELF")
