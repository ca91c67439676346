"""A DFlash head gives the draft logits of `specforge` 0.2.0. Without that, draft_logits.json has a few of them."""

import json
from functools import cache
from importlib.util import find_spec

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import Qwen3Config

from oarlock.core.errors import OarlockError
from oarlock.core.requests import Request
from oarlock.weights.sources.config import read_spec
from oarlock.weights.sources.drafts import read_draft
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
from tests.runner.test_eagle3 import HIDDEN, LAYER
from tests.runner.test_runner import prompts
from tests.runner.threads import on_ranks
from tests.support.families import write_family

MASK = 255
KEYS = {"mask_token_id": MASK, "target_layer_ids": [0, 2]}
CONFIG = LAYER | {"model_type": "qwen3", "architectures": ["DFlashDraftModel"], "num_hidden_layers": 2}
CONFIG |= {"intermediate_size": 64, "block_size": 5, "num_target_layers": 4, "dflash_config": KEYS}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The model's folder, the model, and the head's folder."""
    folder, head = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("head")
    model = write_family("qwen3", folder, hidden_size=HIDDEN, intermediate_size=64, num_hidden_layers=4, head_dim=32)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(3)
    like = {key.removeprefix("model."): each for key, each in tensors.items() if ".0." in key or ".1." in key}
    like |= dict.fromkeys(("norm.weight", "hidden_norm.weight"), tensors["model.norm.weight"])
    like["fc.weight"] = torch.randn(HIDDEN, 2 * HIDDEN, generator=generator).bfloat16() / 8
    shuffled = {key: each.flatten()[torch.randperm(each.numel(), generator=generator)] for key, each in like.items()}
    save_file({key: each.view_as(like[key]) for key, each in shuffled.items()}, head / "model.safetensors")
    (head / "config.json").write_text(json.dumps(CONFIG))
    return folder, model, head


@pytest.mark.skipif(not find_spec("specforge"), reason="needs specforge")
def test_a_head_that_specforge_saves_gives_its_draft_logits(written, tmp_path):
    from specforge.modeling.draft.dflash import DFlashDraftModel, extract_context_feature

    folder, target, files = written
    head = DFlashDraftModel(Qwen3Config.from_pretrained(files))
    head.load_state_dict(load_file(files / "model.safetensors"))
    head.save_pretrained(tmp_path)

    @cache
    @torch.no_grad()
    def block_logits(tokens, block):
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        hidden = head(
            position_ids=torch.arange(len(tokens) - 1 + block)[None],
            noise_embedding=target.model.embed_tokens(torch.tensor([[tokens[-1]] + [MASK] * (block - 1)])),
            target_hidden=extract_context_feature(states, head.target_layer_ids),
        )
        return target.lm_head(hidden[0])

    def reference(tokens, computed, block):
        return block_logits(tuple(tokens[: computed + 1]), block)[len(tokens) - computed]

    drafts = run_awkward_requests(LocalRank(folder, draft=str(tmp_path), **ALWAYS))
    assert_drafts_agree(drafts, reference)
    store_if_asked("dflash", drafts, reference)


@pytest.mark.parametrize("ranks", [1, 2])
def test_draft_logits_are_those_stored_from_specforge(written, ranks):
    assert_as_stored("dflash", on_ranks(ranks, written[0], run_awkward_requests, draft=str(written[2]), **ALWAYS)[0])


def test_blocks_of_measured_cost_change_no_logprob(written):
    sampling = replace(FEW_TOKENS, repetition_penalty=1.02, frequency_penalty=0.5)
    requests = [Request(index, ids, 12, sampling) for index, ids in enumerate(prompts(12, 14))]
    rank, plain = LocalRank(written[0], draft=str(written[2]), **ALWAYS).warm_up(), LocalRank(written[0])
    for (tokens, logprobs), (want, want_logprobs) in zip(rank.run(*requests), plain.run(*requests), strict=True):
        assert tokens == want and logprobs == pytest.approx(want_logprobs, abs=1e-4)
    assert rank.scheduler.verifier.accepted_tokens


@pytest.mark.parametrize(
    "target",
    [pytest.param("gpu-native", marks=pytest.mark.gpu), pytest.param("emulated", marks=pytest.mark.full)],
    indirect=True,
)
def test_the_kernels_agree_with_the_reference(written, target):
    """The logits' deviation is 2."""
    found = []
    for each in (None, target):
        found.append(start_recording(rank := LocalRank(written[0], each, draft=str(written[2]), **ALWAYS)))
        rank.run(*(Request(index, ids, 7, FEW_TOKENS) for index, ids in enumerate(prompts(14, 9))))
    for want, got in zip(*found, strict=True):
        torch.testing.assert_close(got.logits, want.logits, atol=0.25, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_target_layers": 36}, "a depth of 36, and this one has 4"),
        ({"hidden_size": 128}, "hidden size of 128, and this one has 64"),
        ({"dflash_config": KEYS | {"mask_token_id": 256}}, "mask_token_id 256 is outside"),
        ({"dflash_config": KEYS | {"projector_type": "domino"}}, "projector_type"),
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}, "with a sliding window"),
        ({"speculators_model_type": "dflash"}, "DFlash as speculators writes it"),
    ],
)
def test_a_head_that_cannot_be_run_is_refused(written, tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
    with pytest.raises(OarlockError, match=message):
        read_draft(tmp_path, read_spec(written[0]))
