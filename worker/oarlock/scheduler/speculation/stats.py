"""How likely one sequence's next draft token is to be accepted."""

from array import array

from oarlock.core.speculation import ProposerProfile

FIRST_CREDIT = 2.0  # In decode steps: what a newcomer may lose to drafting. See the policy.
_MATCH_PRIORS = ((3, 0.5), (8, 0.85))  # By how many of the latest tokens have occurred before.
_PRIOR_WEIGHT = 4  # In draft tokens.
_SEARCHED_TOKENS = 1 << 15
_NO_EVIDENCE = 0.0, 0.0


class DraftStats:
    def __init__(self, tokens: list[int], may_draft: bool = True) -> None:
        self.tokens = tokens  # The sequence's own list, which grows.
        self.may_draft = may_draft
        self.credit = FIRST_CREDIT
        self._text = bytearray()
        self._evidence: dict[str, tuple[float, float]] = {}  # By proposer: tokens accepted, and tokens judged.

    def acceptance(self, proposer: ProposerProfile) -> float:
        if not self.may_draft:
            return 0
        prior = self._match_prior() if proposer.acceptance is None else proposer.acceptance
        accepted, judged = self._evidence.get(proposer.name, _NO_EVIDENCE)
        return prior and (accepted + _PRIOR_WEIGHT * prior) / (judged + _PRIOR_WEIGHT)

    def learn(self, proposer: str, memory: float, accepted: int = 0, judged: int = 0) -> None:
        old_accepted, old_judged = self._evidence.get(proposer, _NO_EVIDENCE)
        self._evidence[proposer] = memory * old_accepted + accepted, memory * old_judged + judged

    def _match_prior(self) -> float:
        """Only a hint, and a step or two late: the device finds the match itself."""
        text, prior = self._text, 0.0
        text += array("I", self.tokens[len(text) // 4 :])
        for length, chance in _MATCH_PRIORS:
            if text.find(text[-4 * length :], max(0, len(text) - 4 * _SEARCHED_TOKENS), len(text) - 4) < 0:
                break
            prior = chance
        return prior
