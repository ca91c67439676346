import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint.helpers import (
    K_PROJ,
    check_slices,
    edited_json,
    edited_tensors,
    load_model,
    opened,
    refused,
    whole,
)
from tests.support.checkpoints import pack, producer_checkpoint, quantize_to_gptq, round_to_nearest, write_tiny_llama

SHAPE = (40, 200)  # The last group is cut short.
GPTQ = {"quant_method": "gptq", "bits": 4}
AWQ = {"quant_method": "awq", "bits": 4}


def compressed(weights=(), group=(), **top):
    scheme = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | dict(weights)
    groups = {"group_0": {"weights": scheme} | dict(group)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | top


def write_module(folder, dialect, group=64, symmetric=False):
    """Saves one quantized module, and returns its values."""
    weight = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    weight[::3] = weight[::3].abs()  # Asymmetric zero points of 0, which borrow in GPTQ v1.
    codes, scales, zeros, groups = round_to_nearest(weight, group, symmetric)
    if dialect == "awq":
        order = torch.arange(SHAPE[0]).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        config = AWQ | {"group_size": group, "version": "GEMM"}
        tensors = {"qweight": pack(codes[order].T), "qzeros": pack(zeros[order].T), "scales": scales.T}
    elif dialect == "compressed":
        strategy = "channel" if group == -1 else "group"
        config = compressed({"group_size": group, "symmetric": symmetric, "strategy": strategy})
        tensors = {"weight_packed": pack(codes), "weight_scale": scales, "weight_shape": torch.tensor(SHAPE)}
        tensors |= {} if symmetric else {"weight_zero_point": pack(zeros.T).T}
    else:
        config = GPTQ | {"group_size": group, "checkpoint_format": dialect}
        words = pack(zeros.T) - (0x11111111 if dialect == "gptq" else 0)
        tensors = {"qweight": pack(codes).T, "qzeros": words, "scales": scales.T, "g_idx": groups.int()}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    save_file({f"{K_PROJ}.{name}": each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return (codes - zeros[:, groups]) * scales[:, groups].float()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", [32, 96, 128, 1024, -1])
@pytest.mark.parametrize("dialect", ["gptq", "gptq_v2", "awq", "compressed"])
def test_any_slice_has_the_quantized_values(tmp_path, dialect, group, symmetric):
    expected = write_module(tmp_path, dialect, group, symmetric)
    with opened(tmp_path) as source:
        check_slices(source, K_PROJ, expected)
        weight = whole(source, K_PROJ, SHAPE)
        assert (weight.zeros is None) == symmetric
        assert weight.group == (group if 0 < group < SHAPE[1] else 256)
        source.check_all_used()
        with refused("multiple of 8"):
            source.linear(K_PROJ, SHAPE, range(8), range(4, 64))


def test_a_whole_gptq_model_loads_beside_its_dense_modules(tmp_path):
    expected = quantize_to_gptq(write_tiny_llama(tmp_path / "dense"), tmp_path / "gptq", group=32, symmetric=False)
    torch.testing.assert_close(load_model(tmp_path / "gptq").state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_early_gptq_file_names_load(tmp_path):
    expected = write_module(tmp_path, "gptq")
    with edited_json(tmp_path / "config.json") as config:
        del config["quantization_config"]
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64, "desc_act": True}))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-64g.safetensors")
    with opened(tmp_path) as source:
        check_slices(source, K_PROJ, expected)


@pytest.mark.parametrize(
    ("dialect", "name", "tensor", "named"),
    [
        ("gptq", "g_idx", torch.arange(200).flip(0) // 64, "act-order"),
        ("compressed", "weight_g_idx", torch.arange(200).flip(0) // 64, "act-order"),
        ("compressed", "weight_zero_point", None, "weight_zero_point is missing"),
        ("compressed", "weight_shape", torch.tensor([40, 199]), "weight_shape"),
        ("compressed", "weight_scale", torch.ones(40, 7), "weight_scale has shape"),
        ("awq", "scales", torch.ones(7, 40), "scales has shape"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(tmp_path, dialect, name, tensor, named):
    write_module(tmp_path, dialect)
    with edited_tensors(tmp_path) as tensors:
        tensors.pop(f"{K_PROJ}.{name}", None)
        tensors |= {} if tensor is None else {f"{K_PROJ}.{name}": tensor}
    with refused(named), opened(tmp_path) as source:
        whole(source, K_PROJ, SHAPE)


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"bits": 4}, "quant_method"),
        ("gptq", "quantization_config"),
        (GPTQ | {"bits": 3}, "3-bit"),
        (GPTQ | {"group_size": 16}, "group_size 16"),
        (GPTQ | {"group_size": "128"}, "group_size"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (compressed({"type": "float"}), "float"),
        (compressed({"strategy": "tensor"}), "strategy 'tensor'"),
        (compressed(group={"input_activations": {"num_bits": 8}}), "activation quantization"),
        (compressed(kv_cache_scheme={"num_bits": 8}), "KV cache"),
        (compressed(transform_config={"config_groups": {}}), "transform"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity"),
    ],
)
def test_unsupported_quantization_is_named(tmp_path, quantization, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": quantization}))
    with refused(named):
        opened(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "llama-bf16",
        "gptq-int4-sym-g128",
        "gptq-v2-int4-asym-g64",
        "awq-int4-g128",
        "ct-w4a16-sym-g128",
        "ct-w4a16-asym-g128",
    ],
)
def test_a_producers_checkpoint_has_its_own_values(name):
    folder, expected = producer_checkpoint(name), load_file(producer_checkpoint(f"expected/{name}.safetensors"))
    with opened(folder) as source:
        check_slices(source, K_PROJ, expected["k_proj"])
    logits = load_model(folder)(expected["input_ids"][None]).logits[0]
    torch.testing.assert_close(logits, expected["logits"], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        ("gptq-int4-asym-actorder-g32", "act-order"),
        ("gptq-int8", "8-bit"),
        ("ct-w8a16", "8-bit"),
        ("ct-fp8-*", "float-quantized"),
        ("ct-nvfp4a16", "nvfp4"),
        ("ct-mxfp4a16", "mxfp4"),
        ("ct-mxfp8a16", "mxfp8"),
        ("fp8-block", "'fp8'"),
        ("mlx-*", "'mlx'"),
        ("modelopt-*", "'modelopt'"),
        ("bnb-*", "bitsandbytes"),
        ("lora-*", "adapter"),
    ],
)
def test_a_producers_unsupported_checkpoint_is_named(pattern, named):
    folders = list(producer_checkpoint(".").glob(pattern))
    assert folders
    for folder in folders:
        with refused(f"{folder.name}.*{named}"), opened(folder):
            load_model(folder)
