"""How a rank ended, ordered so that the least of a group's failures is the one to report."""

import time
from dataclasses import dataclass, field
from enum import IntEnum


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
