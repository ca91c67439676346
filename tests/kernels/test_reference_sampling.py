"""The reference sampler, which the kernels are held to, against transformers."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from oarlock.core.plan import Admission, StepLimits
from oarlock.core.requests import Sampling
from oarlock.kernels.buffers import Buffers
from oarlock.kernels.reference import sampling as reference
from oarlock.kernels.state import ID, POSITION, RESULT, SLOT_INDEX, DeviceState, Purpose
from oarlock.runner.slots import Slots
from oarlock.runner.uploads import Uploads

CPU = torch.device("cpu")
VOCABULARY = 40
PROMPT, OUTPUT = [3, 7, 7, 12, 30, 31, 38], [7, 1, 20, 20, 20, 25, 1, 33]
BIAS = {7: 2.5, 20: 3.0, 9: -4.0}
OPTIONS = {
    "plain": {},
    "cold": {"temperature": 0.4},
    "top_k": {"top_k": 6},
    "top_p": {"top_p": 0.8},
    "min_p": {"min_p": 0.15},
    "top_p-after-top_k": {"top_k": 8, "top_p": 0.7},
    "min_p-after-top_p": {"top_p": 0.85, "min_p": 0.1, "temperature": 1.6},
    "repetition": {"repetition_penalty": 1.8, "top_k": 30},
    "presence-and-frequency": {"presence_penalty": -0.9, "frequency_penalty": 0.5, "min_p": 0.05},
    "all": {"temperature": 0.8, "top_k": 14, "top_p": 0.95, "min_p": 0.02, "logit_bias": BIAS}
    | {"repetition_penalty": 1.4, "presence_penalty": 0.4, "frequency_penalty": -0.3},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def random_logits(seed):
    return torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(seed)) * 1.5


def sampler(sampling, token_limit=VOCABULARY):
    """Returns `sample(logits)`, which gives the record of the token after OUTPUT."""
    state = DeviceState(StepLimits(1, 8, 8, 32), CPU)
    uploads = Uploads(state.words, Buffers(CPU))
    Slots(state, uploads, token_limit).admit(Admission(0, PROMPT + OUTPUT, len(PROMPT), sampling))
    uploads.flush()
    token = state.tokens[0].tolist()
    token[ID], token[SLOT_INDEX], token[POSITION] = OUTPUT[-1], 0, len(PROMPT + OUTPUT) - 1

    def sample(logits):
        reference.sample_row(state, 0, token, logits, token_limit, Purpose.PLAIN)
        return state.results[0].numpy().view(RESULT)[0].copy()

    return sample


def expected_scores(logits, sampling):
    """transformers has no presence or frequency penalty, so those two are spelled out."""
    ids, scores = torch.tensor([PROMPT + OUTPUT]), logits[None].clone()
    if bias := {(token,): value for token, value in sampling.logit_bias.items()}:
        scores = transformers.SequenceBiasLogitsProcessor(bias)(ids, scores)
    scores = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(ids, scores)
    for token, count in Counter(OUTPUT).items():
        scores[0, token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    for warper in (
        transformers.TemperatureLogitsWarper(sampling.temperature or 1.0),
        transformers.TopKLogitsWarper(sampling.top_k or VOCABULARY),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ):
        scores = warper(ids, scores)
    return scores[0].numpy()


def assert_drawn_from(tokens, probabilities):
    """Each count is within 4.5 deviations, with one draw of slack for the rare tokens."""
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), len(tokens) * probabilities
    assert not counts[probabilities == 0].any()
    assert (abs(counts - expected) <= 4.5 * np.sqrt(expected * (1 - probabilities)) + 1).all()


@each_option
def test_every_tokens_score_is_that_of_transformers(options, monkeypatch):
    """Noise that levels the expected scores lets a small lead pick any token that is kept, and no lead any other."""
    sampling = Sampling(**{"temperature": 1.0} | options)
    sample, noise = sampler(sampling), np.zeros(VOCABULARY)
    monkeypatch.setattr(reference, "gumbel_noise", lambda *_: noise)
    for logits in map(random_logits, range(5)):
        scores = expected_scores(logits, sampling)
        kept = np.isfinite(scores)
        for token in range(VOCABULARY):
            noise[:] = np.where(kept, -scores, 1e6)
            noise[token] += 1e-4
            drawn = sample(logits)["id"]
            assert drawn == token if kept[token] else kept[drawn]


@pytest.mark.parametrize("extreme", [{"temperature": 0.0}, {"temperature": 1e-12}, {"top_p": 1e-12}, {"min_p": 1.0}])
def test_greedy_and_its_near_equals_take_the_best_token_after_penalties(extreme):
    sample = sampler(Sampling(**OPTIONS["all"] | extreme))
    for logits in map(random_logits, range(30)):
        assert sample(logits)["id"] == expected_scores(logits, Sampling(**OPTIONS["all"])).argmax()


@pytest.mark.parametrize("name", ["plain", "all"])
def test_draws_over_seeds_follow_the_distribution_of_transformers(name):
    logits, options = random_logits(0), {"temperature": 1.0} | OPTIONS[name]
    tokens = [sampler(Sampling(seed=seed, **options))(logits)["id"] for seed in range(1500)]
    assert_drawn_from(tokens, torch.tensor(expected_scores(logits, Sampling(**options))).softmax(0).numpy())


@pytest.mark.parametrize(
    "key", [lambda step: (2**64 - 1, step), lambda step: (step, 9), lambda step: (step, 10_000 - step)]
)
def test_neighbouring_seeds_and_positions_draw_independently(key):
    probabilities = np.array([0.5, 0.3, 0.15, 0.05])
    noise = np.array([reference.gumbel_noise(*key(step), 4) for step in range(10_000)])
    first, second = (np.log(probabilities) + noise).argmax(1).reshape(-1, 2).T
    assert_drawn_from(4 * first + second, np.outer(probabilities, probabilities).ravel())


def test_logprobs_are_the_models_own_and_no_id_past_the_tokenizer_is_output():
    logits, limit = random_logits(1), VOCABULARY - 1
    logits[limit] = 20
    result = sampler(Sampling(logprobs=5, **OPTIONS["all"]), limit)(logits)
    logprobs = logits.log_softmax(0)[:limit]
    assert result["id"] < limit and result["logprob"] == pytest.approx(logprobs[result["id"]].item())
    assert result["top"]["id"][:5].tolist() == logprobs.topk(5).indices.tolist()
    assert result["top"]["logprob"][:5].tolist() == pytest.approx(logprobs.topk(5).values.tolist())


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_logits_that_are_not_finite_give_no_token(value):
    logits = random_logits(2)
    logits[17] = value
    assert sampler(Sampling(**OPTIONS["all"]))(logits)["id"] == -1
