"""Windows and recurrent states in real layers: a hit, a preemption or a used slot changes no result."""

import pytest
import torch
from msgspec.structs import replace

from oarlock.core.plan import CONTINUE
from oarlock.core.requests import Request
from tests.runner.harness import LocalRank
from tests.runner.test_runner import WITH_LOGPROBS, prompts
from tests.runner.test_speculation import SAMPLINGS, assert_same_as_plain, start, with_the_emulator_too
from tests.runner.threads import on_ranks
from tests.support.families import write_family
from tests.support.logprobs import assert_as_accurate_as_transformers


@pytest.fixture(scope="module", params=["gemma4", "qwen3.5"])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, write_family(request.param, folder)


def poisoned(rank):
    """Any byte that is read before it is written is then NaN."""
    rank.decoder.kv_cache.pool.fill_(255)
    torch.get_device_module(rank.context.buffers.device).synchronize()
    return rank


def computed(rank, *requests):
    """The requests' results, and how many prompt tokens that took."""
    counts, launch = [], rank.runner.launch

    def counting(plan):
        counts.extend(segment.count for segment in plan.segments if segment.start != CONTINUE)
        launch(plan)

    rank.loop._launch = counting
    return rank.run(*requests), sum(counts)


def test_a_chat_that_resumes_from_the_cache_matches_transformers(checkpoint, target):
    folder, model = checkpoint
    rank = poisoned(LocalRank(folder, target, pages=200, step_tokens=100).warm_up())
    system, first, second, third, *others = prompts(200, 90, 20, 30, 140, 141, 142)

    def ask(batch, seen, new_tokens=20):
        requests = [Request(index, prompt, new_tokens, WITH_LOGPROBS) for index, prompt in enumerate(batch)]
        results, count = computed(rank, *requests)
        assert count <= sum(map(len, batch)) - seen
        for prompt, (token_ids, logprobs) in zip(batch, results, strict=True):
            assert_as_accurate_as_transformers(model, prompt + token_ids, logprobs, exact=target is None)
        return batch[0] + results[0][0]

    history = ask([system + first] * 3, seen=2 * (290 - 128))
    history = ask([history + second], seen=len(history) - 16)
    ask([history[:-25] + third], seen=len(history) - 25 - 128)  # The template rewrote the reply's opening.
    history = ask([system + others[0]], seen=0, new_tokens=115)
    ask([history[:-20] + third], seen=len(history) - 20 - 128)  # A stop string cut the reply.
    ask([system + each for each in others[1:]], seen=2 * (200 - 128))
    assert rank.scheduler.cache.used_pages == 0


def test_small_steps_give_a_cold_run_s_results_after_a_hit_a_preemption_or_another_request(checkpoint, target):
    """The prompts' last chunks have one token, or as many as a verify step."""
    folder, _ = checkpoint
    (text,) = prompts(200)
    requests = [Request(length, text[:length], 20, SAMPLINGS[length % 3]) for length in (1, 33, 37, 161, 162)]
    cold = start(folder, target, prefix_cache=False, speculation="off")
    want = [poisoned(cold).run(request)[0] for request in requests]
    rank = poisoned(start(folder, target, speculation="always"))
    results = rank.run(*requests[:3]) + rank.run(requests[3])
    (last,), count = computed(rank, requests[4])
    assert count <= 128
    assert_same([*results, last], want, target)

    # Room for two of them to start, and not for both to end.
    layout = rank.context.limits.layout
    rank.pages = 2 * layout.state_pages + 7 * len(layout.windows)
    rank.schedule()
    longer = [replace(request, max_tokens=50, cache_salt=bytes([request.id])) for request in requests[1:3]]
    assert_same(rank.run(*longer), cold.run(*longer), target)
    assert rank.scheduler.preemptions


def assert_same(results, want, target):
    for (token_ids, logprobs), (want_ids, want_logprobs) in zip(results, want, strict=True):
        assert token_ids == want_ids
        assert logprobs == (want_logprobs if target else pytest.approx(want_logprobs, abs=1e-4))


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_a_draft_model_has_its_own_part_of_the_pool(tmp_path, target, family):
    """Its twin is always right, also from a hit and after plain steps."""
    write_family(family, tmp_path)
    (text,) = prompts(150)
    batches = [[Request(0, text[:9], 40, SAMPLINGS[0]), Request(1, text, 9, SAMPLINGS[1])]] * 2
    assert assert_same_as_plain(tmp_path, target, batches, speculation="always", draft=str(tmp_path)) == 1


@with_the_emulator_too
@pytest.mark.parametrize("family", ["gemma3", "qwen3.5", "glm4-moe-lite"])
def test_choices_share_a_prompt_from_its_first_step_on(tmp_path, target, family):
    dense = {"mlp_layer_types": ["dense"] * 2} if "moe" in family else {}  # Rounding could change the routing.
    model, (prompt,) = write_family(family, tmp_path, **dense), prompts(150)
    rank = poisoned(LocalRank(tmp_path, target, step_tokens=256, speculation="off"))
    choices = [Request(seed, prompt, 8, replace(WITH_LOGPROBS, seed=seed)) for seed in range(3)]
    results, count = computed(rank, *choices)
    assert count == 150 + 2 * (150 - (64 if family == "qwen3.5" else 144))
    for token_ids, logprobs in results:
        assert_as_accurate_as_transformers(model, prompt + token_ids, logprobs, exact=target is None)


def test_ranks_with_uneven_shares_resume_from_the_same_plans(checkpoint):
    folder, model = checkpoint
    (prompt,) = prompts(150)

    def twice(rank):
        return [computed(poisoned(rank) if first else rank, Request(0, prompt, 4, WITH_LOGPROBS)) for first in (1, 0)]

    for _, ([(token_ids, logprobs)], count) in on_ranks(3, folder, twice):
        assert count <= 128
        assert_as_accurate_as_transformers(model, prompt + token_ids, logprobs, exact=True)
