"""Records the logits of a head's draft passes, and compares them with those of another implementation."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace

from oarlock.core.requests import Request, Sampling
from oarlock.core.speculation import HEAD, Costs
from oarlock.kernels.state import POSITION, SLOT_INDEX, Purpose
from oarlock.scheduler.speculation.policy import Speculator
from tests.runner.test_runner import prompts

# So few tokens are likely that a random head is often right, and often wrong.
FEW_TOKENS = Sampling(temperature=4, seed=1, logit_bias=dict.fromkeys((6, 12, 18), 100.0), logprobs=0)
ALWAYS = {"speculation": "always", "step_tokens": 32, "max_streams": 2}
_STORED = Path(__file__).with_name("draft_logits.json")
COSTS = Costs({2: 1}, {32: 1}, 0, (replace(HEAD, stops_early=False),))


class Draft(NamedTuple):
    tokens: list[int]  # All before the one that is drawn,
    computed: int  # of which the target has computed so many.
    logits: torch.Tensor  # Of this rank's ids,
    first_id: int  # from this one on.
    block: int  # The length of its segment in the verify step.


def record_drafts(rank):
    """Returns a list that grows as the rank runs. It must have captured no graph."""
    backend, drafts = rank.context.backend, []
    state, sampler = backend.state, backend.sampler

    def recording(sample, part):
        def record(given, token_limit, softcap, purpose):
            logits, first_id = part(given)
            blocks = dict(state.segments[: int(state.segment_count), [0, 2]].tolist())
            for row, index in enumerate(state.logit_tokens[: len(logits)].tolist()):
                if purpose is Purpose.DRAFT and index >= 0:
                    slot, position = state.tokens[index, [SLOT_INDEX, POSITION]].tolist()
                    tokens, computed = state.history[slot, : position + 1].tolist(), int(state.lengths[slot])
                    drafts.append(Draft(tokens, computed, logits[row].to("cpu", copy=True), first_id, blocks[slot]))
            sample(given, token_limit, softcap, purpose)

        return record

    sampler.sample = recording(sampler.sample, lambda logits: (logits, 0))
    sampler.sample_shard = recording(sampler.sample_shard, lambda shard: (shard.values, shard.first_id))
    return drafts


def start_recording(rank):
    """With no graphs, and with drafts that never stop early, since a random head is seldom sure."""
    rank.schedule(Speculator(COSTS, forced=True))
    return record_drafts(rank)


def run_awkward_requests(rank, new=10):
    """A chunked prompt, then its next turn beside one that parts from it just where a page ends."""
    drafts, (prompt,) = start_recording(rank), prompts(45)
    ((reply, _),) = rank.run(Request(0, prompt, new, FEW_TOKENS))
    parted = [*prompt[:32], prompt[32] ^ 1, *prompt[33:37]]
    later = [Request(1, [*prompt, *reply, 9], new, FEW_TOKENS), Request(2, parted, new, FEW_TOKENS)]
    origins, launch = [], rank.runner.launch
    rank.loop._launch = lambda plan: (origins.extend(each.origin for each in plan.admissions), launch(plan))
    rank.run(*later)
    verifier = rank.scheduler.verifier
    assert origins[0] >= 48 and 0 < verifier.accepted_tokens < verifier.draft_tokens
    assert max(len(each.tokens) - each.computed for each in drafts) > 1
    return drafts


def assert_as_stored(name, drafts):
    want = torch.tensor(json.loads(_STORED.read_text())[name])
    torch.testing.assert_close(torch.tensor(_summary(drafts)), want, atol=2e-4, rtol=0)


def store_if_asked(name, drafts, reference):
    """With OARLOCK_TEST_REWRITE set, keeps a few of a producer's logits for the tests that run without it."""
    if os.environ.get("OARLOCK_TEST_REWRITE"):
        theirs = [each._replace(logits=reference(each.tokens, each.computed, each.block)) for each in drafts]
        _STORED.write_text(json.dumps(json.loads(_STORED.read_text()) | {name: _summary(theirs)}) + "\n")


def _summary(drafts):
    """Of a spread of the draft positions: where each is, and one logit."""
    return [[len(each.tokens), each.computed, round(float(each.logits[12]), 5)] for each in drafts[::4]]


def assert_drafts_agree(drafts, reference, tolerance=2e-4):
    """`reference(tokens, computed, block)` gives logits, with minus infinity for a token that the head lacks."""
    assert drafts
    for tokens, computed, logits, first_id, block in drafts:
        want = reference(tokens, computed, block)[first_id : first_id + len(logits)]
        torch.testing.assert_close(logits.where(logits > -1e5, -torch.inf), want, atol=tolerance, rtol=0)
