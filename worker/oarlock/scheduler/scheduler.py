"""Continuous batching: each step decodes every running sequence, and spends what is left of its budget on prompts.

A step is planned before the one ahead of it is committed. The device runs plans in order, so a slot or page that the
host frees may go to the very next plan; what an earlier plan still computes for its old owner is dropped at commit.

A plan with constrained segments needs `masks.settle`, after the commit of the plan before it and before the next plan.
"""

from collections import deque

from msgspec.structs import replace

from oarlock.core.plan import CONTINUE, Segment, StepLimits, StepPlan, StepResult
from oarlock.core.requests import Output, Request
from oarlock.scheduler.admission import Admitter
from oarlock.scheduler.cache.manager import CacheManager
from oarlock.scheduler.masks import PendingMasks
from oarlock.scheduler.prefill import PrefillPlanner
from oarlock.scheduler.sequence import Sequence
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
        self._prefill = PrefillPlanner(limits, context_per_token, self._admitter, cache, self.masks)
        self._decode_segments = [Segment(slot, CONTINUE, 1, 1) for slot in range(limits.slots)]
        self._sequences: dict[int, Sequence] = {}
        self._uncommitted: deque[Step] = deque()

    @property
    def idle(self) -> bool:
        return not self._sequences and not self._uncommitted

    @property
    def running(self) -> int:
        return len(self._admitter.running)

    @property
    def preemptions(self) -> int:
        return self._admitter.preemptions

    def take_started(self) -> list[int]:
        """The requests that have got their first slot since the last call."""
        started, self._admitter.started = self._admitter.started, []
        return started

    def submit(self, request: Request) -> None:
        """A constrained request's first mask must be ready."""
        self._sequences[request.id] = sequence = Sequence(request, lookahead=self._limits.lookahead)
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
        if self._uncommitted and self._uncommitted[-1].long:
            return None
        admitter, plan, step = self._admitter, StepPlan([], [], []), Step([], [], set())
        admitter.rebalance()
        self.cache.begin_plan(plan)
        self._plan_decodes(plan, step)
        if admitter.prefilling or admitter.followers or admitter.waiting.head():
            self._prefill.plan(plan, step)
        self.cache.end_plan(plan)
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
        for output in [output for output in outputs if output.finish]:
            sequence, finite = self._sequences[output.id], output.finish != "non_finite"
            self._end(sequence, finite)
            if not finite and len(sequence.tokens) == sequence.resumed_with:
                outputs.remove(output)
                self._start_afresh(sequence)
        return outputs

    def _plan_decodes(self, plan: StepPlan, step: Step) -> None:
        """All growth is here, from the oldest on, so that no sequence is preempted once it has a segment."""
        admitter, outgrown = self._admitter, []
        for sequence in admitter.running:  # Preemption shortens this list from its end, which the loop allows.
            pace = sequence.pace
            if sequence.prefilling:
                if (end := min(sequence.planned + self._limits.tokens, sequence.prefill_end)) > sequence.reserved:
                    admitter.grow(sequence, end, plan)
            elif pace and pace.sits_out:
                continue
            elif sequence.planned == sequence.reach:
                if sequence.reach < sequence.end and sequence.reach < len(sequence.tokens):
                    outgrown.append(sequence)
            elif sequence.planned < sequence.reserved or admitter.grow(sequence, sequence.planned + 1, plan):
                if pace:
                    self.masks.expect_decode(sequence, pace, step, plan)
                sequence.planned += 1
                sequence.tentative = 0
                step.decodes.append(sequence)
        plan.segments.extend([self._decode_segments[sequence.slot] for sequence in step.decodes])
        for sequence in reversed(outgrown):  # The long RoPE frequencies apply from its first position on.
            admitter.preempt(sequence)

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
        return outputs

    def _start_afresh(self, failed: Sequence) -> None:
        """The cached pages may be at fault: later tokens of the chunk that wrote them can spoil them."""
        request = replace(failed.request, output_ids=failed.tokens[failed.prompt_tokens :])
        self._sequences[request.id] = sequence = Sequence(request, may_resume=False, lookahead=failed.lookahead)
        sequence.resume_after = self._admitter.committed_steps
        self._admitter.waiting.add(sequence, resumed=True)

    def _end(self, sequence: Sequence, finite: bool = True) -> None:
        self._admitter.remove(sequence, finite)
        if not finite:
            self.cache.withdraw(sequence)
        sequence.done = True
        del self._sequences[sequence.request.id]
