import random
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from oarlock.core.arithmetic import round_up
from oarlock.core.plan import Admission, StepLimits, mask_words
from oarlock.core.requests import Sampling
from oarlock.kernels.buffers import Buffers
from oarlock.kernels.cuda.runtime.constants import constant
from oarlock.kernels.limits import LISTED_TOP_K
from oarlock.kernels.state import ID, RESULT, LogitsShard, Masks, Purpose, StepShape
from oarlock.runner.slots import Slots
from oarlock.runner.uploads import Uploads
from tests.kernels.rig import CPU, Rig

PROMPT, LENGTH = 20, 300


def random_sampling(pick, vocabulary):
    return Sampling(
        temperature=pick.choice([0, 1e-12, 0.05, 0.7, 1, 1, 3]),
        top_k=pick.choice([0, 0, 1, 3, 50, 700, 2**31 - 1]),
        top_p=pick.choice([1, 1, 0.9, 0.3, 1e-12]),
        min_p=pick.choice([0, 0, 0.05, 1]),
        seed=pick.getrandbits(64),
        repetition_penalty=pick.choice([1, 1, 1.7, 0.6]),
        presence_penalty=pick.choice([0, 0, 1.5]),
        frequency_penalty=pick.choice([0, 0, -0.7]),
        logit_bias={pick.randrange(vocabulary): pick.uniform(-9, 9) for _ in range(pick.choice([0, 0, 40]))},
        logprobs=pick.choice([None, 0, 3, 20]),
    )


def begin(rig, admissions, logits, token_limit):
    """Returns the logits as the kernels take them."""
    rig.cuda.sampler.reserve(logits.shape[1], ranks=8)
    state = rig.reference.state
    uploads = Uploads(state.words, Buffers(CPU))
    slots = Slots(state, uploads, token_limit)
    for admission in admissions:
        slots.admit(admission)
        state.segments[admission.slot] = torch.tensor(
            [admission.slot, LENGTH - 2, 1, 1, admission.slot, admission.slot, 0]
        )
    uploads.flush()
    state.segment_count[0] = len(admissions)
    rig.begin_step(StepShape(len(logits), decoding=True))
    ours = rig.poisoned(len(logits), round_up(logits.shape[1], 8), dtype=torch.float32)[:, : logits.shape[1]]
    return rig.fresh(ours.copy_(logits))


def sample_on_both(rig, admissions, logits, token_limit, softcap=None, purpose=Purpose.PLAIN, masks=None):
    state, ours = rig.reference.state, begin(rig, admissions, logits, token_limit)
    rig.cuda.sampler.sample(ours, token_limit, softcap, purpose)
    rig.reference.sampler.sample(logits := logits.clone(), token_limit, softcap, purpose)
    if masks:
        rig.cuda.sampler.resample(ours, token_limit, Masks(*(part.to(rig.device) for part in masks)))
        rig.reference.sampler.resample(logits, token_limit, masks)
    assert torch.equal(rig.cuda.state.history.cpu(), state.history)
    assert torch.equal(rig.cuda.state.alternates.cpu(), state.alternates)
    torch.testing.assert_close(rig.cuda.state.gaps.cpu(), state.gaps, atol=1e-3, rtol=1e-4)
    got, want = (s.results[: len(admissions)].cpu().numpy().view(RESULT)[:, 0] for s in (rig.cuda.state, state))
    assert got["id"].tolist() == want["id"].tolist()
    return got, want


@pytest.mark.parametrize(("vocabulary", "token_limit"), [(7, 7), (1024, 1000), (9001, 8100), (128_256, 128_256)])
@pytest.mark.covers("local_argmax", "sample_token", vocabulary=1024)
def test_sampling_matches_reference(target, vocabulary, token_limit):
    if target.emulated and (target.portable or vocabulary > 10_000):
        pytest.skip("slow to emulate, and the same code")
    rows = 40
    rig, pick = Rig(target, limits=StepLimits(rows, 64, 64, LENGTH)), random.Random(vocabulary)
    logits = torch.randn(rows + 1, vocabulary, generator=rig.generator) * torch.linspace(0.5, 5, rows + 1)[:, None]
    logits[::3] = logits[::3].round()  # Ties.
    admissions = []
    for slot in range(rows):
        likely = logits[slot].topk(min(30, vocabulary)).indices.tolist()
        sampling = random_sampling(pick, vocabulary)
        if slot % 4 == 1:  # The draw is of output token LENGTH - 1 - PROMPT, counted from 0.
            min_tokens, bias = LENGTH - PROMPT - slot % 8 // 4, sampling.logit_bias | {likely[0]: 50}
            sampling = replace(sampling, min_tokens=min_tokens, early_stop_ids=tuple(likely[:3]), logit_bias=bias)
        admissions.append(Admission(slot, pick.choices(likely, k=LENGTH), PROMPT, sampling, score=slot % 10 == 9))
    got, want = sample_on_both(rig, admissions, logits, token_limit, softcap=30 if vocabulary == 1024 else None)
    assert got["top"]["id"].tolist() == want["top"]["id"].tolist()
    np.testing.assert_allclose(got["logprob"], want["logprob"], atol=1e-4)
    np.testing.assert_allclose(got["top"]["logprob"], want["top"]["logprob"], atol=1e-4)


@pytest.mark.parametrize(("vocabulary", "token_limit"), [(3000, 2990), (128_256, 128_256)])
def test_a_resample_keeps_to_the_masks_and_leaves_other_rows_alone(target, vocabulary, token_limit):
    if target.emulated and (target.portable or vocabulary > 10_000):
        pytest.skip("slow to emulate, and the same code")
    rows, pick = 32, random.Random(2)
    rig = Rig(target, limits=StepLimits(rows, 64, 64, LENGTH))
    logits = rig.random(rows, vocabulary, scale=3)
    samplings = [random_sampling(pick, vocabulary) for _ in range(rows - 8)]
    samplings += [Sampling(temperature=9, top_k=50, top_p=0.9, seed=seed) for seed in range(8)]  # Some with under 50.
    admissions = [Admission(slot, [1] * LENGTH, PROMPT, samplings[slot], constrained=True) for slot in range(rows)]
    free = sample_on_both(rig, admissions, logits, token_limit, softcap=20)[1].copy()

    allowed = np.zeros((rows, 32 * mask_words(token_limit)), dtype=bool)
    for place, mask in enumerate(allowed):
        mask[pick.sample(range(token_limit), (1, 5, 20, 2000)[place % 4])] = True
    bits = torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little").view(np.int32))
    places = torch.tensor([-1 if row % 7 == 3 else rows - 1 - row for row in range(rows)], dtype=torch.int32)
    got, want = sample_on_both(rig, admissions, logits, token_limit, softcap=20, masks=Masks(places, bits))
    for row, (place, token) in enumerate(zip(places.tolist(), got["id"], strict=True)):
        assert allowed[place, token] if place >= 0 else token == free["id"][row]
    assert got["top"]["id"].tolist() == free["top"]["id"].tolist()
    np.testing.assert_allclose(got["logprob"], want["logprob"], atol=1e-4)


@pytest.mark.covers("sync_tokens")
def test_only_constrained_slots_take_the_results(target):
    rig = Rig(target, limits=StepLimits(40, 64, 64, LENGTH))
    admissions = [Admission(slot, [1] * LENGTH, PROMPT, Sampling(), constrained=slot % 2 == 0) for slot in range(35)]
    begin(rig, admissions, rig.random(40, 8), 8)
    for backend in (rig.cuda, rig.reference):
        backend.state.results[:, 0] = torch.arange(64) - 1
        backend.sampler.sync_tokens(40)
        want = [1 if slot % 2 else max(slot - 1, 0) for slot in range(35)] + [0] * 5
        assert backend.state.history[:, LENGTH - 1].tolist() == want


@pytest.mark.covers("sample_token")
def test_a_row_that_is_not_finite_fails_alone(target):
    rig = Rig(target, limits=StepLimits(4, 64, 64, LENGTH))
    logits = rig.random(4, 3000)
    logits[0], logits[1, 2999], logits[2, 5] = torch.nan, torch.nan, torch.inf
    sampling = Sampling(temperature=1, top_p=0.5, top_k=9, logprobs=2)
    got, _ = sample_on_both(rig, [Admission(slot, [1] * LENGTH, PROMPT, sampling) for slot in range(4)], logits, 3000)
    assert got["id"][:3].tolist() == [-1, -1, -1] and got["id"][3] >= 0


def test_a_draft_token_comes_with_its_alternate_and_their_gap(target):
    rig, pick = Rig(target, limits=StepLimits(12, 64, 64, LENGTH)), random.Random(0)
    logits = rig.random(12, 1500, scale=3)
    logits[::2, 512:] -= 9  # Then both are in one vocabulary chunk.
    admissions = [Admission(slot, [1] * LENGTH, PROMPT, random_sampling(pick, 1500)) for slot in range(12)]
    sample_on_both(rig, admissions, logits, 1490, purpose=Purpose.DRAFT)
    state = rig.reference.state
    assert (state.alternates.sum(1) != state.history[:, LENGTH - 1]).all() and state.alternates.any()
    assert (state.gaps.sum(1) > 0).sum() > 9


def test_the_runner_and_the_kernels_list_the_same_top_k():
    """If the kernels listed fewer, top-p would weigh the wrong tokens."""
    assert constant("LISTED_TOP_K") == LISTED_TOP_K


def sample_in_shards(rig, backend, admissions, logits, cuts, token_limit, softcap, purpose, before=lambda rank: None):
    """Each rank runs once for each exchange and once more, on what all have sent so far. Returns the bytes sent."""
    sent, ranks = {}, len(cuts) - 1
    rig.reference.sampler.reserve(logits.shape[1], ranks)
    for finished in range(3):
        for rank, (start, stop) in enumerate(pairwise(cuts)):
            exchanges = iter(range(2))

            def all_gather(part, parts, rank=rank, exchanges=exchanges, finished=finished):
                rig.settle()
                sent[exchange := next(exchanges), rank] = part.clone()
                if exchange >= finished:
                    raise StopIteration
                parts.copy_(torch.stack([sent[exchange, each] for each in range(ranks)]))

            ours = begin(rig, admissions, logits, token_limit)
            backend.state.results.zero_()
            before(rank)
            shard = LogitsShard(
                (ours if backend is rig.cuda else logits.clone())[:, start:stop], start, ranks, all_gather
            )
            with suppress(StopIteration):
                backend.sampler.sample_shard(shard, token_limit, softcap, purpose)
            if finished == 2:
                break  # Rank 0 stands for all.
    return sent[0, 0].nbytes + sent[1, 0].nbytes


@pytest.mark.parametrize("purpose", [Purpose.PLAIN, Purpose.DRAFT], ids=lambda purpose: purpose.name)
@pytest.mark.parametrize(
    ("cuts", "token_limit"),
    [((0, 1152, 2304, 2900), 2200), ((0, 8, 13), 13), (tuple(range(0, 128_257, 16_032)), 128_256)],
    ids=["uneven", "tiny", "llama"],
)
@pytest.mark.covers("shortlist_tokens", "tally_finalists", "global_argmax", token_limit=2200)
def test_two_small_exchanges_give_the_draw_of_the_whole_logits(target, cuts, token_limit, purpose):
    if target.emulated and (target.portable or token_limit > 10_000):
        pytest.skip("slow to emulate, and the same code")
    rows, vocabulary, pick = 20, cuts[-1], random.Random(1)
    rig = Rig(target, limits=StepLimits(rows, 64, 64, LENGTH))
    logits = rig.random(rows, vocabulary) * torch.linspace(0.2, 4, rows)[:, None]
    logits[::3], logits[5, -3] = logits[::3].round(), torch.nan
    samplings = [random_sampling(pick, vocabulary) for _ in range(rows - 6)]
    samplings += [Sampling(temperature=1, top_p=0.3, top_k=k, seed=k) for k in (0, 20, LISTED_TOP_K)]
    samplings += [Sampling(temperature=2, top_k=k, seed=k) for k in (5, 60, 400)]
    samplings = [replace(each, top_p=1) if each.top_k == 700 else each for each in samplings]
    likely = [row.nan_to_num().topk(9).indices.tolist() for row in logits]
    admissions = [
        Admission(slot, pick.choices(likely[slot], k=LENGTH), PROMPT, each, score=slot == 7 and not purpose)
        for slot, each in enumerate(samplings)
    ]
    want = sample_on_both(rig, admissions, logits, token_limit, 20, purpose)[1].copy()
    history, alternates, gaps = (
        getattr(rig.reference.state, name).clone() for name in ("history", "alternates", "gaps")
    )
    for backend in (rig.cuda, rig.reference):
        rig.reference.state.alternates.zero_(), rig.reference.state.gaps.zero_()
        sent = sample_in_shards(rig, backend, admissions, logits, cuts, token_limit, 20, purpose)
        assert backend is rig.reference or sent < 2500 * rows
        assert torch.equal(backend.state.history.cpu(), history)
        assert torch.equal(backend.state.alternates.cpu(), alternates)
        torch.testing.assert_close(backend.state.gaps.cpu(), gaps, atol=1e-3, rtol=1e-4)
        got, finite = backend.state.results[:rows].cpu().numpy().view(RESULT)[:, 0], want["id"] >= 0
        assert got["id"].tolist() == want["id"].tolist() and not got["diverged"].any()
        assert got["top"]["id"][finite].tolist() == want["top"]["id"][finite].tolist()
        np.testing.assert_allclose(got["logprob"][finite], want["logprob"][finite], atol=1e-4)
        np.testing.assert_allclose(got["top"]["logprob"][finite], want["top"]["logprob"][finite], atol=1e-4)


@pytest.mark.covers("global_argmax")
def test_ranks_that_hold_different_tokens_are_noticed(target):
    rig = Rig(target, limits=StepLimits(3, 64, 64, LENGTH))
    admissions = [Admission(slot, [1] * LENGTH, PROMPT, Sampling()) for slot in range(3)]
    for backend in (rig.cuda, rig.reference):

        def differ(rank, backend=backend):
            backend.state.tokens[2, ID] += rank

        sample_in_shards(rig, backend, admissions, rig.random(3, 32), (0, 16, 32), 32, None, Purpose.PLAIN, differ)
        assert backend.state.results[0].cpu().numpy().view(RESULT)["diverged"] == 1
