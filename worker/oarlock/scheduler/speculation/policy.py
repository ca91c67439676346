"""Decides whether a decode step becomes a round of speculation, with which proposer, and how deep."""

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oarlock.core.plan import Costs, ProposerName, VerifyStep

_DEEPEST: dict[ProposerName, int] = {"lookup": 15, "draft": 7}
_FORCED_DEPTH, _FORCED_FLOOR = 4, 0.7
_FREE_TOKENS = 8  # Up to here, one more token in a pass costs next to nothing: room for second guesses.
_DRAFT_PRIOR = 0.8
_LOOKUP_PRIORS = ((3, 0.5), (8, 0.85))  # By how many of the latest tokens have occurred before.
_PRIOR_WEIGHT = 4  # In guesses.
_SEARCHED_TOKENS = 1 << 15
_ROUND_MEMORY, _STEP_MEMORY = 0.96, 0.99  # What is left of past evidence after a round, and after a plain step.
_LEAST_GAIN = 1.05
# In plain steps. Rounds may lose what earlier ones saved, up to a limit, and a small share of all time.
# In a batch that also holds for each stream, so that none pays for the others' gains.
_FIRST_CREDIT, _MOST_CREDIT, _TRIAL_SHARE = 2.0, 4.5, 0.01


class AcceptanceHistory:
    """How well one sequence's guesses have fared."""

    def __init__(self, tokens: list[int], may_draft: bool = True) -> None:
        self.tokens = tokens  # The sequence's own list, which grows.
        self.may_draft = may_draft
        self.credit = _FIRST_CREDIT
        self._text = bytearray()
        self._evidence = dict.fromkeys(_DEEPEST, (0.0, 0.0))  # Right guesses, and guesses that were judged.

    def acceptance(self, proposer: ProposerName) -> float:
        if not self.may_draft:
            return 0
        prior = _DRAFT_PRIOR if proposer == "draft" else self._lookup_prior()
        accepted, judged = self._evidence[proposer]
        return prior and (accepted + _PRIOR_WEIGHT * prior) / (judged + _PRIOR_WEIGHT)

    def learn(self, proposer: ProposerName, memory: float, accepted: int = 0, judged: int = 0) -> None:
        old_right, old_judged = self._evidence[proposer]
        self._evidence[proposer] = memory * old_right + accepted, memory * old_judged + judged

    def _lookup_prior(self) -> float:
        """Only a hint, and a step or two late: the device finds the match itself."""
        text, prior = self._text, 0.0
        text += array("I", self.tokens[len(text) // 4 :])
        for length, chance in _LOOKUP_PRIORS:
            if text.find(text[-4 * length :], max(0, len(text) - 4 * _SEARCHED_TOKENS), len(text) - 4) < 0:
                break
            prior = chance
        return prior


class VerifyChoice(NamedTuple):
    verify: VerifyStep
    depth: int  # At most.
    hopeful: list[AcceptanceHistory]  # Those for which the proposer had any chance.
    steps: float  # Its time at that depth, in plain steps,
    draft_steps: float  # and each guess's part of that.


class Outcome(NamedTuple):
    """One row's guesses in a round."""

    history: AcceptanceHistory
    drafted: int
    accepted: int


class _Options:
    """The rounds that one proposer could give some rows."""

    def __init__(self, costs: Costs, histories: Sequence[AcceptanceHistory], proposer: ProposerName) -> None:
        self._verify, self._proposer, self._rows = costs.verify, proposer, len(histories)
        self._chances = [history.acceptance(proposer) for history in histories]
        self._hopeful = [history for history, chance in zip(histories, self._chances, strict=True) if chance]
        self._attention = costs.position * sum(len(history.tokens) for history in histories)
        self._plain = seconds_for(costs.plain, self._rows) + self._attention
        self._guess = seconds_for(costs.guess, self._rows) + self._attention if proposer == "draft" else 0

    def of_fixed_depth(self) -> Iterator[tuple[VerifyChoice, float]]:
        """Each with its gain: the tokens that a row can expect in the time of a plain step."""
        expected = float(self._rows)
        for depth in range(1, self._deepest(max(self._verify)) + 1):
            expected += sum(chance**depth for chance in self._chances)
            choice = self._choice(depth)
            yield choice, expected / self._rows / choice.steps

    def break_even(self, gain: float) -> float:
        """The confidence at which one more guess is expected to yield what its time would anyway."""
        return self._guess / self._plain * gain * len(self._hopeful) / sum(self._chances)

    def open_ended(self, fixed: VerifyChoice, floor: float, most_steps: float) -> VerifyChoice:
        """It may go as deep as the pass that checks `fixed` has room for, and stops at `floor`."""
        tokens = min(size for size in self._verify if size >= self._rows * (1 + fixed.depth))
        deeper = (self._choice(depth, floor) for depth in range(self._deepest(tokens), fixed.depth, -1))
        return next((choice for choice in deeper if choice.steps <= most_steps), self._choice(fixed.depth, floor))

    def _deepest(self, tokens: int) -> int:
        return min(_DEEPEST[self._proposer], tokens // self._rows - 1) if self._hopeful else 0

    def _choice(self, depth: int, floor: float = 0) -> VerifyChoice:
        seconds = max(0, min(depth, _FREE_TOKENS // self._rows - 1 - depth)) if self._proposer == "draft" else 0
        width = 1 + depth + seconds
        time = depth * self._guess + seconds_for(self._verify, self._rows * width) + width * self._attention
        round = VerifyStep(self._proposer, seconds, floor)
        return VerifyChoice(round, depth, self._hopeful, time / self._plain, self._guess / self._plain)


class Speculator:
    def __init__(self, costs: Costs, forced: bool) -> None:
        """`forced` guesses whether or not it pays."""
        self._costs = costs
        self._forced = forced
        self._proposers = [name for name in _DEEPEST if (costs.lookup if name == "lookup" else costs.guess)]
        self.credit = _FIRST_CREDIT

    def choose(self, histories: Sequence[AcceptanceHistory]) -> VerifyChoice | None:
        payers: list[AcceptanceHistory | Speculator] = [self, *histories] if len(histories) > 1 else [self]
        best, best_gain = None, _LEAST_GAIN
        most_steps = math.inf if self._forced else 1 + min(payer.credit for payer in payers)
        for proposer in self._proposers[-1:] if self._forced else self._proposers:
            options = _Options(self._costs, histories, proposer)
            for choice, gain in options.of_fixed_depth():
                if choice.depth <= _FORCED_DEPTH if self._forced else gain > best_gain and choice.steps <= most_steps:
                    best, best_gain = choice, gain
            if best and best.verify.proposer == "draft" and self._costs.stops_early:
                best = options.open_ended(
                    best, _FORCED_FLOOR if self._forced else options.break_even(best_gain), most_steps
                )
        for payer in payers:
            _earn(payer, 1 - best.steps if best else _TRIAL_SHARE)  # As if every guess will be made, and wrong.
        if not best:
            for history in histories:
                for proposer in self._proposers:
                    history.learn(proposer, _STEP_MEMORY)
        return best

    def learn(self, choice: VerifyChoice, outcomes: Sequence[Outcome]) -> None:
        saved = sum(outcome.accepted for outcome in outcomes) / len(outcomes)
        unspent = (choice.depth - max(outcome.drafted for outcome in outcomes)) * choice.draft_steps
        _earn(self, saved + unspent)
        for history, drafted, accepted in outcomes:
            if len(outcomes) > 1:
                _earn(history, accepted + unspent)
            if history in choice.hopeful:
                history.learn(choice.verify.proposer, _ROUND_MEMORY, accepted, min(accepted + 1, drafted))


def _earn(payer: AcceptanceHistory | Speculator, steps: float) -> None:
    payer.credit = min(payer.credit + steps, _MOST_CREDIT)


def seconds_for(by_size: dict[int, float], count: int) -> float:
    """Of the smallest size that holds `count`."""
    return by_size[min(size for size in by_size if size >= count)]
