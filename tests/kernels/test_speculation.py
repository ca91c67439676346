"""When a draft stops guessing, where its second guesses go, and what a round keeps."""

import random
from functools import partial

import pytest
import torch

from oarlock.core.plan import CONTINUE, NOT_DRAFTED, REJECTED, StepLimits
from oarlock.kernels.state import ALTERNATES, ID, IS_ALTERNATE, POSITION, SLOT_INDEX, Carry, Purpose, StepShape
from tests.kernels.rig import Rig

SURE, LENGTH = 50.0, 13
DRAFT, VERIFY = StepShape(4, True, purpose=Purpose.DRAFT), StepShape(32, purpose=Purpose.VERIFY)


def guess_on_both(rig, gaps, floor, width=8):
    """A row for each list of gaps, with room for so many guesses. Returns the tokens that are to be checked."""
    state = rig.reference.state
    state.history[:], state.alternates[:] = torch.arange(state.history.shape[1]), 1000
    state.segment_count[0], state.confidence_floor[0] = len(gaps), floor
    for slot, ours in enumerate(gaps):
        count = min(width, 1 + 2 * len(ours))
        state.segments[slot] = torch.tensor([slot, CONTINUE, count, count, slot * width, slot * width, len(ours)])
        state.lengths[slot] = LENGTH
        state.gaps[slot, (LENGTH + 1 + torch.arange(len(ours))) % ALTERNATES] = torch.tensor(ours)
    rig.cuda.state.words.copy_(state.words)
    rig.settle()
    for backend in (rig.reference, rig.cuda):
        work = partial(backend.speculation.draft_loop, partial(backend.ops.begin_step, DRAFT))
        with rig.buffers.on(rig.buffers.compute_stream):
            (backend.graphs.capture(work) if backend.state.words.is_cuda else work)()
    rig.settle()
    assert int(rig.cuda.state.drafted) == int(state.drafted)
    rig.begin_step(VERIFY)
    assert torch.equal(rig.cuda.state.tokens[:32].cpu(), state.tokens[:32])
    assert torch.equal(rig.cuda.state.logit_tokens.cpu(), state.logit_tokens)
    return state.tokens[:32]


def accept_on_both(rig, drawn):
    """Returns the results' tokens."""
    ours, state = rig.cuda.state, rig.reference.state
    for backend in (rig.reference, rig.cuda):
        backend.state.results[: len(drawn), 0] = torch.tensor(drawn)
        backend.speculation.accept()
    for part in ("results", "history", "lengths", "drafted"):
        assert torch.equal(getattr(ours, part).cpu(), getattr(state, part)), part
    torch.testing.assert_close(ours.log_errors.cpu(), state.log_errors)
    return state.results[: len(drawn), 0].tolist()


@pytest.mark.parametrize(
    ("gaps", "floor", "guesses"),
    [
        ([[SURE] * 7], 0.7, 7),
        ([[SURE, SURE, 0.1, SURE, SURE]], 0.7, 3),
        ([[0.8] * 7], 0.7, 3),  # No one of them is unsure enough.
        ([[0.0] * 4], 0, 4),
        ([[SURE] * 5, [0.0, SURE, 0.0, SURE, SURE]], 0.7, 3),
        ([[SURE] * 5, []], 0.7, 1),  # Only half of the rows would gain.
    ],
)
def test_guessing_stops_at_the_floor(target, gaps, floor, guesses):
    rig = Rig(target)
    guess_on_both(rig, gaps, floor)
    assert int(rig.reference.state.drafted) == guesses


@pytest.mark.covers("continue_drafting", "accept_drafts")
def test_spare_tokens_go_to_the_least_sure_guesses(target):
    rig = Rig(target)
    tokens = guess_on_both(rig, [[3.0, 1.5, SURE, 2.0, 0.1, SURE, SURE]], 0.7)
    assert (tokens[:8, POSITION] - LENGTH).tolist() == [0, 1, 2, 3, 4, 5, 5, 2]
    assert tokens[:8, IS_ALTERNATE].tolist() == [0] * 6 + [1] * 2
    # The second token is the second guess, after which the model draws 77.
    kept = accept_on_both(rig, [LENGTH + 1, 1000, 1, 1, 1, 1, 1, 77])
    assert kept == [LENGTH + 1, 1000, 77, REJECTED, REJECTED, REJECTED, NOT_DRAFTED, NOT_DRAFTED]
    assert int(rig.reference.state.lengths[0]) == LENGTH + 3


@pytest.mark.covers("accept_drafts")
def test_where_no_alternates_are_allowed_padding_is_not_taken_for_a_draft_token(target):
    rig = Rig(target)
    rig.reference.state.spare_rows[0] = -1
    tokens = guess_on_both(rig, [[0.1, SURE, SURE]], 0.7)
    assert tokens[:4, SLOT_INDEX].tolist() == [0, 0, -1, -1]
    assert accept_on_both(rig, [LENGTH + 1, 0, 0, 0]) == [LENGTH + 1, 0, NOT_DRAFTED, NOT_DRAFTED]


@pytest.mark.parametrize(("gap", "first_drawn", "sign"), [(SURE, 5, 1), (0.0, LENGTH + 1, -1)])
def test_a_sure_miss_raises_the_doubt_and_an_unsure_hit_lowers_it(target, gap, first_drawn, sign):
    rig = Rig(target)
    guess_on_both(rig, [[gap]], 0.7)
    accept_on_both(rig, [first_drawn, 5, 5])
    assert rig.reference.state.log_errors[0].sign() == sign


def test_random_rounds_match_reference(target):
    rig, pick = Rig(target), random.Random(0)
    for _ in range(40):
        choices = [0.0, 0.3, 1.0, 1.0, 2.5, SURE, torch.inf]
        gaps = [pick.choices(choices, k=pick.randrange(8)) for _ in range(pick.randint(1, 4))]
        tokens = guess_on_both(rig, gaps, pick.choice([0, 0.21, 0.43, 0.67]))
        next_ids = (tokens[:, ID] + 1).where(tokens[:, SLOT_INDEX] >= 0, 1000).tolist()
        accept_on_both(rig, [pick.choice([right, right, right, 1000, 7]) for right in next_ids])


@pytest.mark.covers("ngram_lookup")
def test_ngram_lookup_matches_reference(target):
    rig = Rig(target, limits=StepLimits(8, 256, 64, 2600))
    state, lengths = rig.reference.state, [1, 2, 40, 1025, 2500, 30]
    state.history.random_(3, generator=rig.generator)
    state.history[5] = torch.arange(state.history.shape[1])  # Nothing matches.
    state.segment_count[0] = len(lengths)
    for slot, length in enumerate(lengths):
        state.lengths[slot] = length
        state.segments[slot] = torch.tensor([slot, CONTINUE, 5, 5, 5 * slot, 5 * slot, 4])
    rig.cuda.state.words.copy_(state.words)
    before = state.history.clone()
    for backend in (rig.cuda, rig.reference):
        backend.speculation.ngram_lookup()
    assert torch.equal(rig.cuda.state.history.cpu(), state.history) and not torch.equal(state.history, before)


@pytest.mark.covers("carry_hidden", "copy_rows")
def test_a_heads_tokens_and_hidden_states_move_as_in_the_reference(target):
    rig = Rig(target)
    state, width = rig.reference.state, 2056
    state.history[:] = torch.randint(1000, state.history.shape, generator=rig.generator)
    state.segment_count[0], state.lengths[:] = 2, LENGTH
    state.segments[:2] = torch.tensor([[5, CONTINUE, 3, 3, 0, 0, 2], [1, CONTINUE, 2, 2, 3, 3, 1]])
    carried = rig.random(8, width)
    our_carried, of_head = rig.ours(carried), DRAFT._replace(of_head=True)
    for shape, carry in ((StepShape(8), Carry.AFTER_STEP), (of_head, Carry.LOAD), (of_head, Carry.SAVE)):
        rig.begin_step(shape)
        rows = rig.random(shape.tokens, width)
        ours, joined = rig.ours(rows), rig.poisoned(shape.tokens, 2 * width)
        rig.reference.speculation.carry_hidden(rows, carried, carry)
        rig.cuda.speculation.carry_hidden(ours, our_carried, carry)
        rig.cuda.ops.copy_rows(ours, joined[:, width:])
        rig.settle()
        assert torch.equal(joined[:, width:].cpu().float(), rows) and joined[:, :width].isnan().all()
        assert torch.equal(our_carried.cpu().float(), carried)
        assert torch.equal(rig.cuda.state.words.cpu(), state.words)
