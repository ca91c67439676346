"""Keeps each slot's tokens, sampling settings and page table on the device."""

from collections.abc import Sequence

import numpy as np

from oarlock.core.plan import NO_ADAPTER, STATE_TABLE, Admission, PageGrant, Rewind, StepPlan
from oarlock.core.requests import GREEDY_BELOW
from oarlock.kernels.limits import LISTED_TOP_K
from oarlock.kernels.state import BIAS, SLOT, DeviceState
from oarlock.runner.uploads import Uploads


class Slots:
    def __init__(self, state: DeviceState, uploads: Uploads, token_limit: int) -> None:
        self._state = state
        self._uploads = uploads
        self._token_limit = token_limit
        self.adapted: set[int] = set()  # The slots that have an adapter.
        self.constrained: set[int] = set()
        self.need_logits: set[int] = set()  # Those for which the ranks must gather whole logits.
        self.top_logprobs: dict[int, int] = {}  # Of the slots that list any.

    def admit(self, admission: Admission) -> None:
        state, slot, sampling = self._state, admission.slot, admission.sampling
        listed = min(sampling.logprobs or 0, self._token_limit)
        derived = {
            "temperature": 0 if sampling.temperature < GREEDY_BELOW else sampling.temperature,
            "top_k": sampling.top_k if sampling.top_k < self._token_limit else 0,
            "top_logprobs": listed,
            "score": admission.score,
            "prompt_tokens": admission.prompt_tokens,
            "bias_count": len(sampling.logit_bias),
            "early_stop_count": len(sampling.early_stop_ids),
            "angle_offset": state.limits.max_context if admission.long_rope else 0,
            "adapter": admission.adapter,
            "constrained": admission.constrained,
        }
        record = tuple(derived[name] if name in derived else getattr(sampling, name) for name in SLOT.names or ())
        biases = [*sampling.logit_bias.items(), *((token, 0) for token in sampling.early_stop_ids)]
        for part, values in (
            (state.history, np.array(admission.token_ids, dtype=np.int32)),
            (state.slots, np.array([record], dtype=SLOT)),
            (state.biases, np.array(biases, dtype=BIAS)),
        ):
            if values.nbytes > 4 * part.stride(0):
                raise ValueError(f"{len(values)} entries of {values.dtype} do not fit in a slot")
            self._uploads.put(part, slot * part.stride(0), values.view(np.int32))
        (self.adapted.discard if admission.adapter == NO_ADAPTER else self.adapted.add)(slot)
        unlisted = derived["temperature"] and sampling.top_p < 1 and derived["top_k"] > LISTED_TOP_K
        (self.need_logits.add if unlisted or admission.constrained else self.need_logits.discard)(slot)
        (self.constrained.add if admission.constrained else self.constrained.discard)(slot)
        self.top_logprobs.pop(slot, None)
        if listed:
            self.top_logprobs[slot] = listed

    def rewind(self, rewind: Rewind) -> None:
        self._uploads.put(self._state.lengths, rewind.slot, rewind.length)

    def grant(self, grants: Sequence[PageGrant]) -> None:
        tables, states = self._state.page_tables, self._state.state_table
        table_stride, slot_stride, _ = tables.stride()
        offsets: list[int] = []
        pages: list[int] = []
        for grant in grants:
            if grant.table == STATE_TABLE:
                self._uploads.put(states, grant.slot * states.stride(0) + grant.index, grant.pages)
                continue
            first = grant.table * table_stride + grant.slot * slot_stride + grant.index
            offsets += range(first, first + len(grant.pages))
            pages += grant.pages
        self._uploads.put_at(tables, offsets, pages)

    def mark_states(self, plan: StepPlan) -> None:
        """Tells recurrent layers where new slots begin, and where to write snapshots."""
        state, uploads = self._state, self._uploads
        origins = {each.slot: each.origin for each in plan.admissions}
        uploads.put_at(state.origins, origins.keys(), origins.values())
        positions = dict.fromkeys(origins, -1) | {each.slot: each.position for each in plan.snapshots}
        uploads.put_at(state.snapshot_at, positions.keys(), positions.values())
        column = state.limits.layout.state_pages
        self.grant([PageGrant(each.slot, column, each.pages, STATE_TABLE) for each in plan.snapshots])
