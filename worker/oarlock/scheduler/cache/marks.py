"""A sequence's *marks*: the positions from which a later sequence is expected to resume.

The first is where it resumed itself. Recurrent layers take a snapshot at each of the others, and windows keep the
pages before them all.
"""

from bisect import insort

from oarlock.core.plan import PAGE_TOKENS
from oarlock.scheduler.sequence import Sequence

MOST_RECOMPUTED = 128  # Of the tokens that a sequence shares with a marked one.
_SPACING = 64  # The recurrent prefill kernel has a whole state only between its chunks.
_MOST_MARKS = 8


def mark_prompt(sequence: Sequence, origin: int) -> None:
    """Marks a little before the prompt's end, since the next turn of a chat may rewrite how this reply opens."""
    sequence.marks = [origin]
    if sequence.prefill_end - origin > MOST_RECOMPUTED:
        sequence.marks.append((sequence.prefill_end - _SPACING) // _SPACING * _SPACING)


def mark_fork(sequence: Sequence, common: int, other_length: int) -> int | None:
    """The mark that serves a prompt which parts from this one within a page of `common`. It may be too late for one."""
    earliest = min(common + PAGE_TOKENS - 1, other_length) - MOST_RECOMPUTED
    if near := [mark for mark in sequence.marks if earliest <= mark <= common]:
        return near[-1]
    mark = common // _SPACING * _SPACING
    # A late mask repeats a prompt's last position, which must not write the snapshot again.
    if len(sequence.marks) == _MOST_MARKS or not sequence.planned <= mark < sequence.prefill_end - 1:
        return None
    insort(sequence.marks, mark)
    return mark
