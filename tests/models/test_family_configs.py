import copy
import json

import pytest
import torch
from transformers import AutoConfig

from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.layer_inputs import LayerInputMixerSpec, LayerInputSpec
from oarlock.weights.sources.config import read_spec
from tests.support.families import FAMILIES, FULL, MIXTURES, SCALING_THRESHOLD, SLIDING, auto_model
from tests.weights.helpers import refused

MODEL_TYPES = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "qwen3_5_text",
    "ministral3",
    "qwen2_moe",
    "qwen3_moe",
    "qwen3_vl_moe",
    "qwen3_next",
    "qwen3_5_moe",
    "mixtral",
    "gpt_oss",
    "glm4_moe_lite",
    "deepseek_v3",
    "minimax_m2",
    "phi3",
    "gemma3_text",
    "gemma3",
    "gemma4_text",
    "gemma4_unified_text",
]


def spec_of(folder, values):
    (folder / "config.json").write_text(json.dumps(values))
    return read_spec(folder)


def transformers_config(values):
    return AutoConfig.for_model(**copy.deepcopy(values))


@pytest.mark.parametrize(
    "values",
    [*({"model_type": name} for name in MODEL_TYPES), *(FAMILIES | MIXTURES).values()],
    ids=[*MODEL_TYPES, *FAMILIES, *MIXTURES],
)
def test_a_configuration_means_the_same_after_transformers_fills_it_in(tmp_path, values):
    """It writes out every default, and turns old keys into new ones."""
    spec = spec_of(tmp_path, values)
    transformers_config(values).save_pretrained(tmp_path)
    assert read_spec(tmp_path) == spec


@pytest.mark.parametrize("family", FAMILIES)
def test_each_layer_has_the_shapes_and_scale_of_transformers(tmp_path, family):
    spec = spec_of(tmp_path, FAMILIES[family])
    with torch.device("meta"):
        layers = auto_model(family).from_config(transformers_config(FAMILIES[family])).get_decoder().layers
    for (heads, mlp, *_), theirs in zip(spec.layers, layers, strict=True):
        if (attention := getattr(theirs, "self_attn", None)) is None:
            continue
        assert (heads.key_dim, heads.query_heads // heads.kv_heads) == (
            attention.head_dim,
            attention.num_key_value_groups,
        )
        assert heads.scale == pytest.approx(attention.scaling)
        assert heads.output_bias == (attention.o_proj.bias is not None)
        assert heads.head_norms == hasattr(attention, "q_norm")
        assert (heads.kv_layer is not None) == getattr(attention, "is_kv_shared_layer", False)
        assert mlp.intermediate == theirs.mlp.down_proj.in_features


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("mistral", {}, [23, 23]),
        ("mistral", {"sliding_window": None}, [None, None]),
        ("mistral", {"sliding_window": 512}, [None, None]),  # No sequence outgrows it.
        ("ministral", {}, [None, 70]),
        ("qwen2", {}, [None, 50]),
        ("qwen2", {"use_sliding_window": False}, [None, None]),
        ("phi3", {}, [47, 47]),
        ("gemma3", {}, [37, None, 37]),
        ("gemma4", {"layer_types": [SLIDING] * 3}, [41, 41, None]),
    ],
)
def test_windows_belong_to_layers(tmp_path, family, changes, windows):
    assert [each.window for each in spec_of(tmp_path, FAMILIES[family] | changes).blocks(AttentionSpec)] == windows


def test_gemma4_variants(tmp_path):
    heads = spec_of(tmp_path, FAMILIES["gemma4"]).blocks(AttentionSpec)
    assert [(each.key_dim, each.kv_heads, each.keys_as_values) for each in heads[1:]] == [
        (256, 2, False),
        (512, 1, True),
    ]
    assert (heads[2].rope.pairing_dim, len(heads[2].rope.frequencies)) == (512, 64)
    shared = spec_of(tmp_path, FAMILIES["gemma4-multimodal"])
    assert [each.kv_layer for each in shared.blocks(AttentionSpec)] == [None, None, None, 2, 1]
    assert shared.layer_inputs == LayerInputSpec(48, 256)
    assert shared.layers[0][-1] == LayerInputMixerSpec(48, "gelu_tanh", scalar="layer_scalar")


@pytest.mark.parametrize("name", ["longrope", "su", "yarn"])
def test_phi_turns_part_of_a_head_and_switches_frequencies_under_every_name(tmp_path, name):
    values = copy.deepcopy(FAMILIES["phi4"])
    values["rope_scaling"]["rope_type"] = name
    spec = spec_of(tmp_path, values)
    rope = spec.blocks(AttentionSpec)[0].rope
    assert (spec.long_rope_after, rope.pairing_dim) == (SCALING_THRESHOLD, 96)
    assert (rope.frequencies[0], rope.long_frequencies[0]) == (1, pytest.approx(1 / 1.5))


def test_an_early_wrapper_keeps_the_text_model_s_keys_beside_its_own(tmp_path):
    nested = FAMILIES["qwen2.5-vl"]
    assert spec_of(tmp_path, nested["text_config"] | {"model_type": "qwen2_5_vl"}) == spec_of(tmp_path, nested)


def test_gemma3_never_computes_in_float16(tmp_path):
    assert spec_of(tmp_path, FAMILIES["gemma3"] | {"dtype": "float16"}).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        *(("qwen3", {"model_type": other}, other) for other in ("jamba", "phimoe", "gemma2", "gemma3n", "llama4")),
        ("qwen3", {"architectures": ["Qwen3ForTokenClassification"]}, "Qwen3ForTokenClassification"),
        ("qwen3", {"layer_types": [FULL, "linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": [FULL, SLIDING]}, "layer 1 has sliding_attention"),
        ("qwen3", {"layer_types": [FULL]}, "layer_types"),
        ("mistral3", {"architectures": ["Mistral3ForTokenClassification"]}, "Mistral3ForTokenClassification"),
        ("mistral3", {"text_config": {"model_type": "gemma2"}}, "text_config of mistral3: model_type 'gemma2'"),
        ("mistral", {"final_logit_softcapping": 30.0}, "soft-capping"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate False"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5", {"hidden_act": "gelu_new"}, "hidden_act 'gelu_new'"),
        ("qwen3.5", {"linear_num_key_heads": 4}, "linear_num_key_heads 4"),
        ("qwen3.5", {"linear_conv_kernel_dim": 40}, "linear_conv_kernel_dim"),
        ("qwen3.5", {"layer_types": [FULL, SLIDING, FULL]}, "sliding_attention"),
        ("phi4", {"partial_rotary_factor": 0.5}, "short_factor of 32 numbers"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3", {"hidden_activation": "relu"}, "hidden_activation 'relu'"),
        ("gemma3-multimodal", {"text_config": {"model_type": "llama"}}, "text_config: model_type 'llama'"),
        ("gemma4", {"enable_moe_block": True}, "needs num_experts"),
        ("gemma4-unified", {"enable_moe_block": True}, "mixture of experts"),
        ("deepseek-v3", {"model_type": "deepseek_v32", "index_topk": 2048}, "a sparse indexer"),
        ("deepseek-v3", {"scoring_func": "sqrtsoftplus"}, "scoring_func 'sqrtsoftplus'"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek-v3", {"n_group": 4}, "15 experts cannot form n_group 4"),
        ("deepseek-v3", {"topk_group": 4}, "topk_group 4 exceeds"),
        ("deepseek-v3", {"qk_rope_head_dim": 15}, "do not pair up"),
        ("deepseek-v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("mixtral", {"num_experts_per_tok": 3}, "cannot take 3 experts out of 2"),
        ("minimax-m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("minimax-m2", {"shared_intermediate_size": 64}, "shared_intermediate_size"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 1}, "layer 2 no like layer"),
        ("gemma4", {"per_layer_config": {"3": {}}}, "'3', which is not a layer"),
        ("gemma4", {"per_layer_config": {"0": {"intermediate_size": 8}}}, "intermediate_size"),
        ("gemma4", {"rope_parameters": {FULL: {}}}, "nothing for sliding_attention"),
        ("gemma4", {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 100}, "is below vocab_size"),
    ],
)
def test_what_a_family_cannot_do_is_named(tmp_path, family, changes, named):
    with refused(named):
        spec_of(tmp_path, (FAMILIES | MIXTURES)[family] | changes)
