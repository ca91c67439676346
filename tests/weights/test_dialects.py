import json

import pytest
import torch

from oarlock.weights.formats.quantized import Code, Fp8Activations
from tests.support.checkpoints import producer_answers, producer_checkpoint, producer_models, save_modules
from tests.weights import writers
from tests.weights.helpers import (
    K_PROJ,
    check_slices,
    edited_json,
    edited_tensors,
    load_model,
    opened,
    refused,
    whole,
)
from tests.weights.writers import WRITERS, compressed_config

SHAPE = (136, 200)  # The last block of rows and the last group are cut short.
UP_PROJ = "model.layers.1.mlp.up_proj"
GPTQ = {"quant_method": "gptq", "bits": 4}
AWQ = {"quant_method": "awq", "bits": 4}


def sample(shape=SHAPE):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[::3] = weight[::3].abs()  # Zero points of 0, which borrow in GPTQ v1.
    return weight


def check_modules(folder, modules, device="cpu"):
    with opened(folder, device=device) as source:
        for name, written in modules.items():
            check_slices(source, name, written.values)
        source.check_all_used()


def read_back(folder, written, **settings):
    save_modules(folder, {K_PROJ: written}, **settings)
    with opened(folder) as source:
        return whole(source, K_PROJ, SHAPE)


def compressed(weights=(), group=(), **top):
    scheme = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | dict(weights)
    return compressed_config("pack-quantized", scheme, **dict(group)) | top


@pytest.mark.parametrize("name", WRITERS)
def test_any_slice_has_the_quantized_values(tmp_path, name, device):
    odd = (40, 384) if name.startswith(("awq", "bitsandbytes")) else (37, 333)
    modules = {K_PROJ: WRITERS[name](sample()), UP_PROJ: WRITERS[name](sample(odd))}
    save_modules(tmp_path, modules)
    check_modules(tmp_path, modules, device)


@pytest.mark.parametrize("name", producer_models())
def test_a_producers_checkpoint_has_its_own_values(name):
    folder, expected = producer_checkpoint(name), producer_answers(name)
    with opened(folder) as source:
        check_slices(source, K_PROJ, expected["k_proj"])
    logits = load_model(folder)(expected["input_ids"][None]).logits[0]
    torch.testing.assert_close(logits, expected["logits"], rtol=0, atol=1e-3)


def test_a_weight_keeps_no_more_than_it_needs(tmp_path):
    plain = read_back(
        tmp_path, writers.gptq(sample(), symmetric=True)._replace(config=GPTQ), group_size=64, desc_act=True
    )
    assert plain.tensors.keys() == {"codes", "scales"} and plain.order is None
    shuffled = read_back(tmp_path, writers.gptq(sample(), act_order=True))
    assert (shuffled.group, shuffled.stored_columns) == (64, 208)
    assert read_back(tmp_path, writers.compressed_fp8(sample())).tensors.keys() == {"codes", "row_scales"}
    assert [read_back(tmp_path, writers.mlx(sample(), bits)).code for bits in (3, 5)] == [Code.UINT4, Code.UINT8]


def test_zero_points_are_believed_over_a_claim_of_symmetry(tmp_path):
    written = writers.gptq(sample())
    assert torch.equal(read_back(tmp_path, written, sym=True).dequantize(torch.float32), written.values)


def test_an_unfilled_group_index_means_plain_groups(tmp_path):
    written = writers.compressed_int(sample())
    written.tensors["weight_g_idx"] = torch.full(SHAPE[1:], -1)
    assert torch.equal(read_back(tmp_path, written).dequantize(torch.float32), written.values)


@pytest.mark.parametrize(
    ("writer", "options", "activations"),
    [
        (writers.fp8, {}, Fp8Activations("token")),
        (writers.fp8, {"block": (128, 128)}, Fp8Activations("group")),
        (writers.fp8, {"input_scale": 0.5}, Fp8Activations("static", 0.5)),
        (writers.modelopt, {"algorithm": "FP8"}, Fp8Activations("static", 0.25)),
        (writers.modelopt, {"algorithm": "FP8_PB_WO"}, None),
        (writers.modelopt, {"algorithm": "NVFP4"}, None),
        (writers.compressed_fp8, {}, None),
        (writers.compressed_fp8, {"inputs": {"type": "int", "dynamic": True}}, None),
        (writers.compressed_fp8, {"inputs": {"type": "float", "dynamic": True}}, Fp8Activations("token")),
        (
            writers.compressed_fp8,
            {"inputs": {"type": "float", "dynamic": True, "group_size": 128}},
            Fp8Activations("group"),
        ),
    ],
)
def test_declared_fp8_activations_reach_the_weight(tmp_path, writer, options, activations):
    assert read_back(tmp_path, writer(sample(), **options)).activations == activations


def mixed(method):
    """Two modules in different formats, and the settings that say so."""
    weight = sample()
    if method == "gptq":
        dynamic = {
            r"-:.*\.o_proj": {},
            r"+:model\.layers\.1\.": {"bits": 8, "group_size": 32},
            ".*up_proj": {"bits": 4},
        }
        return writers.gptq(weight), writers.gptq(weight, 8, 32), {"dynamic": dynamic}
    if method == "mlx":
        settings = {UP_PROJ: {"bits": 6, "group_size": 32}, "lm_head": False, K_PROJ: True}
        return writers.mlx(weight, mode="mxfp4"), writers.mlx(weight, 6, 32), settings
    if method == "modelopt":
        layers = {K_PROJ: {"quant_algo": "FP8"}, UP_PROJ: {"quant_algo": "NVFP4"}}
        settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        return writers.modelopt(weight, "FP8"), writers.modelopt(weight, "NVFP4"), settings
    first, second = writers.compressed_int(weight), writers.compressed_small_floats(weight, "nvfp4")
    own = second.config["config_groups"]["group_0"] | {
        "targets": [r"re:model\..*mlp" if method == "pattern" else UP_PROJ]
    }
    return first, second, {"format": "mixed-precision", "config_groups": first.config["config_groups"] | {"own": own}}


@pytest.mark.parametrize("prefix", ["model.", "language_model.model.", "model.language_model."])
@pytest.mark.parametrize("method", ["gptq", "mlx", "modelopt", "pattern", "name"])
def test_modules_may_differ_in_format_under_any_prefix(tmp_path, method, prefix):
    first, second, settings = mixed(method)
    modules = {K_PROJ: first, UP_PROJ: second}
    save_modules(tmp_path, {name.replace("model.", prefix): each for name, each in modules.items()}, **settings)
    check_modules(tmp_path, modules)


@pytest.mark.parametrize(
    "name",
    [
        "gptq-bits=4-group=32-symmetric=False-act_order=True",
        "awq-group=32-symmetric=False",
        "compressed_int-bits=4-act_order=False-packed_zeros=True",
        "fp8-block=(128, 128)-input_scale=None",
        "bitsandbytes-kind=nf4-double=True",
        "mlx-bits=3-group=32",
    ],
)
def test_fused_projections_are_cut_apart(tmp_path, name):
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 40, "intermediate_size": 100}
    qkv, gate_up = WRITERS[name](sample((200, 200))), WRITERS[name](sample((200, 200)))
    modules = {"model.layers.0.self_attn.qkv_proj": qkv, "model.layers.1.mlp.gate_up_proj": gate_up}
    save_modules(tmp_path, modules, {"model_type": "phi3"} | heads)
    check_modules(
        tmp_path,
        {K_PROJ: qkv._replace(values=qkv.values[120:160]), UP_PROJ: gate_up._replace(values=gate_up.values[100:])},
    )


@pytest.mark.parametrize(
    ("writer", "options", "file", "content"),
    [
        (writers.gptq, {"act_order": True}, "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": True}),
        (writers.awq, {}, "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        (writers.modelopt, {"algorithm": "NVFP4"}, "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_a_side_file_alone_may_describe_the_weights(tmp_path, writer, options, file, content):
    modules = {K_PROJ: writer(sample(), **options)}
    save_modules(tmp_path, modules)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    (tmp_path / file).write_text(json.dumps(content))
    check_modules(tmp_path, modules)


def test_a_side_file_fills_in_what_the_configuration_leaves_out(tmp_path):
    modules = {K_PROJ: writers.gptq(sample(), layout="gptq_v2")}
    save_modules(tmp_path, modules)
    with edited_json(tmp_path / "config.json") as config:
        del config["quantization_config"]["checkpoint_format"]
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 8, "checkpoint_format": "gptq_v2"}))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-64g.safetensors")
    check_modules(tmp_path, modules)


@pytest.mark.parametrize(
    ("writer", "options", "name", "tensor", "named"),
    [
        (writers.gptq, {}, "qweight", None, "qweight is missing"),
        (writers.gptq, {}, "qweight", torch.ones(50, 136, dtype=torch.int16), "qweight has dtype I16"),
        (writers.gptq, {}, "g_idx", torch.arange(200), "g_idx names a group outside 0 to 3"),
        (writers.gptq, {"act_order": True}, "g_idx", None, "g_idx is missing"),
        (writers.awq, {}, "scales", torch.ones(7, 136), "scales has shape"),
        (writers.compressed_int, {"act_order": True}, "weight_g_idx", None, "weight_g_idx is missing"),
        (writers.compressed_int, {}, "weight_zero_point", None, "weight_zero_point is missing"),
        (writers.compressed_int, {}, "weight_shape", torch.tensor([136, 199]), "weight_shape"),
        (writers.compressed_int, {}, "weight_scale", torch.ones(4, 136), "weight_scale has shape"),
        (writers.compressed_small_floats, {"kind": "nvfp4"}, "weight_global_scale", torch.zeros(1), "positive"),
        (writers.fp8, {"block": (128, 128)}, "weight_scale_inv", None, "weight_scale_inv is missing"),
        (writers.fp8, {"input_scale": 0.5}, "input_scale", None, "input_scale is missing"),
        (writers.modelopt, {"algorithm": "NVFP4"}, "pre_quant_scale", torch.ones(200), "pre_quant_scale has no place"),
        (writers.mlx, {}, "biases", None, "biases is missing"),
        (writers.mlx, {}, "scales", None, "scales is missing"),
        (writers.bitsandbytes, {}, "weight", torch.ones(9, 1, dtype=torch.uint8), "weight has 9 bytes"),
        (writers.bitsandbytes, {}, "weight.quant_state.bitsandbytes__nf4", torch.ones(3).byte(), "not a quantization"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(tmp_path, writer, options, name, tensor, named):
    save_modules(tmp_path, {K_PROJ: writer(sample(), **options)})
    with edited_tensors(tmp_path) as tensors:
        tensors.pop(f"{K_PROJ}.{name}", None)
        tensors |= {} if tensor is None else {f"{K_PROJ}.{name}": tensor}
    with refused(named), opened(tmp_path) as source:
        whole(source, K_PROJ, SHAPE)
        source.check_all_used()


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"bits": 4}, "no quant_method"),
        ("gptq", "quantization_config"),
        (GPTQ | {"bits": 3}, "3-bit"),
        (GPTQ | {"group_size": 20}, "group_size 20"),
        (GPTQ | {"group_size": "128"}, "group_size"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "mlp.*2-bit"),
        (GPTQ | {"dynamic": {"(": {}}}, "not a regular expression"),
        (AWQ | {"version": "gemv"}, "gemv"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "LLM.int8"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "mlx", "bits": 7}, "bits 7"),
        (compressed({"type": "float", "symmetric": False}), "not symmetric"),
        (compressed({"strategy": "attn_head"}), "strategy 'attn_head'"),
        (compressed(group={"output_activations": {"num_bits": 8}}), "output quantization"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(transform_config={"config_groups": {}}), "transform"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity"),
    ],
)
def test_unsupported_quantization_is_named(tmp_path, quantization, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": quantization}))
    with refused(named):
        opened(tmp_path)
