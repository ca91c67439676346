"""Decides whether a decode step becomes a round of speculation, with which proposer, and how deep."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from oarlock.core.plan import Costs, ProposerName, Round

_DEEPEST: dict[ProposerName, int] = {"lookup": 15, "draft": 7}
_FORCED_DEPTH = 4
_FREE_TOKENS = 8  # Up to here, one more token in a pass costs next to nothing: room for second guesses.
_DRAFT_PRIOR = 0.8
_LOOKUP_PRIORS = ((3, 0.5), (8, 0.85))  # By how many of the latest tokens have occurred before.
_PRIOR_WEIGHT = 4  # In guesses.
_SEARCHED_TOKENS = 1 << 15
_ROUND_MEMORY, _STEP_MEMORY = 0.96, 0.99  # What is left of past evidence after a round, and after a plain step.
_LEAST_GAIN = 1.05
# In plain steps. Rounds may lose what earlier ones saved, up to a limit, and a small share of all time.
_FIRST_CREDIT, _MOST_CREDIT, _TRIAL_SHARE = 2.0, 4.5, 0.01


class Record:
    """How well one sequence's guesses have fared."""

    def __init__(self, tokens: list[int], guessable: bool = True) -> None:
        self.tokens = tokens  # The sequence's own list, which grows.
        self.guessable = guessable
        self._text = bytearray()
        self._evidence = dict.fromkeys(_DEEPEST, (0.0, 0.0))  # Right guesses, and guesses that were judged.

    def acceptance(self, proposer: ProposerName) -> float:
        if not self.guessable:
            return 0
        prior = _DRAFT_PRIOR if proposer == "draft" else self._lookup_prior()
        right, judged = self._evidence[proposer]
        return prior and (right + _PRIOR_WEIGHT * prior) / (judged + _PRIOR_WEIGHT)

    def learn(self, proposer: ProposerName, memory: float, right: int = 0, judged: int = 0) -> None:
        old_right, old_judged = self._evidence[proposer]
        self._evidence[proposer] = memory * old_right + right, memory * old_judged + judged

    def _lookup_prior(self) -> float:
        """Only a hint, and a step or two late: the device finds the match itself."""
        text, prior = self._text, 0.0
        text += array("I", self.tokens[len(text) // 4 :])
        for length, chance in _LOOKUP_PRIORS:
            if text.find(text[-4 * length :], max(0, len(text) - 4 * _SEARCHED_TOKENS), len(text) - 4) < 0:
                break
            prior = chance
        return prior


class Choice(NamedTuple):
    round: Round
    depth: int
    hopeful: list[Record]  # Those for which the proposer had any chance.
    steps: float  # Its time, in plain steps.
    rows: int


class Speculator:
    def __init__(self, costs: Costs, forced: bool) -> None:
        """`forced` guesses whether or not it pays."""
        self._costs = costs
        self._forced = forced
        self._proposers = [name for name in _DEEPEST if (costs.lookup if name == "lookup" else costs.guess)]
        self._credit = _FIRST_CREDIT

    def choose(self, records: Sequence[Record]) -> Choice | None:
        rows, most_tokens = len(records), max(self._costs.verify)
        attention = self._costs.position * sum(len(record.tokens) for record in records)
        plain = _seconds(self._costs.plain, rows) + attention
        best, best_gain = None, _LEAST_GAIN
        for proposer in self._proposers[-1:] if self._forced else self._proposers:
            chances = [record.acceptance(proposer) for record in records]
            hopeful = [record for record, chance in zip(records, chances, strict=True) if chance]
            guess = _seconds(self._costs.guess, rows) + attention if proposer == "draft" else 0
            expected, deepest = float(rows), min(_DEEPEST[proposer], most_tokens // rows - 1) if hopeful else 0
            for depth in range(1, deepest + 1):
                expected += sum(chance**depth for chance in chances)
                seconds = max(0, min(depth, _FREE_TOKENS // rows - 1 - depth)) if proposer == "draft" else 0
                width = 1 + depth + seconds
                steps = (depth * guess + _seconds(self._costs.verify, rows * width) + width * attention) / plain
                gain = expected / rows / steps
                if depth <= _FORCED_DEPTH if self._forced else gain > best_gain and steps - 1 <= self._credit:
                    best, best_gain = Choice(Round(proposer, seconds), depth, hopeful, steps, rows), gain
        if best:
            self._credit -= best.steps - 1  # As if every guess will be wrong.
        else:
            self._credit = min(self._credit + _TRIAL_SHARE, _MOST_CREDIT)
            for record in records:
                for proposer in self._proposers:
                    record.learn(proposer, _STEP_MEMORY)
        return best

    def learn(self, choice: Choice, record: Record, guesses: int, right: int) -> None:
        self._credit = min(self._credit + right / choice.rows, _MOST_CREDIT)
        if record in choice.hopeful:
            record.learn(choice.round.proposer, _ROUND_MEMORY, right, min(right + 1, guesses))


def _seconds(by_size: dict[int, float], count: int) -> float:
    return by_size[min(size for size in by_size if size >= count)]
