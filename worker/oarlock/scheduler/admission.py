"""Which sequences run: they move from the queue into a slot, and back when they are preempted."""

import math
from collections.abc import Iterator

from oarlock.core.plan import NO_ADAPTER, Admission, StepPlan
from oarlock.scheduler.adapter_slots import AdapterSlots
from oarlock.scheduler.budget import PrefillBudget
from oarlock.scheduler.cache.manager import CacheManager
from oarlock.scheduler.queue import FairQueue
from oarlock.scheduler.sequence import NO_SLOT, Sequence
from oarlock.scheduler.step import Step

_SEARCHED = 64  # How far into the queue to look for short prompts.


class Admitter:
    def __init__(self, slots: int, cache: CacheManager, adapter_slots: int, long_rope_after: int | None) -> None:
        self.running: list[Sequence] = []  # In order of admission,
        self.prefilling: list[Sequence] = []  # as are those of them whose last chunk is still to be planned.
        self.waiting = FairQueue()
        # Out of the queue until another sequence, which computes a prefix of theirs, has passed a position.
        self.followers: dict[Sequence, tuple[Sequence, int]] = {}
        self.planned_steps = self.committed_steps = self.preemptions = 0
        self.started: list[int] = []  # The requests that got their first slot, until someone takes this list.
        self._cache = cache
        self._free_slots = list(reversed(range(slots)))
        self._adapter_slots = AdapterSlots(adapter_slots)
        self._long_rope_after = long_rope_after

    def admit(self, plan: StepPlan, step: Step, budget: PrefillBudget) -> Sequence | None:
        """Starts the head of the queue if it can get a segment. Passing over it would starve long prompts."""
        while sequence := self.waiting.head():
            if self._try(sequence, plan, step, budget):
                return sequence
            if sequence not in self.followers:
                break
        return None

    def admit_short(self, plan: StepPlan, step: Step, budget: PrefillBudget, most: float) -> Iterator[Sequence]:
        """Starts those near the head of the queue whose prefill takes at most so long."""
        for sequence in self.waiting.first(_SEARCHED):
            if self._try(sequence, plan, step, budget, most):
                yield sequence
            elif self._lacks_room(sequence):
                return

    def end_prefill(self, sequence: Sequence) -> None:
        self.prefilling.remove(sequence)
        sequence.prefilling = False

    def wake_followers(self) -> None:
        for sequence, (leader, position) in list(self.followers.items()):
            if leader.planned > position or not leader.prefilling:
                del self.followers[sequence]
                self.waiting.put_back(sequence)

    def grow(self, sequence: Sequence, end: int, plan: StepPlan) -> bool:
        """Preempts the youngest sequences until this one has room up to `end`, or is itself preempted."""
        while not self._cache.reserve(sequence, end, plan):
            youngest = self.running[-1]
            self.preempt(youngest)
            if youngest is sequence:
                return False
        return True

    def rebalance(self) -> None:
        """Preempts the heaviest client's youngest sequence, if a lighter client waits for a slot or for pages."""
        head = self.waiting.head()
        if head and self._lacks_room(head) and (client := self.waiting.client_to_yield_to(head)) is not None:
            self.preempt(next(each for each in reversed(self.running) if each.request.client == client))

    def preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.preemptions += 1
        sequence.resume_after = self.planned_steps  # Steps in flight may still add to its tokens.
        self.waiting.add(sequence, resumed=True)

    def remove(self, sequence: Sequence, finite: bool) -> None:
        if sequence.slot != NO_SLOT:
            self._stop(sequence, finite)
        elif not self.followers.pop(sequence, None):
            self.waiting.remove(sequence)

    def _try(
        self, sequence: Sequence, plan: StepPlan, step: Step, budget: PrefillBudget, most: float = math.inf
    ) -> bool:
        """Starts a waiting sequence, makes it a follower, or leaves it."""
        if self._lacks_room(sequence) or sequence.resume_after > self.committed_steps:
            return False
        adapter = sequence.request.adapter
        if adapter is not None and not self._adapter_slots.has_room(adapter, self._adapters_in_use()):
            return False
        if self._long_rope_after:
            sequence.choose_rope(self._long_rope_after)
        match = self._cache.match(sequence)
        if leader := self._cache.under_way(sequence, match, [*self.prefilling, *(each for each, _ in step.chunks)]):
            self.waiting.remove(sequence)
            self.followers[sequence] = leader
            return False
        if budget.cost(match.tokens, sequence.prefill_end) > most or not budget.fit(
            match.tokens, sequence.request.score
        ):
            return False
        if not self._cache.admit(sequence, match, self._free_slots[-1], len(self.running), plan):
            return False
        self._free_slots.pop()
        if not sequence.resume_after:
            self.started.append(sequence.request.id)
        plan.admissions.append(self._admission(sequence, plan))
        self.waiting.start(sequence)
        self.running.append(sequence)
        self.prefilling.append(sequence)
        return True

    def _lacks_room(self, sequence: Sequence) -> bool:
        return not self._free_slots or sequence is self._cache.refused

    def _admission(self, sequence: Sequence, plan: StepPlan) -> Admission:
        request, adapter_slot = sequence.request, NO_ADAPTER
        if request.adapter is not None:
            adapter_slot = self._adapter_slots.claim(request.adapter, self._adapters_in_use(), plan)
        return Admission(
            sequence.slot,
            sequence.tokens.copy(),
            sequence.prompt_tokens,
            request.sampling,
            request.score,
            adapter_slot,
            sequence.long_rope,
            constrained=bool(sequence.pace),
            origin=sequence.planned,
        )

    def _adapters_in_use(self) -> set[int]:
        return {sequence.request.adapter for sequence in self.running if sequence.request.adapter is not None}

    def _stop(self, sequence: Sequence, finite: bool = True) -> None:
        self._cache.release(sequence, finite)
        self._free_slots.append(sequence.slot)
        self.running.remove(sequence)
        self.waiting.stop(sequence)
        sequence.slot = NO_SLOT
        if sequence.prefilling:
            self.end_prefill(sequence)
