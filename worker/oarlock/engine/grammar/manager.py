"""Takes constrained requests through rank 0's loop: their tokens go to the mask worker, and its masks to the runner."""

import logging
import os
import time
from dataclasses import dataclass
from multiprocessing.connection import wait

from oarlock.comm.channel import Channel
from oarlock.core.messages import HEARTBEAT_SECONDS
from oarlock.core.requests import Finish, Output, Request
from oarlock.engine.grammar.messages import Advance, Answer, Close, Open, Setup
from oarlock.engine.grammar.process import MaskWorkerProcess
from oarlock.runner.resample import Mask
from oarlock.runner.runner import Runner
from oarlock.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)

# A step's masks get this long even if the device has nothing left to do, since the last in line need not be slow.
_LEAST_SECONDS, _SECONDS_A_MASK = 0.001, 50e-6


@dataclass(slots=True)
class _Constrained:
    request: Request
    output_ids: list[int]
    compiled: bool = False  # By the present worker.
    retried: bool = False


class GrammarManager:
    """The worker starts with the first constrained request, so a server that gets none spends nothing on it."""

    def __init__(self, setup: Setup, vocabulary: bytes, scheduler: Scheduler, runner: Runner) -> None:
        self._setup = setup
        self._vocabulary = vocabulary
        self._scheduler = scheduler
        self._runner = runner
        self._worker: MaskWorkerProcess | None = None
        self._requests: dict[int, _Constrained] = {}
        self._masks: dict[int, Mask] = {}  # In the worker's memory, for the requests that the scheduler has.
        self._errors: list[Output] = []
        self._patient_until = 0.0

    @property
    def idle(self) -> bool:
        return not (self._requests or self._errors)

    def submit(self, request: Request) -> None:
        """The scheduler gets it with its first mask, so it holds no slot while its constraint compiles."""
        if self._worker and not self._requests:  # It may have died while it had no work.
            self._worker.receive()
            if self._worker.died:
                self.close()
        self._requests[request.id] = entry = _Constrained(request, request.output_ids.copy())
        self._open(entry)

    def cancel(self, request_id: int) -> None:
        self._masks.pop(request_id, None)
        if self._requests.pop(request_id, None) and self._worker:
            self._worker.send(Close(request_id))

    def poll(self) -> None:
        """Tells the scheduler of the masks that have come."""
        if self._requests and (worker := self._worker):
            for answer in worker.receive():
                if answer.id in self._requests:
                    self._take(answer, worker.masks[answer.mask_index])

    def advance(self, outputs: list[Output]) -> list[Output]:
        """Orders the masks that follow a step's outputs. Returns the last outputs of requests that cannot go on."""
        tokens = {}
        for output in outputs if self._requests else ():
            if output.finish:
                self.cancel(output.id)
            elif entry := self._requests.get(output.id):
                [tokens[output.id]] = output.token_ids
                entry.output_ids += output.token_ids
        if self._worker and self._worker.died:  # Only here is every drawn token known.
            self._replace_worker()
        elif self._worker and tokens:
            self._worker.send(Advance(tokens))
            self._patient_until = time.perf_counter() + _LEAST_SECONDS + len(tokens) * _SECONDS_A_MASK
        errors, self._errors = self._errors, []
        return errors

    def settle(self) -> None:
        """Ends the step that awaits masks, with those that come before the device would stand idle."""
        scheduler = self._scheduler
        self.poll()
        while scheduler.masks.missing and (time.perf_counter() < self._patient_until or not self._runner.starved):
            os.sched_yield()  # A sleep would overshoot by a large part of a step.
            self.poll()
        self._runner.resample({slot: self._masks[request_id] for slot, request_id in scheduler.masks.settle().items()})

    def wait(self, driver: Channel) -> None:
        """Until the worker or the driver has something to say, and for less than a heartbeat."""
        if self._worker:
            wait([self._worker.channel.fileno(), driver.fileno()], HEARTBEAT_SECONDS / 2)

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _open(self, entry: _Constrained) -> None:
        request = entry.request
        assert request.constraint
        self._worker = self._worker or MaskWorkerProcess(self._setup, self._vocabulary)
        self._worker.send(Open(request.id, request.constraint, entry.output_ids.copy(), request.client))

    def _take(self, answer: Answer, mask: Mask) -> None:
        if answer.error:
            return self._end(answer.id, "refused", answer.error)
        entry = self._requests[answer.id]
        if answer.id in self._masks:
            self._scheduler.note_mask(answer.id, ready=True)
        else:
            self._scheduler.submit(entry.request)
        self._masks[answer.id], entry.compiled = mask, True

    def _replace_worker(self) -> None:
        """Those that it was compiling may have killed it. The others go on from their output so far."""
        froze = bool(self._worker and self._worker.froze)
        log.warning("The mask worker %s, with %d requests open", "froze" if froze else "died", len(self._requests))
        self.close()
        for request_id, entry in list(self._requests.items()):
            if not entry.compiled and (entry.retried or not froze):  # It may have frozen before they came.
                self._end(request_id, "failed", "the mask worker died while it compiled this request's constraint")
            entry.retried = not entry.compiled
        for request_id, entry in self._requests.items():
            entry.compiled = False
            if request_id in self._masks:  # The scheduler does not have the others yet.
                self._scheduler.note_mask(request_id, ready=False)
            self._open(entry)

    def _end(self, request_id: int, finish: Finish, error: str) -> None:
        self._scheduler.cancel(request_id)
        self.cancel(request_id)
        self._errors.append(Output(request_id, [], finish=finish, error=error))
