"""The ways to guess a row's next tokens. Each leaves its guesses in the slots' histories, for the one verifier."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Protocol

from oarlock.core.plan import MAX_VERIFY_SEGMENTS, ProposerName
from oarlock.kernels.limits import MAX_VERIFY_TOKENS
from oarlock.kernels.state import Purpose, StepShape
from oarlock.models.decoder import Decoder
from oarlock.runner.batch import padded, step_shapes

Work = dict[Hashable, Callable[[], None]]  # All that may be launched, each to become a graph.


class Proposer(Protocol):
    work: Work

    def propose(self, segments: int, depth: int, adapters: bool) -> list[Hashable]:
        """The work that makes up to `depth` guesses for each row."""

    def before_step(self, shape: StepShape) -> list[Hashable]:
        """The work that must come before a step without guesses."""


def stops_early(decoder: Decoder) -> bool:
    """Whether the device itself loops over a draft's guesses. A graph's loop cannot hold NCCL's nodes."""
    return decoder.context.shard.ranks == 1


def make_proposers(decoder: Decoder, draft: Decoder | None, token_limit: int) -> dict[ProposerName, Proposer]:
    if decoder.context.settings.speculation == "off" or decoder.context.limits.tokens < MAX_VERIFY_TOKENS:
        return {}
    if draft:  # A round of lookup would leave gaps in its keys and values.
        return {"draft": DraftModel(draft, min(token_limit, draft.spec.vocab_size))}
    proposers: dict[ProposerName, Proposer] = {"lookup": NgramLookup(decoder)}
    if any(projection.draft for projection in decoder.projections):
        proposers["draft"] = SelfDraft(decoder, token_limit)
    return proposers


class NgramLookup:
    """Guesses that what followed the latest tokens before will follow them again."""

    def __init__(self, decoder: Decoder) -> None:
        self.work: Work = {"lookup": decoder.context.backend.speculation.ngram_lookup}

    def propose(self, segments: int, depth: int, adapters: bool) -> list[Hashable]:
        return ["lookup"]

    def before_step(self, shape: StepShape) -> list[Hashable]:
        return []


class SelfDraft:
    """Decodes from the model's 4-bit copy, over the exact keys and values."""

    def __init__(self, decoder: Decoder, token_limit: int) -> None:
        shapes = step_shapes(decoder.context.limits, decoder.context.settings.adapter_slots > 0)
        guesses = [
            each._replace(purpose=Purpose.DRAFT)
            for each in shapes
            if each.decoding and each.tokens <= MAX_VERIFY_SEGMENTS
        ]
        self._sizes = sorted({shape.tokens for shape in guesses})
        self._loops = stops_early(decoder)
        self.work: Work = {shape: partial(decoder.step, shape, token_limit) for shape in guesses}
        if self._loops:
            self.work = {
                shape: partial(decoder.context.backend.speculation.draft_loop, one) for shape, one in self.work.items()
            }

    def propose(self, segments: int, depth: int, adapters: bool) -> list[Hashable]:
        launches = min(depth, 1) if self._loops else depth
        return [StepShape(padded(segments, self._sizes), True, adapters, Purpose.DRAFT)] * launches

    def before_step(self, shape: StepShape) -> list[Hashable]:
        return []


class DraftModel(SelfDraft):
    """Decodes from a smaller model. That has its own keys and values, in the same pages, and no adapters."""

    def __init__(self, draft: Decoder, token_limit: int) -> None:
        super().__init__(draft, token_limit)
        limits = draft.context.limits
        shapes = [shape._replace(purpose=Purpose.DRAFT_PREFILL) for shape in step_shapes(limits, adapters=False)]
        shapes += [self._catch_up(segments) for segments in self._sizes]
        self.work |= {shape: partial(draft.step, shape, token_limit) for shape in shapes}

    def propose(self, segments: int, depth: int, adapters: bool) -> list[Hashable]:
        return [self._catch_up(segments), *super().propose(segments, depth - 1, adapters=False)]

    def before_step(self, shape: StepShape) -> list[Hashable]:
        return [shape._replace(adapters=False, purpose=Purpose.DRAFT_PREFILL)]

    def _catch_up(self, segments: int) -> StepShape:
        """The first guess takes two tokens of each row: the last round may have accepted one that it never ran."""
        return StepShape(2 * padded(segments, self._sizes), purpose=Purpose.DRAFT)
