"""How a rank ended, ordered so that the least of a group's failures is the one to report."""

import time
import traceback
from dataclasses import dataclass, field
from enum import IntEnum

_LOST_PEER_SIGNS = ("gloo/transport", "ncclRemoteError")  # Neither library has an exception type for it.


class Evidence(IntEnum):
    """One rank's failure makes the others fail too. The lower the value, the likelier that it was the cause."""

    EXPLAINED = 0
    DIED = 1
    RAISED = 2
    LOST_PEER = 3


@dataclass(frozen=True, order=True)
class Failure:
    evidence: Evidence
    when: float = field(default_factory=time.time, kw_only=True)
    message: str


def raised(rank: int, error: Exception) -> Failure:
    when = time.time()
    evidence = Evidence.LOST_PEER if any(sign in str(error) for sign in _LOST_PEER_SIGNS) else Evidence.RAISED
    return Failure(evidence, f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}", when=when)
