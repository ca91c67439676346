"""A request's progress, as far as the host knows it."""

from oarlock.core.plan import PAGE_TOKENS, StepResult
from oarlock.core.requests import Output, Request
from oarlock.scheduler.mask_pace import MaskPace
from oarlock.scheduler.speculation.stats import DraftStats

NO_SLOT = -1


class Sequence:
    def __init__(self, request: Request, may_resume: bool = True, lookahead: int = 0) -> None:
        self.request = request
        self.may_resume = may_resume  # From the prefix cache,
        self.lookahead = lookahead  # whose digests take in so many tokens past a page: none, or one.
        self.tokens = request.token_ids + ([] if request.score else request.output_ids)  # Then each committed token.
        self.prompt_tokens = len(request.token_ids)
        # How many positions it computes at most. No logits are needed after the last token.
        self.end = self.prompt_tokens - 1 + (0 if request.score else request.max_tokens)
        self.reach = self.end  # How many it computes before it ends or needs the long RoPE frequencies.
        self.long_rope = False
        self.order = (0, 0, 0.0, 0)  # In its client's line, while it waits.
        self.slot = NO_SLOT
        self.reserved = 0  # Positions for which every cache group has room.
        self.planned = 0  # Positions that the device will have computed after the latest plan, at most.
        self.prefilling = False
        self.tentative = 0  # How many of the planned positions are of its latest segment, if that was verified,
        self.verified_at = 0  # and how many verify steps had been planned then.
        self.rewound_from = 0  # The final length that it had before a late mask took a position back.
        self.published = 0  # Pages.
        self.marks = [0]  # See cache/marks.py.
        self.resumed_with = 0  # How many tokens it had when it last started, if that was from the prefix cache.
        self.pace = MaskPace() if request.constraint else None
        # The host cannot mask a draft token that it has not seen.
        self.draft_stats = DraftStats(self.tokens, may_draft=not self.pace)
        self.resume_after = 0  # Once preempted, it waits until this many plans are committed.
        self.cached_tokens = 0
        self.scored = len(request.output_ids)
        self.done = False
        self.digests: list[bytes] = []  # Those that `prefix_digests` has computed so far.

    @property
    def prefill_end(self) -> int:
        return min(len(self.tokens), self.end)

    @property
    def final_length(self) -> int:
        """What the device's recurrent checkpoint follows. It is exact while at most one step is uncommitted."""
        return max(self.planned - self.tentative, self.rewound_from)

    def start(self, slot: int, cached_tokens: int) -> None:
        self.slot, self.prefilling = slot, True
        self.planned = self.cached_tokens = cached_tokens
        self.published, self.marks = cached_tokens // PAGE_TOKENS, [cached_tokens]
        self.tentative = self.rewound_from = 0
        self.resumed_with = len(self.tokens) if cached_tokens else 0

    def rewind(self) -> None:
        """Its latest segment's last position is to be computed again."""
        self.rewound_from, self.tentative = self.final_length, 0
        self.planned -= 1

    def choose_rope(self, long_after: int) -> None:
        """Call it only while the sequence has no pages."""
        if len(self.tokens) <= long_after:
            self.reach = min(self.end, long_after)
        elif not self.long_rope:
            self.reach, self.long_rope, self.digests = self.end, True, []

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

    def add_chunk(self, result: StepResult, entries: range, start: int) -> Output | None:
        """Takes the results of a chunk that has logits."""
        if self.request.score:
            return self._add_scores(result, entries, start)
        first = len(self.tokens) == self.prompt_tokens
        output = self.add_token(result, entries.start)
        if first:
            output.cached_tokens = self.cached_tokens
        return output

    def _add_scores(self, result: StepResult, entries: range, start: int) -> Output | None:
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
