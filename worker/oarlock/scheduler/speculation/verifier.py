"""Turns a step of decodes into a verify step, and its result into tokens."""

from msgspec.structs import replace

from oarlock.core.plan import CONTINUE, MAX_VERIFY_SEGMENTS, NOT_DRAFTED, REJECTED, Segment, StepPlan, StepResult
from oarlock.core.requests import Output
from oarlock.scheduler.cache.manager import CacheManager
from oarlock.scheduler.speculation.policy import Outcome, Speculator
from oarlock.scheduler.step import Step


class Verifier:
    def __init__(self, speculator: Speculator | None, cache: CacheManager) -> None:
        self.draft_tokens = self.accepted_tokens = 0
        self._speculator = speculator
        self._cache = cache
        self._planned_steps = self._committed_steps = 0

    def plan(self, plan: StepPlan, step: Step) -> StepPlan:
        """Where drafting pays, lengthens each segment by its draft tokens, as far as it can go and preempt no one."""
        if not self._speculator or len(step.decodes) > MAX_VERIFY_SEGMENTS:
            return plan
        if not (choice := self._speculator.choose([sequence.draft_stats for sequence in step.decodes])):
            return plan
        segments = []
        self._planned_steps += 1
        for sequence in step.decodes:
            end = min(sequence.planned + choice.depth * sequence.draft_stats.may_draft, sequence.reach)
            if end > sequence.reserved:
                self._cache.reserve(sequence, end, plan)
            depth = min(end, sequence.reserved) - sequence.planned
            sequence.planned += depth
            sequence.tentative, sequence.verified_at = 1 + depth, self._planned_steps
            segments.append(Segment(sequence.slot, CONTINUE, 1 + depth, 1 + depth))
        step.choice, step.depths = choice, tuple(segment.count - 1 for segment in segments)
        return replace(plan, segments=segments, verify=choice.verify)

    def commit(self, step: Step, result: StepResult) -> list[Output]:
        assert self._speculator and step.choice
        outputs, outcomes, end = [], [], 0
        self._committed_steps += 1
        for sequence, depth in zip(step.decodes, step.depths, strict=True):
            first, end = end, end + 1 + depth
            drafted = depth - result.token_ids[first:end].count(NOT_DRAFTED)
            accepted = drafted - result.token_ids[first:end].count(REJECTED)
            sequence.planned -= depth - accepted
            if sequence.tentative and sequence.verified_at == self._committed_steps:
                sequence.tentative = 1 + accepted
            outcomes.append(Outcome(sequence.draft_stats, drafted, accepted))
            if sequence.done or sequence in step.late:
                continue
            for offset in range(accepted + 1):
                outputs.append(sequence.add_token(result, first + offset))
                if outputs[-1].finish:  # Later draft tokens count neither way.
                    break
                self.draft_tokens += offset < drafted
                self.accepted_tokens += offset < accepted
        self._speculator.learn(step.choice, outcomes)
        return outputs
