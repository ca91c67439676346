"""Which sequences run: they move from the queue into a slot, and back when they are preempted."""

from oarlock.core.plan import NO_ADAPTER, Admission, StepPlan
from oarlock.scheduler.adapter_slots import AdapterSlots
from oarlock.scheduler.budget import PrefillBudget
from oarlock.scheduler.cache.manager import CacheManager
from oarlock.scheduler.queue import FairQueue
from oarlock.scheduler.sequence import NO_SLOT, Sequence


class Admitter:
    def __init__(self, slots: int, cache: CacheManager, adapter_slots: int, long_rope_after: int | None) -> None:
        self.running: list[Sequence] = []  # In order of admission.
        self.waiting = FairQueue()
        self.prefilling: Sequence | None = None  # The youngest running one, until its last chunk is planned.
        self.planned_steps = self.committed_steps = 0
        self._cache = cache
        self._free_slots = list(reversed(range(slots)))
        self._adapter_slots = AdapterSlots(adapter_slots)
        self._long_rope_after = long_rope_after

    def admit(self, plan: StepPlan, budget: PrefillBudget) -> Sequence | None:
        """Starts the head of the queue if it can get a segment. Passing over it would starve long prompts."""
        sequence = self.waiting.head()
        if not sequence or self._lacks_room(sequence) or sequence.resume_after > self.committed_steps:
            return None
        adapter = sequence.request.adapter
        if adapter is not None and not self._adapter_slots.has_room(adapter, self._adapters_in_use()):
            return None
        if self._long_rope_after:
            sequence.choose_rope(self._long_rope_after)
        hits = self._cache.match(sequence)
        if not budget.fit(hits[0].tokens, sequence.request.score):
            return None
        if not self._cache.admit(sequence, hits, self._free_slots[-1], len(self.running), plan):
            return None
        self._free_slots.pop()
        sequence.planned = sequence.cached_tokens = hits[0].tokens
        plan.admissions.append(self._admission(sequence, plan))
        self.waiting.start(sequence)
        self.running.append(sequence)
        return sequence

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
        sequence.resume_after = self.planned_steps  # Steps in flight may still add to its tokens.
        self.waiting.add(sequence, resumed=True)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot == NO_SLOT:
            self.waiting.remove(sequence)
        else:
            self._stop(sequence)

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
        )

    def _adapters_in_use(self) -> set[int]:
        return {sequence.request.adapter for sequence in self.running if sequence.request.adapter is not None}

    def _stop(self, sequence: Sequence) -> None:
        self._cache.release(sequence)
        self._free_slots.append(sequence.slot)
        self.running.remove(sequence)
        self.waiting.stop(sequence)
        sequence.slot = NO_SLOT
        if sequence is self.prefilling:
            self.prefilling = None
