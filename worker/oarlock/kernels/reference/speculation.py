"""Drafts by n-gram lookup, and accepts the draft tokens that a verify step agrees with."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from oarlock.core.plan import LONGEST_MATCH, NOT_DRAFTED, REJECTED
from oarlock.kernels.operands import KvPages
from oarlock.kernels.reference import rejection
from oarlock.kernels.reference.steps import segments
from oarlock.kernels.state import ID, IS_ALTERNATE, KV_INDEX, POSITION, SLOT_INDEX, Carry, DeviceState


class ReferenceSpeculation:
    def __init__(self, state: DeviceState) -> None:
        self._state = state
        self._pool: Sequence[KvPages] = ()

    def bind_kv_cache(self, pool: Sequence[KvPages]) -> None:
        self._pool = pool

    def ngram_lookup(self) -> None:
        _ngram_lookup(self._state)

    def draft_loop(self, draft_step: Callable[[], None]) -> None:
        draft_step()
        while rejection.is_confident(self._state):
            draft_step()

    def carry_hidden(self, rows: Tensor, carried: Tensor, carry: Carry) -> None:
        state = self._state
        tokens = state.tokens[: len(rows)]
        (real,) = (tokens[:, SLOT_INDEX] >= 0).nonzero(as_tuple=True)
        slots, following = tokens[real, SLOT_INDEX], tokens[real, POSITION] + 1
        if carry is Carry.LOAD:
            rows.zero_()[real] = carried[slots]
        elif carry is Carry.SAVE:
            carried[slots] = rows[real]
        else:
            last = following == state.lengths[slots]
            carried[slots[last]], tokens[real, ID] = rows[real[last]], state.history[slots, following]

    def accept(self) -> None:
        _accept(self._state, self._pool)


def _ngram_lookup(state: DeviceState) -> None:
    for slot, *_, drafts in segments(state):
        history, last = state.history[slot], int(state.lengths[slot])
        ends, best = torch.arange(last), last - 1
        for back in range(LONGEST_MATCH):
            ends = ends[ends >= back]
            if not len(ends := ends[history[ends - back] == history[last - back]]):
                break
            best = int(ends[-1])
        for ahead in range(1, drafts + 1):
            history[last + ahead] = history[best + ahead]


def _accept(state: DeviceState, pool: Sequence[KvPages]) -> None:
    for slot, _, count, _, first_token, first_logits, drafts in segments(state):
        tokens, results = state.tokens[first_token : first_token + count].tolist(), state.results[first_logits:]
        drawn, start = results[:count, 0].tolist(), tokens[0][POSITION]
        made = next((i for i in range(drafts) if tokens[i + 1][IS_ALTERNATE] or tokens[i + 1][SLOT_INDEX] < 0), drafts)
        accepted = next((i for i in range(made) if drawn[i] != tokens[i + 1][ID]), made)
        if state.confidence_floor > 0:
            rejection.calibrate(state, slot, start + 1, made, accepted)
        for index, token in enumerate(tokens):
            if token[IS_ALTERNATE] and token[POSITION] == start + accepted + 1 and token[ID] == drawn[accepted]:
                accepted += 1
                state.history[slot, start + accepted], results[accepted] = token[ID], results[index]
                for pages in pool:
                    page, row = pages.places(torch.tensor([tokens[accepted][KV_INDEX], token[KV_INDEX]]))
                    for part in pages[:2]:
                        part[:, page[0], row[0]] = part[:, page[1], row[1]]
                break
        state.history[slot, start + accepted + 1] = results[accepted, 0].clamp(min=0)
        results[accepted + 1 : made + 1, 0] = REJECTED
        results[made + 1 : drafts + 1, 0] = NOT_DRAFTED
        state.lengths[slot] = start + accepted + 1
        state.drafted[0] = 0
