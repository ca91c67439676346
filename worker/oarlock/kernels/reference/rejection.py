"""The chance that a draft token is wrong, and when to stop drafting. csrc/speculation/rejection.cuh has the model."""

from torch import Tensor

from oarlock.kernels.state import ALTERNATES, DeviceState

_FIRST_ERROR, _LEARNING_RATE, _MOST_LOG_ERROR = 0.6, 0.04, 2


def gaps(state: DeviceState, slot: int, first: int, count: int) -> Tensor:
    """Of the draft tokens from position `first` on."""
    return state.gaps[slot].roll(-(first % ALTERNATES))[:count]


def _rejection_probabilities(state: DeviceState, slot: int, first: int, count: int) -> Tensor:
    return 0.5 * (-gaps(state, slot, first, count) / (_FIRST_ERROR * state.log_errors[slot].exp())).exp()


def is_confident(state: DeviceState) -> bool:
    """Enough for one more draft token."""
    drafted, segments = int(state.drafted), state.segments[: int(state.segment_count)].tolist()
    confidence = sum(
        float((1 - _rejection_probabilities(state, slot, int(state.lengths[slot]) + 1, drafted)).prod())
        for slot, *_, drafts in segments
        if drafted < drafts
    )
    return confidence > float(state.confidence_floor) * len(segments)


def calibrate(state: DeviceState, slot: int, first: int, made: int, accepted: int) -> None:
    surprise = int(accepted < made) - _rejection_probabilities(state, slot, first, min(accepted + 1, made)).sum()
    state.log_errors[slot].add_(_LEARNING_RATE * surprise).clamp_(-_MOST_LOG_ERROR, _MOST_LOG_ERROR)
