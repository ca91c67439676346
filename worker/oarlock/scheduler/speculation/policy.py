"""Decides whether a decode step becomes a verify step, with which proposer, and how deep."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oarlock.core.plan import VerifyStep
from oarlock.core.speculation import Costs, ProposerProfile, seconds_for
from oarlock.scheduler.speculation.stats import FIRST_CREDIT, DraftStats

_FORCED_DEPTH, _FORCED_FLOOR = 4, 0.7
_FREE_TOKENS = 8  # Up to here, one more token in a pass costs next to nothing: room for alternates.
_VERIFY_MEMORY, _DECODE_MEMORY = 0.96, 0.99  # What is left of past evidence after each kind of step.
_LEAST_GAIN = 1.05
# In decode steps. Verify steps may lose what earlier ones saved, up to a limit, and a small share of all time.
# In a batch that also holds for each stream, so that none pays for the others' gains.
_MOST_CREDIT, _TRIAL_SHARE = 4.5, 0.01


class VerifyChoice(NamedTuple):
    verify: VerifyStep
    depth: int  # At most.
    hopeful: list[DraftStats]  # Those for which the proposer had any chance.
    steps: float  # Its time at that depth, in decode steps,
    draft_steps: float  # and each draft token's part of that.


class Outcome(NamedTuple):
    """One segment's draft tokens in a verify step."""

    stats: DraftStats
    drafted: int
    accepted: int


class _Options:
    """The verify steps that one proposer could give a batch."""

    def __init__(self, costs: Costs, batch: Sequence[DraftStats], proposer: ProposerProfile) -> None:
        self._verify, self._proposer, self._segments = costs.verify, proposer, len(batch)
        self._chances = [stats.acceptance(proposer) for stats in batch]
        self._hopeful = [stats for stats, chance in zip(batch, self._chances, strict=True) if chance]
        self._attention = costs.position * sum(len(stats.tokens) for stats in batch)
        self._decode = seconds_for(costs.decode, self._segments) + self._attention
        seconds = seconds_for(proposer.seconds, self._segments) if proposer.seconds else 0
        self._first = seconds if proposer.one_pass else 0
        self._draft = seconds - self._first + proposer.attention_share * self._attention if proposer.seconds else 0

    def of_fixed_depth(self) -> Iterator[tuple[VerifyChoice, float]]:
        """Each with its gain: the tokens that a sequence can expect in the time of a decode step."""
        expected = float(self._segments)
        for depth in range(1, self._deepest(max(self._verify)) + 1):
            expected += sum(chance**depth for chance in self._chances)
            choice = self._choice(depth)
            yield choice, expected / self._segments / choice.steps

    def break_even(self, gain: float) -> float:
        """The confidence at which one more draft token is expected to yield what its time would anyway."""
        return self._draft / self._decode * gain * len(self._hopeful) / sum(self._chances)

    def open_ended(self, fixed: VerifyChoice, floor: float, most_steps: float) -> VerifyChoice:
        """It may go as deep as the pass that checks `fixed` has room for, and stops at `floor`."""
        tokens = min(size for size in self._verify if size >= self._segments * (1 + fixed.depth))
        deeper = (self._choice(depth, floor) for depth in range(self._deepest(tokens), fixed.depth, -1))
        return next((choice for choice in deeper if choice.steps <= most_steps), self._choice(fixed.depth, floor))

    def _deepest(self, tokens: int) -> int:
        return min(self._proposer.max_depth, tokens // self._segments - 1) if self._hopeful else 0

    def _choice(self, depth: int, floor: float = 0) -> VerifyChoice:
        alternates = max(0, min(depth, _FREE_TOKENS // self._segments - 1 - depth)) if self._proposer.alternates else 0
        width = 1 + depth + alternates
        drafting = self._first + depth * self._draft
        time = drafting + seconds_for(self._verify, self._segments * width) + width * self._attention
        verify = VerifyStep(self._proposer.name, alternates, floor)
        return VerifyChoice(verify, depth, self._hopeful, time / self._decode, self._draft / self._decode)


class Speculator:
    def __init__(self, costs: Costs, forced: bool) -> None:
        """`forced` drafts with the last proposer, whether or not it pays."""
        self._costs = costs
        self._forced = forced
        self.credit = FIRST_CREDIT

    def choose(self, batch: Sequence[DraftStats]) -> VerifyChoice | None:
        payers: list[DraftStats | Speculator] = [self, *batch] if len(batch) > 1 else [self]
        best, best_gain, proposers = None, _LEAST_GAIN, self._costs.proposers
        most_steps = math.inf if self._forced else 1 + min(payer.credit for payer in payers)
        for proposer in proposers[-1:] if self._forced else proposers:
            options = _Options(self._costs, batch, proposer)
            for choice, gain in options.of_fixed_depth():
                if choice.depth <= _FORCED_DEPTH if self._forced else gain > best_gain and choice.steps <= most_steps:
                    best, best_gain = choice, gain
            if best and best.verify.proposer == proposer.name and proposer.stops_early:
                floor = _FORCED_FLOOR if self._forced else options.break_even(best_gain)
                best = options.open_ended(best, floor, most_steps)
        for payer in payers:
            _earn(payer, 1 - best.steps if best else _TRIAL_SHARE)  # As if every token will be drafted, and rejected.
        if not best:
            for stats in batch:
                for proposer in proposers:
                    stats.learn(proposer.name, _DECODE_MEMORY)
        return best

    def learn(self, choice: VerifyChoice, outcomes: Sequence[Outcome]) -> None:
        saved = sum(outcome.accepted for outcome in outcomes) / len(outcomes)
        unspent = (choice.depth - max(outcome.drafted for outcome in outcomes)) * choice.draft_steps
        _earn(self, saved + unspent)
        for stats, drafted, accepted in outcomes:
            if len(outcomes) > 1:
                _earn(stats, accepted + unspent)
            if stats in choice.hopeful:
                stats.learn(choice.verify.proposer, _VERIFY_MEMORY, accepted, min(accepted + 1, drafted))


def _earn(payer: DraftStats | Speculator, steps: float) -> None:
    payer.credit = min(payer.credit + steps, _MOST_CREDIT)
