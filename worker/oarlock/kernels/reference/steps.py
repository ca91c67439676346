"""Turns rows into tokens, and begins and ends a round of speculation."""

from collections.abc import Sequence

import torch

from oarlock.core.plan import DROPPED, LONGEST_MATCH, NO_ADAPTER, UNMADE
from oarlock.kernels.operands import KvPages
from oarlock.kernels.reference import rejection
from oarlock.kernels.reference.attention import pool_indices
from oarlock.kernels.state import (
    ASIDE,
    ID,
    KV_INDEX,
    POSITION,
    SECOND_GUESSES,
    SLOT,
    DeviceState,
    Purpose,
    StepShape,
)


def _rows(state: DeviceState) -> list[list[int]]:
    return [row.tolist() for row in state.rows[: int(state.row_count)]]


def begin_step(state: DeviceState, shape: StepShape) -> None:
    state.tokens[: shape.tokens] = torch.tensor([0, -1, 0, -1, 0, NO_ADAPTER, 0, 0])
    state.logit_tokens[:] = -1
    guessed = int(state.guessed)
    for index, (slot, start, count, logits, first_token, first_logits, guesses) in enumerate(_rows(state)):
        start = int(state.lengths[slot]) if start < 0 else start
        if shape.purpose is Purpose.GUESS:
            if guessed >= guesses:
                continue
            count, logits = 1 if shape.decoding else 2, 1
            start, first_token, first_logits = start + guessed + 1 - count, index * count, (index + 1) * count - 1
        elif shape.purpose is Purpose.VERIFY and guessed:
            guesses = min(guesses, guessed)
            count = logits = min(count, 1 + 2 * guesses)
        offsets = torch.arange(count)
        aside = offsets > (guesses if shape.purpose is Purpose.VERIFY else count)
        positions, settings = start + offsets, state.slots[slot].numpy().view(SLOT)[0]
        least_sure = start + 1 + rejection.gaps(state, slot, start + 1, guesses).argsort(stable=True)
        positions[aside] = least_sure[: int(aside.sum())]
        end = first_token + count
        words = (
            state.second_guesses[slot, positions % SECOND_GUESSES].where(aside, state.history[slot, positions]),
            slot,
            positions,
            (state.spare_rows + first_token + offsets).where(aside, pool_indices(state, slot, positions)),
            positions + int(settings["angle_offset"]),
            int(settings["adapter"]),
            (offsets == count - 1) & shape.tiled,
            aside,
        )
        for column, word in enumerate(words):
            state.tokens[first_token:end, column] = word
        state.logit_tokens[first_logits : first_logits + logits] = torch.arange(end - logits, end)
        if shape.purpose is Purpose.PLAIN:
            state.lengths[slot] = start + count
    state.guessed += shape.purpose is Purpose.GUESS


def look_up(state: DeviceState) -> None:
    for slot, *_, guesses in _rows(state):
        history, last = state.history[slot], int(state.lengths[slot])
        ends, best = torch.arange(last), last - 1
        for back in range(LONGEST_MATCH):
            ends = ends[ends >= back]
            if not len(ends := ends[history[ends - back] == history[last - back]]):
                break
            best = int(ends[-1])
        for ahead in range(1, guesses + 1):
            history[last + ahead] = history[best + ahead]


def accept(state: DeviceState, pool: Sequence[KvPages]) -> None:
    for slot, _, count, _, first_token, first_logits, guesses in _rows(state):
        tokens, results = state.tokens[first_token : first_token + count].tolist(), state.results[first_logits:]
        drawn, start = results[:count, 0].tolist(), tokens[0][POSITION]
        made = next((i for i in range(guesses) if tokens[i + 1][ASIDE]), guesses)
        right = next((i for i in range(made) if drawn[i] != tokens[i + 1][ID]), made)
        if state.confidence_floor > 0:
            rejection.calibrate(state, slot, start + 1, made, right)
        for index, token in enumerate(tokens):
            if token[ASIDE] and token[POSITION] == start + right + 1 and token[ID] == drawn[right]:
                right += 1
                state.history[slot, start + right], results[right] = token[ID], results[index]
                for part in (part for pages in pool for part in pages):
                    part[:, tokens[right][KV_INDEX]] = part[:, token[KV_INDEX]]
                break
        state.history[slot, start + right + 1] = results[right, 0].clamp(min=0)
        results[right + 1 : made + 1, 0] = DROPPED
        results[made + 1 : guesses + 1, 0] = UNMADE
        state.lengths[slot] = start + right + 1
        state.guessed[0] = 0
