"""Puts the reference back end together."""

from collections.abc import Callable

from oarlock.kernels.interface import Backend
from oarlock.kernels.reference.ops import ReferenceOps
from oarlock.kernels.reference.sampling import ReferenceSampler
from oarlock.kernels.reference.speculation import ReferenceSpeculation
from oarlock.kernels.state import DeviceState


class _Eager:
    def compile_for(self, work: Callable[[], None]) -> None:
        """There is nothing to compile."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work


def reference_backend(state: DeviceState) -> Backend:
    return Backend(state, ReferenceOps(state), ReferenceSampler(state), ReferenceSpeculation(state), _Eager())
