"""Continuous batching, in the order of a FairQueue.

A step is planned before the one ahead of it is committed. The device runs plans in order, so a slot or page that the
host frees may go to the very next plan; what an earlier plan still computes for its old owner is dropped at commit.

A plan with constrained segments must be *settled*, after the commit of the plan before it and before the next is made.
"""

from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from oarlock.core.plan import (
    CONTINUE,
    MAX_VERIFY_SEGMENTS,
    NO_ADAPTER,
    NOT_DRAFTED,
    PAGE_TOKENS,
    REJECTED,
    Admission,
    PageGrant,
    Rewind,
    Segment,
    StepLimits,
    StepPlan,
    StepResult,
)
from oarlock.core.requests import Output, Request
from oarlock.scheduler.adapter_slots import AdapterSlots
from oarlock.scheduler.budget import PrefillBudget
from oarlock.scheduler.cache.pages import PagePool
from oarlock.scheduler.queue import FairQueue
from oarlock.scheduler.sequence import NO_SLOT, Sequence, page_count
from oarlock.scheduler.speculation.policy import Outcome, Speculator, VerifyChoice

_GROWTH_PAGES = 64  # At most this many are left free after a sequence's pages, so that they stay consecutive.


class _Step(NamedTuple):
    """Whom an uncommitted plan's results belong to."""

    decodes: list[Sequence]
    chunks: list[tuple[Sequence, Segment]]  # Those with logits.
    late: set[Sequence]  # Those whose mask missed the step, so that their results are void.
    choice: VerifyChoice | None = None  # For a round,
    drafts: tuple[int, ...] = ()  # with so many for each of `decodes`.


class Scheduler:
    def __init__(
        self,
        limits: StepLimits,
        pages: int,
        prefix_cache: bool,
        context_per_token: float,
        adapter_slots: int = 0,
        long_rope_after: int | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self.draft_tokens = self.accepted_tokens = 0
        self._speculator = speculator
        self._limits = limits
        self._adapter_slots = AdapterSlots(adapter_slots)
        self._long_rope_after = long_rope_after
        self._prefix_cache = prefix_cache
        self._context_per_token = context_per_token
        self._pool = PagePool(pages)
        self._free_slots = list(reversed(range(limits.slots)))
        self._decode_segments = [Segment(slot, CONTINUE, 1, 1) for slot in range(limits.slots)]
        self._sequences: dict[int, Sequence] = {}
        self._running: list[Sequence] = []  # In order of admission.
        self._waiting = FairQueue()
        self._prefilling: Sequence | None = None  # The youngest running one, until its last chunk is planned.
        self._short_of_pages: Sequence | None = None  # Saves matching a long prompt on every step that it waits.
        self._uncommitted: deque[_Step] = deque()
        self._committed = 0
        self._unsettled: list[Sequence] = []  # The constrained ones for which the latest plan draws a token.

    @property
    def idle(self) -> bool:
        return not self._sequences and not self._uncommitted

    @property
    def used_pages(self) -> int:
        return self._pool.size - self._pool.available

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def lacks_masks(self) -> bool:
        """For the plan that is still to be settled."""
        return any(each.pace and not (each.pace.ready or each.done) for each in self._unsettled)

    def submit(self, request: Request) -> None:
        """A constrained request's first mask must be ready."""
        self._sequences[request.id] = sequence = Sequence(request)
        self._waiting.add(sequence, resumed=bool(request.output_ids))

    def cancel(self, request_id: int) -> None:
        if sequence := self._sequences.get(request_id):
            self._end(sequence)

    def note_mask(self, request_id: int, ready: bool) -> None:
        """Says whether the mask that follows the request's last committed token is ready."""
        if pace := self._sequences[request_id].pace:
            pace.ready = ready

    def settle(self) -> dict[int, int]:
        """The requests, by slot, whose masks are in time for the latest plan. The others will repeat their segment."""
        in_time = {}
        for sequence in self._unsettled:
            if sequence.done or not sequence.pace:
                continue
            if sequence.pace.settle():
                in_time[sequence.slot] = sequence.request.id
            else:
                sequence.planned -= 1
                self._uncommitted[-1].late.add(sequence)
        self._unsettled.clear()
        return in_time

    def plan(self) -> StepPlan | None:
        """The next step, or None if nothing can be launched until a commit, a mask or a new request."""
        plan = StepPlan([], [], [])
        if not self._free_slots or self._short_of_pages:
            self._make_room()
        decodes = self._plan_decodes(plan)
        chunks = self._plan_prefill(plan) if self._prefilling or self._waiting.head() else []
        if not plan.segments:
            return None
        may_draft = len(plan.segments) == len(decodes) <= MAX_VERIFY_SEGMENTS
        if self._speculator and may_draft and (choice := self._speculator.choose([each.history for each in decodes])):
            return self._plan_verify(plan, decodes, choice)
        self._uncommitted.append(_Step(decodes, chunks, set()))
        return plan

    def commit(self, result: StepResult) -> list[Output]:
        """Takes the result of the oldest uncommitted plan."""
        decodes, chunks, late, choice, drafts = self._uncommitted.popleft()
        self._committed += 1
        if choice:
            outputs = self._commit_verify(decodes, late, choice, drafts, result)
        else:
            outputs = [
                sequence.add_token(result, entry)
                for entry, sequence in enumerate(decodes)
                if not (sequence.done or sequence in late)
            ]
        entries = range(len(decodes))
        for sequence, segment in chunks:
            entries = range(entries.stop, entries.stop + segment.logits)
            if not (sequence.done or sequence in late) and (
                output := self._commit_chunk(sequence, segment, result, entries)
            ):
                outputs.append(output)
        for output in outputs:
            if output.finish:
                sequence = self._sequences[output.id]
                self._end(sequence)
                if output.finish == "non_finite":
                    self._pool.withdraw(sequence.digests)
        return outputs

    def _make_room(self) -> None:
        """Preempts the heaviest client's youngest sequence, if a lighter client waits for a slot or for pages."""
        head = self._waiting.head()
        blocked = not self._free_slots or head is self._short_of_pages
        if head and blocked and (client := self._waiting.client_to_yield_to(head)) is not None:
            self._preempt(next(each for each in reversed(self._running) if each.request.client == client))

    def _plan_decodes(self, plan: StepPlan) -> list[Sequence]:
        decodes, outgrown = [], []
        for sequence in self._running:  # Preemption shortens this list from its end, which the loop allows.
            pace = sequence.pace
            if sequence is self._prefilling or (pace and pace.sits_out):
                continue
            if sequence.planned == sequence.reach:
                if sequence.reach < sequence.end and sequence.reach < len(sequence.tokens):
                    outgrown.append(sequence)
            elif sequence.planned < len(sequence.pages) * PAGE_TOKENS or self._grow(sequence, plan):
                if pace:
                    self._unsettled.append(sequence)
                    if pace.missed:
                        plan.rewinds.append(Rewind(sequence.slot, sequence.planned))
                sequence.planned += 1
                decodes.append(sequence)
                plan.segments.append(self._decode_segments[sequence.slot])
        for sequence in reversed(outgrown):  # The long RoPE frequencies apply from its first position on.
            self._preempt(sequence)
        return decodes

    def _plan_verify(self, plan: StepPlan, decodes: list[Sequence], choice: VerifyChoice) -> StepPlan:
        """Lengthens each segment by its drafts, as far as it can go and preempt no one."""
        segments = []
        for sequence in decodes:
            end = min(sequence.planned + choice.depth * sequence.history.may_draft, sequence.reach)
            if end > len(sequence.pages) * PAGE_TOKENS and self._pool.available:
                self._grow(sequence, plan)
            count = 1 + min(end, len(sequence.pages) * PAGE_TOKENS) - sequence.planned
            sequence.planned += count - 1
            segments.append(Segment(sequence.slot, CONTINUE, count, count))
        self._uncommitted.append(_Step(decodes, [], set(), choice, tuple(segment.count - 1 for segment in segments)))
        return replace(plan, segments=segments, verify=choice.verify)

    def _commit_verify(
        self,
        decodes: list[Sequence],
        late: set[Sequence],
        choice: VerifyChoice,
        drafts: tuple[int, ...],
        result: StepResult,
    ) -> list[Output]:
        assert self._speculator
        outputs, outcomes, end = [], [], 0
        for sequence, count in zip(decodes, drafts, strict=True):
            first, end = end, end + 1 + count
            drafted = count - result.token_ids[first:end].count(NOT_DRAFTED)
            accepted = drafted - result.token_ids[first:end].count(REJECTED)
            sequence.planned -= count - accepted
            outcomes.append(Outcome(sequence.history, drafted, accepted))
            if sequence.done or sequence in late:
                continue
            for entry in range(first, first + accepted + 1):
                outputs.append(sequence.add_token(result, entry))
                if outputs[-1].finish:  # Later draft tokens count neither way.
                    break
                self.draft_tokens += entry - first < drafted
                self.accepted_tokens += entry - first < accepted
        self._speculator.learn(choice, outcomes)
        return outputs

    def _grow(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Grants one more page, unless the sequence is itself preempted for want of it."""
        while not self._pool.available:
            youngest = self._running[-1]
            self._preempt(youngest)
            if youngest is sequence:
                return False
        held = len(sequence.pages)
        pages = self._pool.take(1, sequence.pages[-1], _room(sequence, held + 1))
        plan.grants.append(PageGrant(sequence.slot, held, pages))
        sequence.pages += pages
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.resume_after = self._committed + len(self._uncommitted)
        self._waiting.add(sequence, resumed=True)

    def _plan_prefill(self, plan: StepPlan) -> list[tuple[Sequence, Segment]]:
        waiting = len(self._sequences) - len(self._running)
        budget = PrefillBudget(self._limits, self._context_per_token, len(plan.segments), waiting)
        chunks = []
        while sequence := self._prefilling or self._admit(plan, budget):
            start, scored = sequence.planned, sequence.request.score
            count = min(budget.fit(start, scored), sequence.prefill_end - start)
            sequence.planned += count
            last = sequence.planned == sequence.prefill_end
            segment = Segment(sequence.slot, start, count, count if scored else int(last))
            budget.spend(start, count, segment.logits)
            plan.segments.append(segment)
            if segment.logits:
                chunks.append((sequence, segment))
                if sequence.pace:
                    self._unsettled.append(sequence)
            self._prefilling = None if last else sequence
            if not last:
                break
        return chunks

    def _admit(self, plan: StepPlan, budget: PrefillBudget) -> Sequence | None:
        """Starts the head of the queue if it can get a segment. Passing over it would starve long prompts."""
        sequence = self._waiting.head()
        if not sequence or not self._free_slots or sequence is self._short_of_pages:
            return None
        request = sequence.request
        if sequence.resume_after > self._committed:
            return None
        if request.adapter is not None and not self._adapter_slots.has_room(request.adapter, self._adapters_in_use()):
            return None
        if self._long_rope_after:
            sequence.choose_rope(self._long_rope_after)
        cached = self._pool.match(sequence.prefix_digests()) if self._prefix_cache and not request.score else []
        start, total = len(cached) * PAGE_TOKENS, page_count(sequence.prefill_end)
        if not budget.fit(start, request.score):
            return None
        # A spare page for each running sequence, or the newcomer would be preempted as soon as one of them grew.
        pages = self._pool.acquire(cached, total - len(cached), _room(sequence, total), spare=len(self._running))
        if pages is None:
            self._short_of_pages = sequence
            return None
        adapter_slot = NO_ADAPTER
        if request.adapter is not None:
            adapter_slot = self._adapter_slots.claim(request.adapter, self._adapters_in_use(), plan)
        self._waiting.start(sequence)
        self._running.append(sequence)
        sequence.slot, sequence.pages, sequence.planned = self._free_slots.pop(), pages, start
        sequence.cached_tokens = start
        plan.admissions.append(
            Admission(
                sequence.slot,
                sequence.tokens.copy(),
                sequence.prompt_tokens,
                request.sampling,
                request.score,
                adapter_slot,
                sequence.long_rope,
                constrained=bool(sequence.pace),
            )
        )
        plan.grants.append(PageGrant(sequence.slot, 0, pages.copy()))
        return sequence

    def _adapters_in_use(self) -> set[int]:
        return {sequence.request.adapter for sequence in self._running if sequence.request.adapter is not None}

    def _commit_chunk(self, sequence: Sequence, segment: Segment, result: StepResult, entries: range) -> Output | None:
        if sequence.request.score:
            return sequence.add_scores(result, entries, segment.start)
        first = len(sequence.tokens) == sequence.prompt_tokens
        output = sequence.add_token(result, entries.start)
        if first:
            output.cached_tokens = sequence.cached_tokens
        if output.token_ids and sequence.slot != NO_SLOT:
            sequence.finite = True
            self._publish(sequence)
        return output

    def _publish(self, sequence: Sequence) -> None:
        """Every position before the last committed token was computed by a committed step."""
        if self._prefix_cache and sequence.finite:
            self._pool.publish(sequence.prefix_digests(), sequence.pages)
        self._short_of_pages = None

    def _release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self._pool.release(sequence.pages)
        self._free_slots.append(sequence.slot)
        self._running.remove(sequence)
        self._waiting.stop(sequence)
        sequence.slot, sequence.pages, sequence.finite = NO_SLOT, [], False
        if sequence is self._prefilling:
            self._prefilling = None

    def _end(self, sequence: Sequence) -> None:
        if sequence.slot == NO_SLOT:
            self._waiting.remove(sequence)
        else:
            self._release(sequence)
        sequence.done = True
        del self._sequences[sequence.request.id]


def _room(sequence: Sequence, held: int) -> int:
    return min(page_count(sequence.end) - held, _GROWTH_PAGES)
