"""Continuous batching: each step decodes every running sequence, and spends what is left of its budget on prompts.

A step is planned before the one ahead of it is committed. The device runs plans in order, so a slot or page that the
host frees may go to the very next plan; what an earlier plan still computes for its old owner is dropped at commit.

A plan with constrained segments needs `masks.settle`, after the commit of the plan before it and before the next plan.
"""

from collections import deque

from oarlock.core.plan import CONTINUE, Segment, StepLimits, StepPlan, StepResult
from oarlock.core.requests import Output, Request
from oarlock.scheduler.admission import Admitter
from oarlock.scheduler.budget import PrefillBudget
from oarlock.scheduler.cache.manager import CacheManager
from oarlock.scheduler.masks import PendingMasks
from oarlock.scheduler.sequence import NO_SLOT, Sequence
from oarlock.scheduler.speculation.policy import Speculator
from oarlock.scheduler.speculation.verifier import Verifier
from oarlock.scheduler.step import Step


class Scheduler:
    def __init__(
        self,
        limits: StepLimits,
        cache: CacheManager,
        context_per_token: float,
        adapter_slots: int = 0,
        long_rope_after: int | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self.cache = cache
        self.masks = PendingMasks()
        self.verifier = Verifier(speculator, cache)
        self._admitter = Admitter(limits.slots, cache, adapter_slots, long_rope_after)
        self._limits = limits
        self._context_per_token = context_per_token
        self._decode_segments = [Segment(slot, CONTINUE, 1, 1) for slot in range(limits.slots)]
        self._sequences: dict[int, Sequence] = {}
        self._uncommitted: deque[Step] = deque()

    @property
    def idle(self) -> bool:
        return not self._sequences and not self._uncommitted

    @property
    def running(self) -> int:
        return len(self._admitter.running)

    def submit(self, request: Request) -> None:
        """A constrained request's first mask must be ready."""
        self._sequences[request.id] = sequence = Sequence(request)
        self._admitter.waiting.add(sequence, resumed=bool(request.output_ids))

    def cancel(self, request_id: int) -> None:
        if sequence := self._sequences.get(request_id):
            self._end(sequence)

    def note_mask(self, request_id: int, ready: bool) -> None:
        """Says whether the mask that follows the request's last committed token is ready."""
        if pace := self._sequences[request_id].pace:
            pace.ready = ready

    def plan(self) -> StepPlan | None:
        """The next step, or None if nothing can be launched until a commit, a mask or a new request."""
        admitter, plan, step = self._admitter, StepPlan([], [], []), Step([], [], set())
        admitter.rebalance()
        self._plan_decodes(plan, step)
        if admitter.prefilling or admitter.waiting.head():
            self._plan_prefill(plan, step)
        if not plan.segments:
            return None
        admitter.planned_steps += 1
        self._uncommitted.append(step)
        return plan if step.chunks else self.verifier.plan(plan, step)

    def commit(self, result: StepResult) -> list[Output]:
        """Takes the result of the oldest uncommitted plan."""
        step = self._uncommitted.popleft()
        self._admitter.committed_steps += 1
        outputs = self.verifier.commit(step, result) if step.choice else self._commit_decodes(step, result)
        if step.chunks:
            outputs += self._commit_prefill(step, result)
        for output in outputs:
            if output.finish:
                self._end(self._sequences[output.id], finite=output.finish != "non_finite")
        return outputs

    def _plan_decodes(self, plan: StepPlan, step: Step) -> None:
        admitter, prefilling, outgrown = self._admitter, self._admitter.prefilling, []
        for sequence in admitter.running:  # Preemption shortens this list from its end, which the loop allows.
            pace = sequence.pace
            if sequence is prefilling or (pace and pace.sits_out):
                continue
            if sequence.planned == sequence.reach:
                if sequence.reach < sequence.end and sequence.reach < len(sequence.tokens):
                    outgrown.append(sequence)
            elif sequence.planned < sequence.reserved or admitter.grow(sequence, sequence.planned + 1, plan):
                if pace:
                    self.masks.expect_decode(sequence, pace, step, plan)
                sequence.planned += 1
                step.decodes.append(sequence)
        plan.segments.extend([self._decode_segments[sequence.slot] for sequence in step.decodes])
        for sequence in reversed(outgrown):  # The long RoPE frequencies apply from its first position on.
            admitter.preempt(sequence)

    def _plan_prefill(self, plan: StepPlan, step: Step) -> None:
        admitter, waiting = self._admitter, len(self._sequences) - self.running
        budget = PrefillBudget(self._limits, self._context_per_token, len(step.decodes), waiting)
        while sequence := admitter.prefilling or admitter.admit(plan, budget):
            start, scored = sequence.planned, sequence.request.score
            end = min(start + budget.fit(start, scored), sequence.prefill_end)
            if end > sequence.reserved and not admitter.grow(sequence, end, plan):
                break
            sequence.planned, last = end, end == sequence.prefill_end
            segment = Segment(sequence.slot, start, end - start, end - start if scored else int(last))
            budget.spend(start, segment.count, segment.logits)
            plan.segments.append(segment)
            step.chunks.append((sequence, segment))
            if segment.logits and sequence.pace:
                self.masks.expect(sequence, sequence.pace, step)
            admitter.prefilling = None if last else sequence
            if not last:
                break

    def _commit_decodes(self, step: Step, result: StepResult) -> list[Output]:
        late = step.late
        return [
            sequence.add_token(result, entry)
            for entry, sequence in enumerate(step.decodes)
            if not (sequence.done or sequence in late)
        ]

    def _commit_prefill(self, step: Step, result: StepResult) -> list[Output]:
        outputs, entries = [], range(len(step.decodes))
        for sequence, segment in step.chunks:
            entries = range(entries.stop, entries.stop + segment.logits)
            if sequence.done or sequence in step.late:
                continue
            if entries and (output := sequence.add_chunk(result, entries, segment.start)):
                outputs.append(output)
            if sequence.slot != NO_SLOT:
                self.cache.advance(sequence, segment.start + segment.count)
        return outputs

    def _end(self, sequence: Sequence, finite: bool = True) -> None:
        self._admitter.remove(sequence)
        if not finite:
            self.cache.withdraw(sequence)
        sequence.done = True
        del self._sequences[sequence.request.id]
