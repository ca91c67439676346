"""A request's progress, as far as the host knows it."""

from array import array
from hashlib import sha256

from oarlock.core.arithmetic import ceil_div
from oarlock.core.plan import PAGE_TOKENS, StepResult
from oarlock.core.requests import Output, Request
from oarlock.scheduler.masks import MaskPace
from oarlock.scheduler.speculation.policy import AcceptanceHistory

NO_SLOT = -1


def page_count(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = request.token_ids + ([] if request.score else request.output_ids)  # Then each committed token.
        self.prompt_tokens = len(request.token_ids)
        # How many positions it computes at most. No logits are needed after the last token.
        self.end = self.prompt_tokens - 1 + (0 if request.score else request.max_tokens)
        self.reach = self.end  # How many it computes before it ends or needs the long RoPE frequencies.
        self.long_rope = False
        self.order = (0, 0, 0.0, 0)  # In its client's line, while it waits.
        self.slot = NO_SLOT
        self.pages: list[int] = []
        self.planned = 0  # Positions that the device will have computed after the latest plan, at most.
        self.pace = MaskPace() if request.constraint else None
        # The host cannot mask a draft token that it has not seen.
        self.history = AcceptanceHistory(self.tokens, may_draft=not self.pace)
        self.finite = False  # Its present pages have given a finite result.
        self.resume_after = 0  # Once preempted, it waits until this many plans are committed.
        self.cached_tokens = 0
        self.scored = len(request.output_ids)
        self.done = False
        self.digests: list[bytes] = []

    @property
    def prefill_end(self) -> int:
        return min(len(self.tokens), self.end)

    def choose_rope(self, long_after: int) -> None:
        """Call it only while the sequence has no pages."""
        if len(self.tokens) <= long_after:
            self.reach = min(self.end, long_after)
        elif not self.long_rope:
            self.reach, self.long_rope, self.digests = self.end, True, []

    def prefix_digests(self) -> list[bytes]:
        """One for each full page before the last token, which stands for that page and all before it."""
        # The adapter and the frequencies change the keys of the same tokens.
        salt = f"{self.request.adapter} {self.long_rope} {self.request.cache_salt.hex()}"
        start, stop = len(self.digests) * PAGE_TOKENS, (len(self.tokens) - 1) // PAGE_TOKENS * PAGE_TOKENS
        tokens = array("I", self.tokens[start:stop])
        digest = self.digests[-1] if self.digests else sha256(salt.encode()).digest()
        for offset in range(0, len(tokens), PAGE_TOKENS):
            digest = sha256(digest + tokens[offset : offset + PAGE_TOKENS].tobytes()).digest()
            self.digests.append(digest)
        return self.digests

    def add_token(self, result: StepResult, entry: int) -> Output:
        request, token = self.request, result.token_ids[entry]
        if token < 0:
            return Output(request.id, [], finish="non_finite")
        self.tokens.append(token)
        output = Output(request.id, [token])
        if request.sampling.logprobs is not None:
            self._add_logprobs(output, result, entry, entry + 1)
        if token in request.stop_token_ids:
            output.finish = "stop"
        elif len(self.tokens) > self.end:
            output.finish = "length"
        return output

    def add_scores(self, result: StepResult, entries: range, start: int) -> Output | None:
        """`entries` rate the positions from `start` on. Those that were output before a preemption are left out."""
        first = entries.start + self.scored - start
        if first >= entries.stop:
            return None
        output = Output(self.request.id, result.token_ids[first : entries.stop])
        if min(output.token_ids) < 0:
            return Output(self.request.id, [], finish="non_finite")
        self._add_logprobs(output, result, first, entries.stop)
        self.scored += len(output.token_ids)
        if self.scored == self.end:
            output.finish = "length"
        return output

    def _add_logprobs(self, output: Output, result: StepResult, start: int, stop: int) -> None:
        output.logprobs = result.logprobs[start:stop]
        if self.request.sampling.logprobs:
            output.top_logprobs = [result.top_logprobs[entry] for entry in range(start, stop)]
