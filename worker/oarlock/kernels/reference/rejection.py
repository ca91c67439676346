"""The chance that a guess is wrong, and when to stop guessing. csrc/speculation/rejection.cuh explains the model."""

from torch import Tensor

from oarlock.kernels.state import ALTERNATES, DeviceState

_FIRST_ERROR, _LEARNING_RATE, _MOST_LOG_ERROR = 0.6, 0.04, 2


def gaps(state: DeviceState, slot: int, first: int, count: int) -> Tensor:
    """Of the guesses from position `first` on."""
    return state.gaps[slot].roll(-(first % ALTERNATES))[:count]


def _doubts(state: DeviceState, slot: int, first: int, count: int) -> Tensor:
    return 0.5 * (-gaps(state, slot, first, count) / (_FIRST_ERROR * state.log_errors[slot].exp())).exp()


def is_confident(state: DeviceState) -> bool:
    """Enough for one more guess."""
    drafted, rows = int(state.drafted), state.segments[: int(state.segment_count)].tolist()
    confidence = sum(
        float((1 - _doubts(state, slot, int(state.lengths[slot]) + 1, drafted)).prod())
        for slot, *_, guesses in rows
        if drafted < guesses
    )
    return confidence > float(state.confidence_floor) * len(rows)


def calibrate(state: DeviceState, slot: int, first: int, made: int, right: int) -> None:
    surprise = int(right < made) - _doubts(state, slot, first, min(right + 1, made)).sum()
    state.log_errors[slot].add_(_LEARNING_RATE * surprise).clamp_(-_MOST_LOG_ERROR, _MOST_LOG_ERROR)
