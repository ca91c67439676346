"""A real model gives the same tokens with speculation and without, through the whole server."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from oarlock.bench.prompts import PROMPTS


@pytest.mark.full
def test_varied_prompts_give_the_same_tokens_greedy_and_seeded(serve_on, device, smol_folder):
    folder = os.environ.get("OARLOCK_TEST_SPECULATION_MODEL", smol_folder)
    prompts = [prompt for kind in PROMPTS.values() for prompt in kind][:: 1 if device == "cuda" else 100]
    tokens = {}
    for mode in ("off", "always"):
        # With so small a step, a prompt has the same bits in any company.
        with serve_on(folder, speculation=mode, step_tokens=32) as client, ThreadPoolExecutor(4) as threads:

            def generate(seed, temperature=0.8):
                messages = [{"role": "user", "content": prompts[seed]}]
                return client.generate(messages=messages, max_tokens=32, temperature=temperature, seed=seed).token_ids

            seeds = range(len(prompts))
            tokens[mode] = [generate(seed, temperature=0) for seed in seeds], list(threads.map(generate, seeds))
            [replica] = client.status().replicas
            assert (replica.right_guesses > 10 * len(prompts)) == (mode == "always")
    assert tokens["always"] == tokens["off"]
