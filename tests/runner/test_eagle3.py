"""EAGLE-3 heads give their producers' draft logits.

The tests that run `specforge` 0.2.0 and `speculators` 0.9.0 skip unless those can be imported. draft_logits.json has a
few of their logits for the others.
"""

import json
import sys
from functools import cache
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig

from oarlock.core.errors import OarlockError
from oarlock.core.requests import Request
from oarlock.core.settings import Settings
from oarlock.launch.rehearsal import rehearse
from tests.runner.draft_logits import (
    ALWAYS,
    FEW_TOKENS,
    assert_as_stored,
    assert_drafts_agree,
    run_awkward_requests,
    start_recording,
    store_if_asked,
)
from tests.runner.harness import LocalRank
from tests.runner.test_runner import prompts
from tests.runner.threads import on_ranks
from tests.support.families import write_family

HIDDEN, VOCAB = 64, 256
IDS = torch.arange(0, VOCAB, 6)
# Its own positions end long before the prompts do.
LAYER = {"model_type": "llama", "vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": 96}
LAYER |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
LAYER |= {"max_position_embeddings": 16, "rope_theta": 5000.0, "rms_norm_eps": 1e-5}
SPECFORGE = LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(IDS)}
SPECULATORS = {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER, "draft_vocab_size": len(IDS)}
# Each one's config.json, and which of transformers' hidden states its producer trains it on.
HEADS = {
    "specforge": (SPECFORGE, [2, 4, 5]),
    "specforge-norms": (
        SPECFORGE | {"fc_norm": True, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}},
        [1, 3, 6],
    ),
    "speculators": (SPECULATORS | {"norm_before_residual": True}, [2, 4, 5]),
    "speculators-norms": (
        SPECULATORS
        | {"transformer_layer_config": LAYER | {"model_type": "qwen3"}, "eagle_aux_hidden_state_layer_ids": [0, 7]}
        | {"norm_before_fc": True, "norm_output": True},
        [0, 7],
    ),
}


def write_head(name, folder):
    (config, taps), generator = HEADS[name], torch.Generator().manual_seed(2)
    layer = "midlayer." if name.startswith("specforge") else "layers.0."
    shapes = {"self_attn.q_proj": (128, 2 * HIDDEN), "self_attn.o_proj": (HIDDEN, 128), "mlp.down_proj": (HIDDEN, 96)}
    shapes |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (64, 2 * HIDDEN))
    shapes |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (96, HIDDEN))
    shapes |= dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (HIDDEN,))
    shapes = {layer + module: shape for module, shape in shapes.items()}
    shapes |= {"fc": (HIDDEN, len(taps) * HIDDEN), "norm": (HIDDEN,), "lm_head": (len(IDS), HIDDEN)}
    if name == "specforge-norms":
        shapes |= {f"fc_norm.{index}": (HIDDEN,) for index in range(3)}
    if name == "speculators-norms":
        shapes |= {f"{layer}self_attn.{role}_norm": (32,) for role in "qk"}
        shapes |= {"input_norm": (2 * HIDDEN,), "embed_tokens": (VOCAB, HIDDEN)}
    tensors = {f"{module}.weight": torch.randn(shape, generator=generator) for module, shape in shapes.items()}
    tensors = {key: each / each.shape[1] ** 0.5 if each.ndim > 1 else 1 + each / 5 for key, each in tensors.items()}
    tensors = {key: each.bfloat16() for key, each in tensors.items()}
    tensors |= {"d2t": IDS - torch.arange(len(IDS)), "t2d": torch.isin(torch.arange(VOCAB), IDS)}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, write_family("llama2", folder, hidden_size=HIDDEN, intermediate_size=64, num_hidden_layers=8)


def load_specforge(config):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    head = LlamaForCausalLMEagle3(LlamaConfig(**config))

    def last_logits(taps, ids, steps):
        hidden, past, count = head.project_hidden_states(taps), [[], []], taps.shape[1]
        mask, positions = torch.full((1, 1, count, count), -torch.inf).triu(1), torch.arange(count)[None]
        for step in range(steps):
            hidden = head.backbone(head.embed_input_ids(ids.roll(-step, 1)), hidden, past, mask, positions)
        return head.compute_logits(hidden)

    return head, last_logits


def load_speculators(config):
    for module in ("datasets", "openai", "hs_connectors"):  # Only its training needs them.
        if module not in sys.modules and not find_spec(module):
            sys.modules[module] = MagicMock()
    from speculators.config import SpeculatorsConfig, VerifierConfig
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    method = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"]),
    )
    parsed = Eagle3SpeculatorConfig(**config, speculators_config=method)
    parsed.transformer_layer_config._attn_implementation = "eager"
    head, logits = Eagle3DraftModel(parsed), []
    head.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output))

    def last_logits(taps, ids, steps):
        head(taps, ids, torch.zeros_like(ids), ttt_steps=steps)
        return logits.pop()

    return head, last_logits


@pytest.mark.parametrize("name", HEADS)
def test_a_head_that_its_producer_saves_gives_its_draft_logits(model, tmp_path, name):
    (folder, target), (config, taps), producer = model, HEADS[name], name.partition("-")[0]
    if not find_spec(producer):
        pytest.skip(f"needs {producer}")
    head, last_logits = (load_specforge if producer == "specforge" else load_speculators)(config)
    tensors = load_file(f"{write_head(name, tmp_path)}/model.safetensors")
    assert not head.load_state_dict({"embed_tokens.weight": target.model.embed_tokens.weight} | tensors, False)[1]
    head.save_pretrained(tmp_path / "saved")
    states = cache(lambda tokens: target(torch.tensor([tokens]), output_hidden_states=True).hidden_states)

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def reference(tokens, computed, block):
        """As in training, where each further step sees the text's next token."""
        tapped = torch.cat([states(tuple(tokens[:computed]))[index] for index in taps], dim=-1)
        tapped = torch.nn.functional.pad(tapped, (0, 0, 0, len(tokens) - 1 - computed))
        logits = last_logits(tapped, torch.tensor([tokens[1:]]), len(tokens) - computed)[0, computed - 1]
        return torch.full((VOCAB,), -torch.inf).index_copy(0, IDS, logits)

    drafts = run_awkward_requests(LocalRank(folder, draft=str(tmp_path / "saved"), **ALWAYS))
    assert_drafts_agree(drafts, reference)
    store_if_asked(name, drafts, reference)


@pytest.mark.parametrize(("name", "ranks"), [*((name, 1) for name in HEADS), ("specforge", 2)])
def test_draft_logits_are_those_stored_from_the_producer(model, tmp_path, name, ranks):
    for drafts in on_ranks(ranks, model[0], run_awkward_requests, draft=write_head(name, tmp_path), **ALWAYS):
        assert_as_stored(name, drafts)


@pytest.mark.parametrize(
    "target",
    [pytest.param("gpu-native", marks=pytest.mark.gpu), pytest.param("emulated", marks=pytest.mark.full)],
    indirect=True,
)
def test_the_kernels_agree_with_the_reference(model, tmp_path, target):
    """The logits' deviation is 1."""
    found, draft = [], write_head("speculators-norms", tmp_path)
    for each in (None, target):
        drafts = start_recording(rank := LocalRank(model[0], each, draft=draft, **ALWAYS))
        rank.run(Request(0, prompts(12)[0], 6, FEW_TOKENS))
        found.append(drafts)
    want = {(tuple(each.tokens), each.computed): each.logits.where(each.logits > -1e5, -torch.inf) for each in found[0]}
    assert_drafts_agree(found[1], lambda tokens, computed, block: want[tuple(tokens), computed], tolerance=0.15)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 128}, "hidden size of 128, and this one has 64"),
        ({"target_hidden_size": 96}, "hidden size of 96, and this one has 64"),
        ({"vocab_size": 300}, "vocabulary of 300, and this one has 256"),
        (
            {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 15, 28]}},
            r"\[2, 16, 29\] layers, and the model has 8",
        ),
        ({"num_hidden_layers": 2}, "num_hidden_layers 2 is not supported"),
        ({"draft_vocab_size": 40}, r"d2t has shape \[43\], expected \[40\]"),
        ({"architectures": ["DSparkDraftModel"]}, "not supported: DSpark"),
        ({"architectures": None, "speculators_model_type": "mlp"}, "not supported: mlp"),
        ({"architectures": None, "model_type": "gemma4_assistant"}, "not supported: Gemma's assistant"),
    ],
)
def test_a_head_for_another_model_or_of_another_kind_is_refused(model, tmp_path, changes, message):
    (head := tmp_path / "head").mkdir()
    settings = Settings(model=str(model[0]), draft=write_head("specforge", head))
    (head / "config.json").write_text(json.dumps(SPECFORGE | changes))
    with pytest.raises(OarlockError, match=message):
        rehearse(settings, tmp_path)


def test_a_head_is_planned_for_a_gpu(model, tmp_path):
    (head := tmp_path / "head").mkdir()
    ((decoder, _),) = rehearse(Settings(model=str(model[0]), draft=write_head("speculators", head)), tmp_path)
    assert decoder.draft_head.lm_head.projection.matrix.rows == len(IDS)
