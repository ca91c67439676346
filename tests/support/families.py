"""Tiny random models of every family, which between them use every feature of the decoder."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.checkpoints import TINY_LLAMA

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
SCALING_THRESHOLD = 100  # Where scaled RoPE's original context ends.

_COMMON = TINY_LLAMA | {"intermediate_size": 384, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ORIGINAL = {"original_max_position_embeddings": SCALING_THRESHOLD}
_GEMMA3 = {"head_dim": 128, "query_pre_attn_scalar": 168, "sliding_window": 37}
_GEMMA4 = {"vocab_size_per_layer_input": 256, "sliding_window": 41, "final_logit_softcapping": 6.0}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_VISION = {"num_heads": 1, "out_hidden_size": 256, "patch_size": 2}


def _model(model_type, **keys):
    return {"model_type": model_type} | _COMMON | keys


def _multimodal(wrapper, vision, **keys):
    return {"model_type": wrapper, "text_config": _COMMON | keys, "vision_config": _VISION | vision}


FAMILIES = {
    "llama2": _model("llama", num_key_value_heads=4, rope_scaling={"rope_type": "dynamic", "factor": 2.0}),
    "llama3": _model(
        "llama",
        tie_word_embeddings=True,
        attention_bias=True,
        mlp_bias=True,
        rope_theta=500000.0,
        rope_scaling={"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | _ORIGINAL,
    ),
    "mistral": _model("mistral", head_dim=128, num_key_value_heads=1, sliding_window=23),
    "ministral": _model("ministral", head_dim=64, sliding_window=70, layer_types=[FULL, SLIDING]),
    "qwen2": _model(
        "qwen2",
        use_sliding_window=True,
        sliding_window=50,
        max_window_layers=1,
        rope_scaling={"rope_type": "yarn", "factor": 5.12} | _ORIGINAL,
    ),
    "qwen3": _model("qwen3", head_dim=128, tie_word_embeddings=True, rope_theta=1e6),
    "qwen2.5-vl": _multimodal("qwen2_5_vl", _QWEN_VISION, rope_scaling={"type": "mrope", "mrope_section": [8, 12, 12]}),
    "qwen3-vl": _multimodal(
        "qwen3_vl",
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
        head_dim=64,
        rope_scaling={"rope_type": "default", "mrope_section": [12, 10, 10], "mrope_interleaved": True},
    ),
    "qwen3.5": _model(
        "qwen3_5_text",
        num_hidden_layers=3,
        layer_types=[LINEAR, FULL, LINEAR],
        num_key_value_heads=1,
        linear_num_key_heads=2,
        linear_num_value_heads=6,
    ),
    "qwen3.5-multimodal": _multimodal(
        "qwen3_5",
        _QWEN_VISION,
        full_attention_interval=2,
        head_dim=64,
        attention_bias=True,
        linear_num_key_heads=3,
        linear_num_value_heads=3,
        linear_key_head_dim=64,
        linear_conv_kernel_dim=3,
        rope_parameters={"rope_theta": 1e7, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
    ),
    "mistral3": _multimodal(
        "mistral3",
        {"head_dim": 16},
        model_type="ministral3",
        head_dim=64,
        rope_parameters={"rope_type": "yarn", "factor": 5.12, "rope_theta": 1e6, "llama_4_scaling_beta": 0.4}
        | _ORIGINAL,
    )
    | {"tie_word_embeddings": False},
    "phi3": _model("phi3", hidden_size=288, num_attention_heads=3, num_key_value_heads=3, sliding_window=47),
    "phi4": _model(
        "phi3",
        num_attention_heads=2,
        num_key_value_heads=1,
        tie_word_embeddings=True,
        partial_rotary_factor=0.75,
        rope_scaling={
            "rope_type": "longrope",
            "short_factor": [1 + pair / 50 for pair in range(48)],
            "long_factor": [1.5 + pair / 4 for pair in range(48)],
        },
        **_ORIGINAL,
    ),
    "gemma3": _model(
        "gemma3_text",
        **_GEMMA3 | {"head_dim": 256},
        num_hidden_layers=3,
        num_key_value_heads=1,
        sliding_window_pattern=2,
        rope_local_base_freq=5000.0,
        final_logit_softcapping=6.0,
        attn_logit_softcapping=1.0,
    ),
    "gemma3-multimodal": _multimodal(
        "gemma3",
        {"image_size": 32, "patch_size": 2},
        **_GEMMA3,
        layer_types=[SLIDING, FULL],
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        final_logit_softcapping=6.0,
    ),
    "gemma4": _model(
        "gemma4_text",
        **_GEMMA4,
        num_hidden_layers=3,
        layer_types=[SLIDING, SLIDING, FULL],
        head_dim=256,
        global_head_dim=512,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        attention_bias=True,
        hidden_size_per_layer_input=0,
    ),
    "gemma4-multimodal": _multimodal(
        "gemma4",
        {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 8, "patch_size": 2},
        **_GEMMA4,
        num_hidden_layers=5,
        layer_types=[SLIDING, FULL, SLIDING, SLIDING, FULL],
        intermediate_size=192,
        head_dim=64,
        global_head_dim=128,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=48,
    ),
    "gemma4-unified": _model(
        "gemma4_unified_text",
        sliding_window=41,
        num_hidden_layers=3,
        layer_types=[SLIDING, FULL, FULL],
        tie_word_embeddings=False,
        head_dim=64,
        global_head_dim=192,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        num_kv_shared_layers=1,
    ),
}


_NARROW = {"hidden_size": 96, "intermediate_size": 80}
_QWEN_EXPERTS = _NARROW | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_HYBRID_EXPERTS = _QWEN_EXPERTS | {
    "layer_types": [LINEAR, FULL],
    "head_dim": 64,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_DEEPSEEK_EXPERTS = _NARROW | {"n_routed_experts": 15, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_LATENT = _DEEPSEEK_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
_YARN = {"rope_type": "yarn", "factor": 5.12} | _ORIGINAL

# They stand apart since in 16 bits a close choice between experts can go either way: see `write_mixture`.
MIXTURES = {
    "qwen2-moe": _model(
        "qwen2_moe",
        **_QWEN_EXPERTS | {"moe_intermediate_size": 37},
        shared_expert_intermediate_size=74,
        use_sliding_window=True,
        sliding_window=20,
    ),
    # Wide enough for ranks to take slices.
    "qwen3-moe": _model(
        "qwen3_moe", **_QWEN_EXPERTS | {"moe_intermediate_size": 768}, num_hidden_layers=3, mlp_only_layers=[1]
    ),
    "qwen3-vl-moe": _multimodal(
        "qwen3_vl_moe",
        _QWEN_VISION | {"deepstack_visual_indexes": [0], "depth": 1},
        **_QWEN_EXPERTS,
        decoder_sparse_step=2,
        rope_scaling={"rope_type": "default", "mrope_section": [4, 4, 4], "mrope_interleaved": True},
    ),
    "qwen3-next": _model("qwen3_next", **_HYBRID_EXPERTS, shared_expert_intermediate_size=56, norm_topk_prob=False),
    "qwen3.5-moe": _model(
        "qwen3_5_moe_text",
        **_HYBRID_EXPERTS,
        shared_expert_intermediate_size=40,
        rope_parameters={"mrope_section": [3, 3, 2], "mrope_interleaved": True},
    ),
    # It has fewer experts than three ranks, which must then slice them.
    "mixtral": _model("mixtral", **_NARROW, num_local_experts=2, num_experts_per_tok=1, sliding_window=20),
    "gpt-oss": _model(
        "gpt_oss",
        hidden_size=88,
        intermediate_size=512,
        head_dim=32,
        num_local_experts=5,
        num_experts_per_tok=2,
        sliding_window=20,
        swiglu_limit=1.5,
        rope_parameters=_YARN | {"truncate": False},
    ),
    "gemma4-moe": _model(
        "gemma4_text",
        **_GEMMA4 | _NARROW,
        layer_types=[SLIDING, FULL],
        head_dim=32,
        global_head_dim=64,
        hidden_size_per_layer_input=16,
        enable_moe_block=True,
        num_experts=7,
        top_k_experts=3,
        moe_intermediate_size=48,
    ),
    "glm4-moe": _model(
        "glm4_moe", **_DEEPSEEK_EXPERTS, head_dim=32, n_group=3, topk_group=2, attention_bias=True, use_qk_norm=True
    ),
    "glm4-moe-lite": _model("glm4_moe_lite", **_LATENT, mlp_layer_types=["sparse", "dense"], rope_interleave=False),
    "deepseek-v2": _model(
        "deepseek_v2",
        **_LATENT | {"q_lora_rank": None},
        topk_method="group_limited_greedy",
        n_group=5,
        topk_group=2,
        routed_scaling_factor=4.0,
        attention_bias=True,
        rope_scaling=_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    ),
    "deepseek-v3": _model(
        "deepseek_v3",
        **_LATENT,
        n_group=3,
        topk_group=2,
        first_k_dense_replace=1,
        attention_bias=True,
        rope_scaling=_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "kimi-k2.5": _multimodal(
        "kimi_k25", {"patch_size": 2}, **_LATENT, model_type="kimi_k2", n_group=1, topk_group=1, first_k_dense_replace=0
    )
    | {"tie_word_embeddings": False, "projection_hidden_size": 16},
    "minimax-m2": _model(
        "minimax_m2", **_NARROW, head_dim=32, rotary_dim=16, num_local_experts=11, num_experts_per_tok=3
    ),
}


def auto_model(name):
    return AutoModelForImageTextToText if "vision_config" in (FAMILIES | MIXTURES)[name] else AutoModelForCausalLM


def write_family(name, folder, **overrides):
    """Saves the model in bfloat16, with no tokenizer, and returns what was saved as a float32 transformers model."""
    config = AutoConfig.for_model(**copy.deepcopy((FAMILIES | MIXTURES)[name] | overrides))
    model = auto_model(name).from_config(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    scalars = [
        (key, buffer) for key, buffer in model.named_buffers() if key.endswith(("layer_scalar", "correction_bias"))
    ]
    for key, tensor in [*model.named_parameters(), *scalars]:
        tensor.normal_(*_distribution(config.model_type, key, tensor.shape), generator=generator)
    model.to(torch.bfloat16).save_pretrained(folder)
    return auto_model(name).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def write_mixture(name, folder, exact, **overrides):
    """Like `write_family`. For the kernels, every token takes every expert, each with the router's weight.

    In 16 bits a close choice can go the other way, in transformers too, and then moves every later token's logits
    beyond any useful bound. Choices are tested there on inputs with clear ones, and beside the reference.
    """
    values = copy.deepcopy(MIXTURES[name] | overrides)
    text = values.get("text_config", values)
    if not exact:
        count = next(text[key] for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in text)
        text["top_k_experts" if "top_k_experts" in text else "num_experts_per_tok"] = count
        text |= {"topk_group": text["n_group"]} if "n_group" in text else {}
    return write_family(name, folder, **values)


def _distribution(model_type, key, shape):
    """A mean and deviation that give attention scores a deviation near 1, and logits near 2."""
    if len(shape) > 1:
        return 0, (2 if "embed_tokens." in key or "lm_head" in key else 1) / shape[-1] ** 0.5
    if key.endswith("router.scale"):
        return shape[0] ** 0.5, 1
    if key.endswith(("A_log", "dt_bias")):
        return -1.5, 1  # Memories of a few tokens to a few hundred.
    if key.endswith("linear_attn.norm.weight"):
        return 1, 0.2
    if key.endswith("bias"):
        return 0, 0.2
    if key.endswith("layer_scalar"):
        return 0.8, 0.1
    if model_type.startswith("gemma4") and key.endswith(("q_norm.weight", "k_norm.weight")):
        return shape[0] ** -0.25, 0.2 * shape[0] ** -0.25  # Nothing else scales its scores.
    return (0 if model_type.startswith(("gemma3", "qwen3_5", "qwen3_next")) else 1), 0.2
