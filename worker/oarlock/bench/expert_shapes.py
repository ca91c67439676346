"""The published shapes of mixtures of experts."""

from typing import Any


def _config(
    model_type: str, vocab: int, hidden: int, layers: int, heads: int, kv_heads: int, **others: Any
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "dtype": "bfloat16",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    } | others


def _qwen3(hidden: int, layers: int, heads: int, width: int) -> dict[str, Any]:
    return _config("qwen3_moe", 151_936, hidden, layers, heads, 4, head_dim=128, rope_theta=1e6) | {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
        "max_position_embeddings": 40_960,
    }


def _gpt_oss(layers: int, experts: int) -> dict[str, Any]:
    return _config("gpt_oss", 201_088, 2880, layers, 64, 8, intermediate_size=2880, num_local_experts=experts)


def _latent(query_rank: int, key_dim: int, value_dim: int) -> dict[str, int]:
    ranks = {"q_lora_rank": query_rank, "kv_lora_rank": 512}
    return ranks | {"qk_nope_head_dim": key_dim, "qk_rope_head_dim": 64, "v_head_dim": value_dim}


EXPERT_SHAPES = {
    "qwen3-30b-a3b": _qwen3(2048, 48, 32, 768),
    "qwen3-235b-a22b": _qwen3(4096, 94, 64, 1536),
    "qwen3.5-35b-a3b": _config(
        "qwen3_5_moe_text", 248_320, 2048, 40, 16, 2,
        head_dim=256, linear_num_key_heads=16, linear_num_value_heads=32,
        num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512,
        max_position_embeddings=262_144, rope_theta=1e7,
    ),
    "gpt-oss-20b": _gpt_oss(24, 32),
    "gpt-oss-120b": _gpt_oss(36, 128),
    "gemma4-26b-a4b": _config(
        "gemma4_text", 262_144, 2816, 30, 16, 8,
        head_dim=256, global_head_dim=512, num_global_key_value_heads=2, attention_k_eq_v=True, sliding_window=1024,
        enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704, intermediate_size=2112,
        hidden_size_per_layer_input=0, final_logit_softcapping=30.0, max_position_embeddings=262_144,
    ),
    "glm-4.7-flash": _config(
        "glm4_moe_lite", 154_880, 2048, 47, 20, 20, **_latent(768, 192, 256),
        n_routed_experts=64, num_experts_per_tok=4, moe_intermediate_size=1536, routed_scaling_factor=1.8,
        first_k_dense_replace=1, intermediate_size=10_240, max_position_embeddings=202_752, rope_theta=1e6,
    ),
    "minimax-m2": _config(
        "minimax_m2", 200_064, 3072, 62, 48, 8, head_dim=128, rotary_dim=64,
        num_local_experts=256, num_experts_per_tok=8, intermediate_size=1536,
        max_position_embeddings=196_608, rope_theta=5e6,
    ),
    "deepseek-v3": _config(
        "deepseek_v3", 129_280, 7168, 61, 128, 128, **_latent(1536, 128, 128),
        n_routed_experts=256, num_experts_per_tok=8, moe_intermediate_size=2048, routed_scaling_factor=2.5,
        n_group=8, topk_group=4, first_k_dense_replace=3, intermediate_size=18_432, max_position_embeddings=163_840,
        rope_scaling={
            "type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096
        },
    ),
}  # fmt: skip
