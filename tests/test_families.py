"""Every family against transformers, past its windows and the thresholds of its RoPE."""

import pytest

from oarlock.core.requests import Request
from tests.runner.harness import LocalRank
from tests.runner.test_runner import generate, prompts
from tests.support.families import FAMILIES, SCALING_THRESHOLD, write_family
from tests.support.logprobs import assert_as_accurate_as_transformers


def check_generation(model, prompt, token_ids, logprobs, exact):
    """Each token's logprob is that of the sequence before it, whose length picks longrope's frequencies."""
    short = min(max(SCALING_THRESHOLD + 1 - len(prompt), 0), len(token_ids))
    for part in (slice(0, short), slice(short, None)):
        if logprobs[part]:
            assert_as_accurate_as_transformers(model, prompt + token_ids[: part.stop], logprobs[part], exact)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers(tmp_path, family, target):
    model, exact = write_family(family, tmp_path), target is None
    rank = LocalRank(tmp_path, target, pages=128, step_tokens=160).warm_up()
    shared = prompts(80)[0]
    for batch, max_tokens in (
        (prompts(12), 70),  # Decodes past every window.
        (prompts(SCALING_THRESHOLD - 12, 1, 45), 28),  # One decodes past the threshold.
        (prompts(400, 130), 16),  # In chunks.
        ([shared], 16),
        ([shared + tail for tail in prompts(3, 150)], 16),  # From the prefix cache, on either side of the threshold.
    ):
        for prompt, (token_ids, logprobs) in zip(batch, generate(rank, batch, max_tokens), strict=True):
            assert len(token_ids) == max_tokens
            check_generation(model, prompt, token_ids, logprobs, exact)
    for scored in prompts(90, 300):
        ((_, logprobs),) = rank.run(Request(0, scored, score=True))
        assert len(logprobs) == len(scored) - 1
        assert_as_accurate_as_transformers(model, scored, logprobs, exact)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("gemma4-multimodal", 2),
        *(
            pytest.param(family, ranks, marks=pytest.mark.full)
            for family, ranks in [("gemma4-multimodal", 3), ("gemma4", 3), ("gemma3", 2), ("phi4", 2), ("qwen2", 3)]
        ),
    ],
)
def test_a_family_matches_transformers_on_several_ranks(tmp_path, family, ranks, serve_on, device):
    model, exact = write_family(family, tmp_path), device == "cpu"
    prompt, scored = prompts(SCALING_THRESHOLD - 12, 300)
    with serve_on(tmp_path, ranks) as client:
        result = client.generate(token_ids=prompt, max_tokens=28, ignore_eos=True, logprobs=0, temperature=1, seed=0)
        check_generation(model, prompt, result.token_ids, result.logprobs, exact)
        assert_as_accurate_as_transformers(model, scored, client.score(token_ids=scored).logprobs, exact)
