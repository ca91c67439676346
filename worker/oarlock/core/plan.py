"""One step's work as the scheduler hands it to every rank's runner, and what comes back.

Each running request has a *slot* on the device, which holds its tokens, its length, its page table and its sampling
state. A sampled token is appended there by the device, so the next step can be planned before the host has seen it.
"""

from typing import NamedTuple

from msgspec import Struct

from oarlock.core.arithmetic import ceil_div
from oarlock.core.cache import PAGE_TOKENS as PAGE_TOKENS
from oarlock.core.layout import PoolLayout
from oarlock.core.requests import Sampling

STEPS_IN_FLIGHT = 2
NO_ADAPTER = -1
STATE_TABLE = -1  # As a grant's table: the pages of a recurrent state.
CONTINUE = -1  # As a segment's start: go on from the slot's length on the device.
REPEAT = -2  # Likewise, from the position before that. Only a draft model's segments do.
MAX_VERIFY_SEGMENTS = 16  # The most that a verify step has.
LONGEST_MATCH = 16  # Lookup compares no more of a slot's latest tokens.
REJECTED = -2  # As a result's token: it came after a rejected draft token.
NOT_DRAFTED = -3  # Likewise: the draft had stopped before it.


class Admission(Struct, frozen=True, array_like=True):
    """Fills a slot. After a preemption, token_ids runs past prompt_tokens into the output so far."""

    slot: int
    token_ids: list[int]
    prompt_tokens: int
    sampling: Sampling
    score: bool = False
    adapter: int = NO_ADAPTER  # A slot of the adapter pool.
    long_rope: bool = False  # Every position of this slot uses the long frequencies.
    constrained: bool = False  # Its tokens are drawn under masks.
    origin: int = 0  # Where its first segment starts.


class PageGrant(Struct, frozen=True, array_like=True):
    """Sets one of a slot's page tables from entry `index` on."""

    slot: int
    index: int
    pages: list[int]
    table: int = 0


class PageCopy(Struct, frozen=True, array_like=True):
    """From a snapshot to a new slot's checkpoint, or from a checkpoint to a snapshot."""

    sources: list[int]
    targets: list[int]


class Snapshot(Struct, frozen=True, array_like=True):
    """The slot's segment also writes its recurrent state before `position` to `pages`."""

    slot: int
    position: int
    pages: list[int]


class Rewind(Struct, frozen=True, array_like=True):
    """Takes a slot back to `length` computed tokens, after a segment whose mask came too late."""

    slot: int
    length: int


class Segment(Struct, frozen=True, array_like=True):
    """Computes `count` of a slot's tokens from position `start`; the last `logits` of them yield a token each."""

    slot: int
    start: int
    count: int
    logits: int


class VerifyStep(Struct, frozen=True, array_like=True):
    """All but the first of each segment's tokens are draft tokens. Its slot advances past the accepted ones."""

    proposer: str  # Its profile's name.
    alternates: int = 0  # Room for so many in each segment. They also take the room of tokens not drafted.
    confidence_floor: float = 0  # A draft stops when the segments' mean chance of no rejection is down to this.


class AdapterLoad(Struct, frozen=True, array_like=True):
    """Overwrites a slot of the adapter pool with an adapter that every rank has read."""

    adapter_slot: int
    adapter: int


class StepPlan(Struct, frozen=True, tag=True, omit_defaults=True):
    """Admissions are applied before grants, and segments after all the rest. A slot has at most one segment."""

    admissions: list[Admission]
    grants: list[PageGrant]
    segments: list[Segment]
    adapter_loads: list[AdapterLoad] = []
    verify: VerifyStep | None = None
    rewinds: list[Rewind] = []
    copies: list[PageCopy] = []  # In order: one's source may be evicted for a later one's target.
    snapshots: list[Snapshot] = []


def mask_words(token_limit: int) -> int:
    """A mask allows token t if bit t % 32 of its word t // 32 is set."""
    return ceil_div(token_limit, 32)


class StepResult(NamedTuple):
    """One entry for each position that had logits, in the order of the plan's segments."""

    token_ids: list[int]  # Sampled, or for a scored slot its next token. -1 if not finite, REJECTED or NOT_DRAFTED.
    logprobs: list[float]  # Meaningful only where the slot asked for logprobs or is scored.
    top_logprobs: dict[int, list[tuple[int, float]]]  # By entry, for those whose slot asked for one or more.


class StepLimits(Struct, frozen=True):
    """What the runner's buffers were sized for. No plan may exceed it."""

    slots: int
    tokens: int  # In a step; at least `slots`.
    logits: int  # In a step; at least `slots`.
    max_context: int
    layout: PoolLayout = PoolLayout()
    lookahead: int = 0  # What is cached for a position depends on so many later tokens: one, with a paired head.

    @property
    def alternates(self) -> bool:
        """A recurrent state cannot branch, and a paired head follows only the tokens that were drafted."""
        return not self.layout.state_pages and not self.lookahead
