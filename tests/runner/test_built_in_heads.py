"""The heads that checkpoints hold give transformers' draft logits, and change no token."""

import random
from functools import cache
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from oarlock.core.requests import Constraint, Request
from oarlock.core.settings import Settings
from oarlock.engine.loading import add_self_draft
from oarlock.engine.preview import empty_decoders, memory_needs
from oarlock.scheduler.speculation.policy import Speculator
from oarlock.weights.formats.lora import LoraWeight
from tests.runner import test_resample
from tests.runner.draft_logits import (
    ALWAYS,
    FEW_TOKENS,
    assert_drafts_agree,
    record_drafts,
    run_awkward_requests,
    start_recording,
)
from tests.runner.harness import LocalRank
from tests.runner.test_runner import prompts
from tests.runner.threads import on_ranks
from tests.support.families import FULL, LINEAR, write_family

FAMILIES = {
    "qwen3.5": {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "hidden_size": 96, "linear_num_value_heads": 2},
    "qwen3.5-moe": {},
    "qwen3-next": {},
    "glm4-moe": {},
    "glm4-moe-lite": {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek-v3": {},
}


def write_with_head(family, folder):
    """Returns the model, and the head as transformers loads it from the same file."""
    model, path = write_family(family, folder, **FAMILIES[family]), folder / "model.safetensors"
    tensors, generator, hidden = load_file(path), torch.Generator().manual_seed(1), model.config.hidden_size
    if family.startswith("qwen"):
        layer, projection = "mtp.layers.0.", "mtp.fc"
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
    else:
        layer, projection = "model.layers.2.", "model.layers.2.eh_proj"
        norms = [layer + name for name in ("enorm", "hnorm", "shared_head.norm")]
    like = {layer + name.partition("layers.1.")[2]: each for name, each in tensors.items() if "layers.1." in name}
    like |= {
        f"{name}.weight": next(tensors[key] for key in tensors if key.endswith(".input_layernorm.weight"))
        for name in norms
    }
    like[f"{projection}.weight"] = (torch.randn(hidden, 2 * hidden, generator=generator) / hidden**0.5).bfloat16()
    for name, each in like.items():
        tensors[name] = each.flatten()[torch.randperm(each.numel(), generator=generator)].view_as(each)
    save_file(tensors, path, {"format": "pt"})
    model.config.update({"num_mtp_layers": 1, "mtp_layer_types": [FULL], "mtp_mlp_layer_types": ["sparse"]})
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.2\..*"]
    return model, MtpModel.from_pretrained(model).float()


def reference_of(model, head):
    @cache
    def hidden_states(tokens, computed):
        """The target's, and then the head's own for each token that it has drafted."""
        if len(tokens) == computed:
            return model.model(torch.tensor([tokens]), use_cache=False).last_hidden_state
        before, positions = hidden_states(tokens[:-1], computed), torch.arange(1, len(tokens))[None]
        after = head.forward_layer(0, before, positions - 1, None, input_ids=torch.tensor([tokens[1:]]))
        return torch.cat((before, after[:, -1:]), dim=1)

    return torch.no_grad()(lambda tokens, computed, block: model.lm_head(hidden_states(tuple(tokens), computed)[0, -1]))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, reference_of(*write_with_head(family, folder))

    return write


@pytest.mark.parametrize(("family", "step_tokens"), list(zip(FAMILIES, cycle((32, 40)))))
def test_draft_logits_are_those_of_transformers(written, family, step_tokens):
    folder, reference = written(family)
    assert_drafts_agree(run_awkward_requests(LocalRank(folder, **ALWAYS | {"step_tokens": step_tokens})), reference)


@pytest.mark.parametrize("family", ["qwen3.5", "deepseek-v3"])
def test_each_rank_has_its_part_of_the_draft_logits(written, family):
    folder, reference = written(family)
    for drafts in on_ranks(2, folder, run_awkward_requests, **ALWAYS):
        assert_drafts_agree(drafts, reference)


@pytest.mark.parametrize(
    "target",
    [pytest.param("gpu-native", marks=pytest.mark.gpu), pytest.param("emulated", marks=pytest.mark.full)],
    indirect=True,
)
@pytest.mark.parametrize("family", ["qwen3.5", "deepseek-v3"])
def test_the_kernels_give_those_draft_logits_too(written, family, target):
    """The logits' deviation is 2, and they come from an FP8 copy of the LM head."""
    folder, reference = written(family)
    rank = LocalRank(folder, target, **ALWAYS | {"step_tokens": 64})
    drafts = start_recording(rank)
    rank.run(Request(0, prompts(70)[0], 7, FEW_TOKENS))
    assert_drafts_agree(drafts, reference, tolerance=0.5)


@pytest.mark.parametrize("family", ["qwen3.5", "glm4-moe"])
def test_drafts_survive_preemption_and_change_no_logprob(written, family):
    """Penalties apply at every verified position, and a prefix hit gives what a cold run with no drafts does."""
    folder, reference = written(family)
    sampling = replace(FEW_TOKENS, repetition_penalty=1.02, frequency_penalty=0.5, presence_penalty=1.0)
    requests = [Request(index, ids, 24, sampling) for index, ids in enumerate(prompts(12, 14))]
    rank, plain = LocalRank(folder, **ALWAYS), LocalRank(folder, speculation="off", prefix_cache=False)
    layout = rank.context.limits.layout
    rank.pages = 4 + 2 * layout.state_pages
    drafts, results = start_recording(rank), rank.run(*requests)
    assert rank.scheduler.preemptions and rank.scheduler.verifier.accepted_tokens
    for (tokens, logprobs), (want, want_logprobs) in zip(results, plain.run(*requests), strict=True):
        assert tokens == want and logprobs == pytest.approx(want_logprobs, abs=1e-4)
    assert_drafts_agree(drafts, reference)


def test_a_head_keeps_up_while_the_scheduler_turns_to_lookup_and_to_plain_steps(written):
    folder, reference = written("qwen3.5")
    rank, pick = LocalRank(folder, **ALWAYS), random.Random(0)
    drafts = record_drafts(rank.warm_up())
    costs, chosen = rank.runner.measure_costs(), []
    speculators = [Speculator(replace(costs, proposers=(each,)), forced=True) for each in costs.proposers]

    def choose(batch):
        choice = pick.choice(speculators).choose(batch) if pick.random() < 0.7 else None
        chosen.append(choice and choice.verify.proposer)
        return choice

    rank.schedule(SimpleNamespace(choose=choose, learn=lambda choice, outcomes: None))
    rank.run(Request(0, pick.choices(list(FEW_TOKENS.logit_bias), k=30), 30, FEW_TOKENS))
    assert set(chosen) == {None, "lookup", "head"}
    assert_drafts_agree(drafts, reference)


def test_a_head_follows_masked_tokens_even_when_masks_are_late(written):
    folder, reference = written("glm4-moe")
    rank, pick, prompt = LocalRank(folder, **ALWAYS), random.Random(0), prompts(12)[0]
    drafts, free = start_recording(rank), Request(1, prompts(5)[0], 12, FEW_TOKENS)
    masked = Request(0, prompt, 10, constraint=Constraint("regex", ""), sampling=replace(FEW_TOKENS, logit_bias={}))
    reply, _ = test_resample.run(rank, [masked, free], is_late=lambda: pick.random() < 0.3)
    assert all(token % (index + 2) == 0 for index, token in enumerate(reply))
    rank.run(Request(2, prompt + reply, 4, FEW_TOKENS))  # From the pages that the reply left.
    assert_drafts_agree(drafts, reference)


def test_a_head_reads_the_hidden_states_of_an_adapted_model(tmp_path):
    model, head = write_with_head("glm4-moe", tmp_path)
    weight = model.model.layers[1].self_attn.o_proj.weight.data
    lora_a, lora_b = (torch.randn(8, size, generator=torch.Generator().manual_seed(0)) / 8 for size in weight.T.shape)
    weight += lora_b.T @ lora_a
    rank = LocalRank(tmp_path, lora_folder=".", **ALWAYS)
    for slot in range(rank.context.settings.adapter_slots):
        rank.runner.load_adapter(slot, {"model.layers.1.self_attn.o_proj": LoraWeight(lora_a, lora_b.T)})
    drafts = start_recording(rank)
    rank.run(Request(0, prompts(12)[0], 6, FEW_TOKENS, adapter=0))
    assert_drafts_agree(drafts, reference_of(model, head))


@pytest.mark.parametrize(
    ("lacking", "reason"), [("mtp.", "has no mtp.fc"), ("mtp.layers.0.mlp.up_proj", "up_proj.weight is missing")]
)
def test_a_head_that_is_absent_or_unreadable_costs_one_log_line(written, tmp_path, caplog, lacking, reason):
    folder, _ = written("qwen3.5")
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    tensors = {name: each for name, each in load_file(folder / "model.safetensors").items() if lacking not in name}
    save_file(tensors, tmp_path / "model.safetensors")
    rank, request = LocalRank(tmp_path, **ALWAYS).warm_up(), Request(0, prompts(12)[0], 6, FEW_TOKENS)
    (line,) = [each.getMessage() for each in caplog.records if each.name.startswith("oarlock")]
    assert reason in line and rank.decoder.draft_head is None
    assert rank.run(request)[0][0] == LocalRank(folder, speculation="off").run(request)[0][0]


def test_a_head_is_loaded_by_default_unless_memory_is_short(written):
    folder, _ = written("deepseek-v3")
    planned, _ = empty_decoders(Settings(model=""), folder, 0, None)
    decoder = LocalRank(folder).decoder
    assert memory_needs(planned)["draft"] == decoder.draft_head.weight_bytes > 0
    add_self_draft(decoder, spare=2 * decoder.draft_head.weight_bytes)
    assert decoder.draft_head is None
    assert LocalRank(folder, speculation="lookup").context.limits.lookahead == 0
