"""Verify steps give the tokens of plain decoding, on every back end."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from oarlock.core.requests import Request, Sampling
from oarlock.weights.formats.lora import LoraWeight
from tests.runner.harness import LocalRank
from tests.runner.test_runner import prompts
from tests.support.checkpoints import write_tiny_llama
from tests.support.families import write_family

SAMPLINGS = [
    Sampling(logprobs=2),
    Sampling(temperature=0.8, seed=3, top_p=0.9, logprobs=0),
    Sampling(temperature=1, seed=4, repetition_penalty=1.3, frequency_penalty=0.4, logit_bias={7: 2.0}, logprobs=0),
]
SMALL_STEPS = {"step_tokens": 32, "pages": 48}  # So that a prompt too has the same bits in any company.

pytestmark = with_the_emulator_too = pytest.mark.parametrize(
    "target",
    [
        "reference",
        pytest.param("gpu-native", marks=pytest.mark.gpu),
        pytest.param("gpu-portable", marks=pytest.mark.gpu),
        pytest.param("emulated", marks=pytest.mark.full),
    ],
    indirect=True,
)


def start(folder, target, adapter=None, **settings):
    rank = LocalRank(folder, target, **SMALL_STEPS | settings)
    with rank.context.buffers.on(rank.stream):
        for slot in range(rank.context.settings.adapter_slots):
            rank.runner.load_adapter(slot, adapter)
    if target and target.emulated:  # It has no graphs, and would take minutes to compile every shape.
        rank.context.backend.graphs.compile_for = lambda work: None
        rank.context.backend.graphs.capture = lambda work: work
    return rank.warm_up()


def assert_same_as_plain(folder, target, batches, plain_settings=None, **settings):
    """Returns the share of accepted draft tokens."""
    speculative = start(folder, target, **settings)
    plain = start(folder, target, **settings | {"speculation": "off"} | (plain_settings or {}))
    for batch in batches:
        for (tokens, logprobs), (want, want_logprobs) in zip(speculative.run(*batch), plain.run(*batch), strict=True):
            assert tokens == want
            assert logprobs == (want_logprobs if target else pytest.approx(want_logprobs, abs=1e-4))
    assert speculative.scheduler.cache.used_pages == 0
    return speculative.scheduler.verifier.accepted_tokens / speculative.scheduler.verifier.draft_tokens


def batches(target):
    """One segment has alternates, five have none, and the last batch is more than the pool holds."""
    if target and target.emulated:
        return [[Request(0, prompts(12)[0], 24, SAMPLINGS[2])]]
    alone = [[Request(0, prompts(20)[0], 70, sampling)] for sampling in SAMPLINGS]
    together = [
        [Request(i, ids, new + 3 * i, SAMPLINGS[i % 3], frozenset({i})) for i, ids in enumerate(prompts(*lengths))]
        for lengths, new in (((9, 30), 40), ((1, 15, 16, 17, 50), 2), ([90] * 7, 30))
    ]
    return alone + together


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama3", {}),
        ("gemma4", {}),
        ("phi4", {}),
        ("llama3", {"random_weights": "int8", "fp8_kv": True}),
    ],
)
def test_a_self_draft_changes_nothing(tmp_path, target, family, settings):
    if target and target.emulated and (family != "llama3" or settings):
        pytest.skip("slow to emulate")
    if settings and not target:
        settings = settings | {"fp8_kv": False}  # Rounding to FP8 would magnify the last bits of torch's matmuls.
    write_family(family, tmp_path)
    assert 0.4 < assert_same_as_plain(tmp_path, target, batches(target), speculation="always", **settings) < 1


@pytest.mark.parametrize(("noise", "least", "most"), [(0, 1, 1), (0.15, 0.2, 0.9)])
def test_a_draft_model_changes_nothing(tmp_path, target, noise, least, most):
    if target and target.emulated and not noise:
        pytest.skip("slow to emulate")
    model, draft = write_tiny_llama(tmp_path / "model"), write_tiny_llama(tmp_path / "draft")
    generator, tensors = torch.Generator().manual_seed(0), load_file(draft / "model.safetensors")
    noisy = {name: t * (1 + noise * torch.randn(t.shape, generator=generator)).to(t) for name, t in tensors.items()}
    save_file(noisy, draft / "model.safetensors")
    assert least <= assert_same_as_plain(model, target, batches(target), speculation="always", draft=str(draft)) <= most


def test_a_request_may_use_ids_that_the_draft_model_lacks(tmp_path, target):
    model, draft = write_tiny_llama(tmp_path / "model"), write_tiny_llama(tmp_path / "draft", vocab_size=200)
    sampling = Sampling(repetition_penalty=1.2, frequency_penalty=0.1, logit_bias={250: 3.0, 7: 3.0}, logprobs=0)
    requests = [Request(0, [255, 3, 201], 12, sampling)]
    assert_same_as_plain(model, target, [requests], speculation="always", draft=str(draft))


def test_lookup_follows_a_repetition_and_changes_nothing(tmp_path, target, monkeypatch):
    monkeypatch.setattr("oarlock.engine.loading.wants_self_draft", lambda *_: False)
    few_tokens = Sampling(
        logit_bias=dict.fromkeys(range(3), 50.0), logprobs=0
    )  # So that the model soon repeats itself.
    count = 20 if target and target.emulated else 120
    requests = [
        [Request(i, ids, count, few_tokens) for i, ids in enumerate(prompts(*lengths))] for lengths in ([9], [5, 20])
    ]
    assert 0.3 < assert_same_as_plain(write_tiny_llama(tmp_path), target, requests, speculation="always") < 1


def test_segments_with_and_without_an_adapter_share_a_verify_step(tmp_path, target):
    if target and target.emulated:
        pytest.skip("slow to emulate")
    lora_a, lora_b = torch.randn(2, 8, 256, generator=torch.Generator().manual_seed(0)) / 8
    adapter = {"model.layers.1.self_attn.o_proj": LoraWeight(lora_a, lora_b.T)}
    requests = [Request(i, prompts(12)[0], 40, SAMPLINGS[0], adapter=name) for i, name in enumerate((0, None))]
    options = {"speculation": "always", "lora_folder": ".", "adapter": adapter}
    assert assert_same_as_plain(write_tiny_llama(tmp_path), target, [requests], **options) > 0.4
    adapted, base = start(tmp_path, target, **options).run(*requests)
    assert adapted[0] != base[0]
