"""Which prompts get a chunk in a step.

Prompts are computed in the queue's order, each to its end. But while a long one is under way, one that needs half as
long or less passes it. Those that pass get at most half of the time, so the long one cannot starve.
"""

from itertools import chain

from oarlock.core.plan import Segment, StepLimits, StepPlan
from oarlock.scheduler.admission import Admitter
from oarlock.scheduler.budget import PrefillBudget
from oarlock.scheduler.cache.manager import CacheManager
from oarlock.scheduler.masks import PendingMasks
from oarlock.scheduler.sequence import Sequence
from oarlock.scheduler.step import Step

_PASSING_SHARE = 0.5  # Of what the shortest prompt under way still needs.
_LEAST_STEP = 1 / 8  # Of a full one, in time: even a step of few tokens reads all the weights.


class PrefillPlanner:
    def __init__(
        self, limits: StepLimits, context_per_token: float, admitter: Admitter, cache: CacheManager, masks: PendingMasks
    ) -> None:
        self._limits = limits
        self._context_per_token = context_per_token
        self._admitter = admitter
        self._cache = cache
        self._masks = masks
        self._owed = 0.0  # Time that the oldest prompt has lost to those that passed it, and not yet had back.

    def plan(self, plan: StepPlan, step: Step) -> None:
        admitter = self._admitter
        admitter.wake_followers()
        budget = PrefillBudget(self._limits, self._context_per_token, len(step.decodes), len(admitter.waiting))
        if not admitter.prefilling:
            self._owed = 0
        elif self._owed < budget.whole and not budget.finishes(admitter.prefilling[0]):
            self._plan_passing(plan, step, budget)
        if passed := budget.spent:
            self._owed += max(passed, _LEAST_STEP * budget.whole)
        # A step of short prompts alone brings their first tokens sooner.
        if not passed or budget.backlog:
            self._plan_in_order(plan, step, budget)
            self._owed = max(self._owed - (budget.spent - passed), 0)
        step.long = budget.long and bool(admitter.prefilling)

    def _plan_passing(self, plan: StepPlan, step: Step, budget: PrefillBudget) -> None:
        admitter = self._admitter
        most = _PASSING_SHARE * budget.remaining_cost(admitter.prefilling[-1])
        for sequence in chain(admitter.admit_short(plan, step, budget, most), admitter.prefilling[:0:-1]):
            if not self._plan_chunk(sequence, plan, step, budget):
                return

    def _plan_in_order(self, plan: StepPlan, step: Step, budget: PrefillBudget) -> None:
        admitter, planned = self._admitter, [sequence for sequence, _ in step.chunks]
        while sequence := admitter.prefilling[0] if admitter.prefilling else admitter.admit(plan, step, budget):
            if sequence in planned or not self._plan_chunk(sequence, plan, step, budget):
                break

    def _plan_chunk(self, sequence: Sequence, plan: StepPlan, step: Step, budget: PrefillBudget) -> bool:
        """Says whether that was the prompt's last."""
        start, scored = sequence.planned, sequence.request.score
        if not (count := min(budget.fit(start, scored), sequence.reserved - start)):
            return False
        last = start + count >= sequence.prefill_end
        self._cache.plan_chunk(sequence, sequence.prefill_end if last else start + budget.even(count), plan)
        count, last = sequence.planned - start, sequence.planned == sequence.prefill_end
        segment = Segment(sequence.slot, start, count, count if scored else int(last))
        budget.spend(start, count, segment.logits)
        plan.segments.append(segment)
        step.chunks.append((sequence, segment))
        if segment.logits and sequence.pace:
            self._masks.expect(sequence, sequence.pace, step)
        if last:
            self._admitter.end_prefill(sequence)
        return last
