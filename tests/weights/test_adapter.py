import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save

from oarlock.core.errors import CheckpointError
from oarlock.core.messages import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.mlp import MlpSpec
from oarlock.models.rope import RopeSpec
from oarlock.models.spec import ModelSpec
from oarlock.weights.lora import read_adapter
from oarlock.weights.sources.config import read_spec
from tests.support.checkpoints import producer_checkpoint

ATTENTION, MLP = LAYER = AttentionSpec(4, 2, 8, 8, 1.0, RopeSpec(8, ())), MlpSpec(48)
SPEC = ModelSpec(100, 24, (LAYER, LAYER), 1e-5, 64, False, "bfloat16")
Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"


def pair(module=Q, outputs=32, inputs=24, rank=16):
    return {
        f"{module}.lora_A.weight": torch.ones(rank, inputs, dtype=torch.bfloat16),
        f"{module}.lora_B.weight": torch.arange(1.0, outputs + 1).repeat(rank, 1).T.contiguous(),
    }


def read(tensors, spec=SPEC, **config):
    weights = save({f"base_model.model.{name}": tensor for name, tensor in tensors.items()})
    return read_adapter({"peft_type": "LORA", "r": 16, "lora_alpha": 32} | config, weights, spec, max_rank=16)


@pytest.mark.parametrize("name", ["lora-all", "lora-rslora-patterns"])
def test_an_adapter_saved_by_peft_merges_as_peft_does(name):
    folder, base = producer_checkpoint(name), producer_checkpoint("llama-bf16")
    config, weights = json.loads((folder / ADAPTER_CONFIG).read_text()), (folder / ADAPTER_WEIGHTS).read_bytes()
    adapter = read_adapter(config, weights, read_spec(base), max_rank=8)
    assert len(adapter) == 2 * len(config["target_modules"])
    keys = "model.layers.0.self_attn.k_proj"
    merged = load_file(base / "model.safetensors")[f"{keys}.weight"].float()
    if keys in adapter:
        merged += adapter[keys].lora_b @ adapter[keys].lora_a
    torch.testing.assert_close(merged, load_file(producer_checkpoint(f"expected/{name}.safetensors"))["k_proj"])


@pytest.mark.parametrize(("rslora", "scale"), [(False, 2), (True, 8)])
def test_the_scale_is_alpha_over_the_rank_or_with_rslora_its_root(rslora, scale):
    [(name, (lora_a, lora_b))] = read(pair(), use_rslora=rslora).items()
    assert (name, lora_a.dtype, lora_a[0, 0], lora_b[0, 0]) == (Q, torch.float32, 1, scale)


def test_patterns_match_whole_parts_at_the_end_of_a_name_and_are_looked_up_separately():
    tensors = pair() | pair(DOWN, 24, 48, rank=4)
    adapter = read(tensors, rank_pattern={"proj": 2, r"1\.mlp\..*": 4, "down_proj": 8}, alpha_pattern={f"^{Q}": 8})
    assert (adapter[Q].lora_b[0, 0], adapter[DOWN].lora_b[0, 0]) == (8 / 16, 32 / 4)


def test_fused_projections_are_split():
    adapter = read(pair("model.layers.0.self_attn.qkv_proj", 64) | pair("model.layers.0.mlp.gate_up_proj", 96))
    rows = {name.split(".")[-1]: (weight.lora_b[0, 0] / 2, len(weight.lora_b)) for name, weight in adapter.items()}
    assert rows == {
        "q_proj": (1, 32),
        "k_proj": (33, 16),
        "v_proj": (49, 16),
        "gate_proj": (1, 48),
        "up_proj": (49, 48),
    }


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_a_multimodal_adapter_gives_its_text_part(prefix):
    tensors = pair(prefix + Q.removeprefix("model.")) | pair("model.vision_tower.layers.0.self_attn.q_proj")
    assert list(read(tensors)) == [Q]


def test_keys_that_a_layer_does_not_compute_are_left_out():
    spec = replace(SPEC, layers=(LAYER, (replace(ATTENTION, kv_layer=0), MLP)))
    assert list(read(pair() | pair("model.layers.1.self_attn.k_proj", 16), spec)) == [Q]


@pytest.mark.parametrize(
    "config",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"alora_invocation_tokens": [5]},
        {"layer_replication": [[0, 1]]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"a_feature_of_next_year": 1},
        {"lora_alpha": float("nan")},
        {"use_rslora": "yes"},
    ],
    ids=lambda config: next(iter(config)),
)
def test_what_is_not_applied_is_refused_by_name(config):
    with pytest.raises(CheckpointError, match=next(iter(config))):
        read(pair(), **config)


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        (pair(rank=17), {"r": 17}, "rank 17, over --max-lora-rank 16"),
        (pair(rank=8), {}, "shape [8, 24], expected [16, 24]"),
        (pair(outputs=16), {}, "shape [16, 16], expected [32, 16]"),
        ({f"{Q}.lora_A.weight": torch.ones(16, 24)}, {}, "lora_B.weight is missing"),
        (pair() | {f"{Q}.lora_A.weight": torch.full((16, 24), torch.nan)}, {}, "not finite"),
        (pair() | {f"{Q}.lora_A.weight": torch.ones(16, 24, dtype=torch.int8)}, {}, "int8"),
        (pair() | {f"{Q}.lora_magnitude_vector": torch.ones(32)}, {}, "lora_magnitude_vector"),
        (pair() | pair("lm_head", 100), {}, "lm_head"),
        (pair("model.layers.2.self_attn.q_proj"), {}, "layers.2"),
        (pair() | pair("model.layers.0.mlp.experts.3.up_proj"), {}, "experts.3.up_proj.lora_A.weight adapts a routed"),
        (pair(), {"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters, which adapts routed experts"),
        ({}, {}, "none of"),
        (pair(), {"rank_pattern": {"(": 4}}, "'(' is not valid"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tensors, config, words):
    with pytest.raises(CheckpointError, match=re.escape(words)):
        read(tensors, **config)


@pytest.mark.parametrize(("half", "value"), [("A", 1e5), ("B", 1e5), ("B", 4e4)])
def test_values_that_overflow_the_models_dtype_are_refused(half, value):
    """The last does so only once it is scaled."""
    tensors, name = pair(), f"{Q}.lora_{half}.weight"
    tensors[name][3, 3] = value
    assert Q in read(tensors)
    with pytest.raises(CheckpointError, match=f"{name} has values that are not finite in the model's float16"):
        read(tensors, replace(SPEC, dtype="float16"))


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(length):
    with pytest.raises(CheckpointError, match="truncated"):
        read_adapter({"peft_type": "LORA"}, save(pair())[:length], SPEC, max_rank=16)
