"""Mixtures of experts, from real tools and of awkward sizes, give the logits of transformers on any number of ranks."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from oarlock.core.plan import Admission, PageGrant, Segment, StepPlan
from oarlock.core.requests import Request
from oarlock.kernels.buffers import Region
from oarlock.kernels.state import StepShape
from oarlock.weights.formats.lora import LoraWeight
from tests.runner.harness import LocalRank
from tests.runner.test_runner import WITH_LOGPROBS, generate, prompts
from tests.runner.test_speculation import SAMPLINGS, assert_same_as_plain
from tests.runner.threads import on_ranks
from tests.support.checkpoints import moe_answers, moe_checkpoint, moe_models, save_modules
from tests.support.families import MIXTURES, write_mixture
from tests.support.logprobs import assert_as_accurate_as_transformers, assert_close_to
from tests.test_checkpoints import check_expected_logits, check_served_logits, score
from tests.weights import writers
from tests.weights.helpers import edited_tensors, refused

PROMPT = prompts(150)[0]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """`folder, model = tiny(family, target)`"""

    @cache
    def write(family, exact):
        folder = tmp_path_factory.mktemp(family)
        return folder, write_mixture(family, folder, exact)

    return lambda family, target=None: write(family, target is None)


@pytest.mark.parametrize("name", moe_models())
def test_a_checkpoint_gives_its_expected_logits(name, target):
    check_expected_logits(moe_checkpoint(name), moe_answers(name), target)


@pytest.mark.parametrize("name", moe_models())
def test_a_checkpoint_gives_them_on_two_ranks_with_its_configuration_as_transformers_saves_it(name, tmp_path):
    folder = shutil.copytree(moe_checkpoint(name), tmp_path / name, copy_function=shutil.copyfile)
    if (respelt := folder / "config.transformers5.json").exists():
        shutil.copyfile(respelt, folder / "config.json")
    expected = moe_answers(name)
    ids, want = expected["input_ids"].tolist(), expected["logits"].log_softmax(-1)
    for logprobs in on_ranks(2, folder, lambda rank: score(rank, ids)):
        assert_close_to(logprobs, want[range(len(ids) - 1), ids[1:]], exact=True)


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", moe_models())
def test_a_checkpoint_is_served_with_its_expected_logits(name, ranks, serve_on, device):
    with serve_on(moe_checkpoint(name), ranks) as client:
        check_served_logits(client, moe_answers(name), device)


def scored_and_generated(rank):
    """Pairs of tokens and the logprobs of their last ones: in chunks, in a batch, and from the prefix cache."""
    batch = [PROMPT[:100] + prompts(3)[0], *prompts(1, 30)]
    generate(rank, [PROMPT], 1)
    generated = zip(batch, generate(rank, batch, 16), strict=True)
    return [(PROMPT, score(rank, PROMPT)), *((prompt + ids, logprobs) for prompt, (ids, logprobs) in generated)]


@pytest.mark.parametrize("family", MIXTURES)
def test_a_family_matches_transformers(tiny, family, target):
    folder, model = tiny(family, target)
    for token_ids, logprobs in scored_and_generated(LocalRank(folder, target, step_tokens=96).warm_up()):
        assert_as_accurate_as_transformers(model, token_ids, logprobs, exact=target is None)


@pytest.mark.parametrize("family", MIXTURES)
def test_a_family_matches_transformers_on_three_ranks(tiny, family):
    folder, model = tiny(family)
    first, *others = on_ranks(3, folder, lambda rank: score(rank, PROMPT[:40]))
    assert others == [first, first]
    assert_as_accurate_as_transformers(model, PROMPT[:40], first, exact=True)


@pytest.mark.parametrize("family", ["qwen3.5-moe", "mixtral", "minimax-m2", "qwen3-vl-moe"])
def test_experts_load_as_transformers_holds_them_in_memory(tiny, family, tmp_path):
    """They are then stacked, outputs first, and under `mlp` in every family."""
    _, model = tiny(family)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("mlp.experts.gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert_as_accurate_as_transformers(model, PROMPT[:40], score(LocalRank(tmp_path), PROMPT[:40]), exact=True)


def quantize_experts(folder, out, write, **settings):
    """Returns the float32 model of the dequantized weights. `write(expert, projection, weight)` is a `Written`."""
    tensors, written = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if ".experts." in name or ".shared_expert." in name]:
        module = name.removesuffix(".weight")
        *_, expert, projection = module.split(".")
        written[module] = write(int(expert) if expert.isdigit() else 0, projection, tensors.pop(name).float())
    save_modules(out, written, json.loads((folder / "config.json").read_text()), tensors, **settings)
    (plain := out / "plain").mkdir()
    shutil.copy(folder / "config.json", plain)
    values = {f"{module}.weight": each.values.contiguous() for module, each in written.items()}
    save_file(tensors | values, plain / "model.safetensors", {"format": "pt"})
    return plain


def own_act_order(expert, projection, weight):
    """Gate and up share an order. An expert that calibration never reached has none."""
    order = torch.randperm(
        weight.shape[1], generator=torch.Generator().manual_seed(expert + 9 * (projection == "down_proj"))
    )
    written = writers.gptq(weight, group=32)
    if expert == 1:
        return written
    groups = written.tensors["g_idx"][order]
    shuffled = writers.gptq(weight[:, order.argsort()], group=32)
    codes = shuffled.tensors["qweight"].T.contiguous().view(torch.uint8)
    codes = torch.stack((codes & 15, codes >> 4), dim=-1).flatten(1)[:, order]
    tensors = shuffled.tensors | {"g_idx": groups, "qweight": writers.words(codes, 4).T}
    return written._replace(tensors=tensors, values=shuffled.values[:, order])


@pytest.mark.parametrize(
    ("write", "settings", "packed"),
    [
        pytest.param(own_act_order, {"desc_act": True}, True, id="act-order"),
        pytest.param(
            lambda e, _, weight: writers.fp8(weight * (1 + e / 4), input_scale=0.1 + e), {}, True, id="static-fp8"
        ),
        pytest.param(lambda e, _, weight: writers.bitsandbytes(weight, double=True), {}, True, id="nf4"),
        pytest.param(
            lambda e, name, weight: writers.gptq(weight, 8 if (e, name) == (2, "up_proj") else 4, group=32),
            {"bits": 4, "dynamic": {r".*\.2\.up_proj": {"bits": 8}}},
            False,
            id="one-expert-wider",
        ),
    ],
)
def test_each_expert_keeps_its_own_scales_and_order(write, settings, packed, target, tmp_path):
    sizes = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "hidden_size": 64, "num_experts": 3}
    model = write_mixture("qwen2-moe", tmp_path, target is None, **sizes, num_experts_per_tok=2, num_hidden_layers=1)
    folder = tmp_path / "quantized"
    model = type(model).from_pretrained(quantize_experts(tmp_path, folder, write, **settings), dtype=torch.float32)
    rank = LocalRank(folder, target, step_tokens=96).warm_up()
    assert_as_accurate_as_transformers(model, PROMPT, score(rank, PROMPT), exact=target is None)
    if target:
        assert [each.gate_up.packed for each in rank.decoder.experts] == [packed]
    else:
        assert_as_accurate_as_transformers(
            model, PROMPT[:40], on_ranks(2, folder, lambda rank: score(rank, PROMPT[:40]))[0], True
        )


@pytest.mark.parametrize("family", ["qwen2-moe", "deepseek-v3", "gemma4-moe"])
def test_padding_and_scratch_full_of_nan_add_nothing(tiny, family, target):
    folder, _ = tiny(family)
    rank = LocalRank(folder, target, step_tokens=96, prefix_cache=False).warm_up()
    buffers, batch = rank.context.buffers, prompts(3, 70, 1)
    want = generate(rank, batch, 4)
    with buffers.on(rank.stream):
        for region in set(Region) - {Region.COUNTERS}:
            buffers.view(region, torch.uint8, buffers.size(region)).fill_(255)
        rank.context.backend.state.segment_count.zero_()
        rank.decoder.step(StepShape(8, decoding=True), rank.spec.vocab_size)  # Nothing but padding.
    assert generate(rank, batch, 4) == want


@pytest.mark.parametrize("stacked", [True, False])
def test_the_routed_scale_applies_once_and_not_to_the_shared_expert(stacked, target, tmp_path):
    """With adapters allowed, the shared expert is not stacked with the others."""
    model = write_mixture("glm4-moe", tmp_path, target is None, routed_scaling_factor=3.0, n_shared_experts=2)
    rank = LocalRank(tmp_path, target, step_tokens=96, lora_folder=None if stacked else ".").warm_up()
    assert [each.shared for each in rank.decoder.experts] == [2 * stacked]
    assert_as_accurate_as_transformers(model, PROMPT, score(rank, PROMPT), exact=target is None)


def test_a_selection_bias_near_64_stays_float32(tiny, target, tmp_path):
    """Adding 64 to every expert's changes no choice, and in bfloat16 would leave nothing of their differences."""
    folder, model = tiny("glm4-moe", target)
    with edited_tensors(shutil.copytree(folder, tmp_path / "shifted")) as tensors:
        (name,) = (name for name in tensors if name.endswith("e_score_correction_bias"))
        tensors[name] = tensors[name].float() + 64
    rank = LocalRank(tmp_path / "shifted", target, step_tokens=96).warm_up()
    assert torch.equal(rank.decoder.experts[0].routing.bias.cpu(), tensors[name])
    assert_as_accurate_as_transformers(model, PROMPT, score(rank, PROMPT), exact=target is None)


@pytest.mark.parametrize("family", ["deepseek-v2", "deepseek-v3"])
def test_an_adapter_applies_to_latent_attention_and_shared_experts(family, target, tmp_path):
    model, generator, adapter = write_mixture(family, tmp_path, target is None), torch.Generator().manual_seed(0), {}
    rank = LocalRank(tmp_path, target, step_tokens=96, lora_folder=".", max_lora_rank=8).warm_up()
    for name, linear in rank.spec.modules.items():
        if linear.adaptable:
            lora_a, lora_b = (
                torch.randn(size, generator=generator) for size in ((5, linear.inputs), (linear.outputs, 5))
            )
            adapter[name] = LoraWeight(lora_a / linear.inputs**0.5, lora_b / 6)
            model.get_parameter(f"{name}.weight").data += adapter[name].lora_b @ adapter[name].lora_a
    assert {name.split(".")[-2] for name in adapter} >= {"self_attn", "shared_experts"}
    model.save_pretrained(tmp_path / "merged")
    model = type(model).from_pretrained(tmp_path / "merged", dtype=torch.float32)
    with rank.context.buffers.on(rank.stream):
        rank.runner.load_adapter(1, adapter)
        for prompt in (PROMPT[:30], PROMPT[:90]):
            admission = Admission(0, prompt, len(prompt), WITH_LOGPROBS, score=True, adapter=1)
            segment = Segment(0, 0, len(prompt) - 1, len(prompt) - 1)
            rank.runner.launch(StepPlan([admission], [PageGrant(0, 0, list(range(6)))], [segment]))
            assert_as_accurate_as_transformers(model, prompt, rank.runner.collect().logprobs, exact=target is None)


@pytest.mark.parametrize("family", ["deepseek-v3", "gpt-oss"])
def test_speculation_changes_no_token(tiny, family, target):
    requests = [Request(index, prompt, 24, SAMPLINGS[index]) for index, prompt in enumerate(prompts(20, 5))]
    assert assert_same_as_plain(tiny(family)[0], target, [requests[:1], requests], speculation="always") > 0


def test_fp8_latents_stay_near_the_exact_ones(tiny, target):
    folder, _ = tiny("deepseek-v3", target)
    exact, rounded = (
        score(LocalRank(folder, target, step_tokens=96, fp8_kv=fp8).warm_up(), PROMPT) for fp8 in (False, True)
    )
    assert 0 < (torch.tensor(exact) - torch.tensor(rounded)).abs().median() < 0.1


@pytest.mark.parametrize(
    ("family", "name", "tensor", "problem"),
    [
        ("glm4-moe", "model.layers.1.mlp.experts.9.up_proj.weight", None, "is missing"),
        ("glm4-moe", "model.layers.1.mlp.experts.9.down_proj.weight", torch.ones(96, 8), "has shape"),
        ("glm4-moe", "model.layers.1.mlp.experts.15.up_proj.weight", torch.ones(24, 96), "has no place"),
        ("glm4-moe", "model.layers.1.mlp.experts.9.up_proj.bias", torch.ones(24), "has no place"),
        ("glm4-moe", "model.layers.3.enorm.weight", torch.ones(96), "has no place"),
        ("gpt-oss", "model.layers.1.mlp.experts.down_proj_bias", torch.ones(4, 88), "does not have the 5 experts"),
        ("gpt-oss", "model.layers.1.mlp.experts.down_proj_gain", torch.ones(5, 88), "has no place"),
        ("deepseek-v3", "model.layers.1.self_attn.indexer.wk.weight", torch.ones(8, 96), "has no place"),
    ],
)
def test_a_missing_wrong_or_extra_tensor_is_named(tiny, family, name, tensor, problem, tmp_path):
    with edited_tensors(folder := shutil.copytree(tiny(family)[0], tmp_path / "edited")) as tensors:
        tensors.pop(name) if tensor is None else tensors.update({name: tensor})
    with refused(f"{name} {problem}"):
        on_ranks(2, folder, lambda rank: None)
