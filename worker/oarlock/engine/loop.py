"""The step loop: plan, launch, collect. The next step is launched before this one is awaited, so no GPU idles."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from oarlock.core.plan import STEPS_IN_FLIGHT, StepPlan, StepResult
from oarlock.core.requests import Output, Request
from oarlock.scheduler.scheduler import Scheduler


class Committed(NamedTuple):
    plan: StepPlan
    result: StepResult
    outputs: list[Output]


class StepLoop:
    def __init__(
        self, scheduler: Scheduler, launch: Callable[[StepPlan], None], collect: Callable[[], StepResult]
    ) -> None:
        """`collect` waits for the oldest plan that was launched."""
        self.in_flight: deque[StepPlan] = deque()
        self._scheduler = scheduler
        self._launch = launch
        self._collect = collect

    def step(self) -> Committed | None:
        """Launches a step if there is one, and commits the oldest unless another could first be launched.

        With constrained requests, the caller settles the masks before the next call.
        """
        if plan := self._scheduler.plan():
            self._launch(plan)
            self.in_flight.append(plan)
        return self.commit() if len(self.in_flight) >= (STEPS_IN_FLIGHT if plan else 1) else None

    def commit(self) -> Committed:
        """Waits for the oldest step in flight."""
        result = self._collect()
        return Committed(self.in_flight.popleft(), result, self._scheduler.commit(result))

    def run(self, requests: Iterable[Request]) -> Iterator[Committed]:
        """Serves requests that have no constraint, until none is left."""
        for request in requests:
            self._scheduler.submit(request)
        while not self._scheduler.idle:
            if committed := self.step():
                yield committed
            elif not self.in_flight:
                raise RuntimeError("requests wait, yet nothing can run")
