"""What the scheduler remembers of a plan until its result comes."""

from dataclasses import dataclass

from oarlock.core.plan import Segment
from oarlock.scheduler.sequence import Sequence
from oarlock.scheduler.speculation.policy import VerifyChoice


@dataclass(slots=True)
class Step:
    decodes: list[Sequence]  # Their results come first,
    chunks: list[tuple[Sequence, Segment]]  # and then those of the prompts' chunks.
    late: set[Sequence]  # Those whose mask missed the step, so that their results are void.
    long: bool = False  # Nothing is planned behind it, so that a request which comes meanwhile gets the next step.
    choice: VerifyChoice | None = None  # For a verify step,
    depths: tuple[int, ...] = ()  # with room for so many draft tokens after each of `decodes`.
