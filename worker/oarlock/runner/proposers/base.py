from abc import ABC, abstractmethod
from collections.abc import Hashable

from oarlock.core.speculation import ProposerProfile
from oarlock.kernels.state import StepShape
from oarlock.runner.batch import Work


class Proposer(ABC):
    """Its methods return keys of `work`, which the runner launches in order."""

    profile: ProposerProfile  # The runner adds its seconds.
    work: Work
    has_cache = False  # Of its own, which must not lack a position.

    @abstractmethod
    def propose(self, segments: int, depth: int, adapters: bool) -> list[Hashable]:
        """Drafts up to `depth` tokens for each segment, before a verify step."""

    def before_step(self, shape: StepShape) -> list[Hashable]:
        """What must come before a step that verifies nothing."""
        return []

    def after_step(self, shape: StepShape) -> list[Hashable]:
        """What must follow every step, once its tokens are final."""
        return []

    def draft_pass(self, segments: int) -> Hashable | None:
        """What to time for the cost of one more draft token each, if that costs anything."""
        return None
