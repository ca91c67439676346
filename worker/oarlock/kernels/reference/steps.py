"""Turns a step's segments into its tokens."""

import torch

from oarlock.core.plan import NO_ADAPTER
from oarlock.kernels.reference import rejection
from oarlock.kernels.reference.attention import kv_indices
from oarlock.kernels.state import (
    ALTERNATES,
    POSITION,
    SLOT,
    DeviceState,
    Purpose,
    StepShape,
)


def segments(state: DeviceState) -> list[list[int]]:
    return [segment.tolist() for segment in state.segments[: int(state.segment_count)]]


def begin_step(state: DeviceState, shape: StepShape) -> None:
    state.tokens[: shape.tokens] = torch.tensor([0, -1, 0, -1, 0, NO_ADAPTER, 0, 0])
    state.logit_tokens[:] = -1
    drafted, lag = int(state.drafted), int(shape.of_head)
    for index, (slot, start, count, logits, first_token, first_logits, drafts) in enumerate(segments(state)):
        start = int(state.lengths[slot]) + start + 1 if start < 0 else start
        if shape.purpose is Purpose.DRAFT:
            if drafted >= drafts:
                continue
            count, logits = 1 if shape.decoding else 2, 1
            start, first_token, first_logits = start + drafted + 1 - count, index * count, (index + 1) * count - 1
        elif shape.purpose is Purpose.VERIFY and drafted:
            drafts = min(drafts, drafted)
            count = logits = min(count, 1 + (1 if state.spare_rows < 0 else 2) * drafts)
        offsets = torch.arange(count)
        is_alternate = offsets > (drafts if shape.purpose is Purpose.VERIFY else count)
        positions, settings = start + offsets - lag, state.slots[slot].numpy().view(SLOT)[0]
        least_sure = start + 1 + rejection.gaps(state, slot, start + 1, drafts).argsort(stable=True)
        positions[is_alternate] = least_sure[: int(is_alternate.sum())]
        end, ids = first_token + count, state.history[slot, positions + lag]
        if masked := shape.mask_id >= 0:
            ids[1:] = shape.mask_id
        words: tuple[torch.Tensor | int, ...] = (
            state.alternates[slot, positions % ALTERNATES].where(is_alternate, ids),
            slot,
            positions,
            (state.spare_rows + first_token + offsets).where(is_alternate, kv_indices(state, slot, positions)),
            positions + int(settings["angle_offset"]),
            int(settings["adapter"]),
            (offsets == count - 1) & shape.prefill,
            is_alternate,
        )
        for column, word in enumerate(words):
            state.tokens[first_token:end, column] = word
        if lag:  # The sampler gets a copy at the token's own position, past the step's tokens.
            end += shape.tokens
            state.tokens[end - 1] = state.tokens[first_token]
            state.tokens[end - 1, POSITION] += lag
        # A masked token's row is for the token itself, so the sampler gets the one before.
        rows = slice(first_logits + masked, first_logits + logits)
        state.logit_tokens[rows] = torch.arange(end - logits, end - masked)
        if shape.purpose is Purpose.PLAIN:
            state.lengths[slot] = start + count
    state.drafted += shape.purpose is Purpose.DRAFT
