"""The constrained sequences of the latest plan, whose masks are made while its step runs."""

from oarlock.core.plan import Rewind, StepPlan
from oarlock.scheduler.mask_pace import MaskPace
from oarlock.scheduler.sequence import Sequence
from oarlock.scheduler.step import Step


class PendingMasks:
    def __init__(self) -> None:
        self._pending: list[tuple[Sequence, MaskPace, Step]] = []

    @property
    def missing(self) -> bool:
        return any(not (pace.ready or sequence.done) for sequence, pace, _ in self._pending)

    def expect(self, sequence: Sequence, pace: MaskPace, step: Step) -> None:
        """The step draws a token for the sequence."""
        self._pending.append((sequence, pace, step))

    def expect_decode(self, sequence: Sequence, pace: MaskPace, step: Step, plan: StepPlan) -> None:
        """Also takes back the token that the device drew without a mask, if the last one was late."""
        self.expect(sequence, pace, step)
        if pace.missed:
            plan.rewinds.append(Rewind(sequence.slot, sequence.planned))

    def settle(self) -> dict[int, int]:
        """The requests, by slot, whose masks are in time. The others will repeat their last position."""
        in_time = {}
        for sequence, pace, step in self._pending:
            if sequence.done:
                continue
            if pace.settle():
                in_time[sequence.slot] = sequence.request.id
            else:
                sequence.rewind()
                step.late.add(sequence)
        self._pending.clear()
        return in_time
