"""One job's requests, from submitting them to the last event."""

import asyncio
import time
from collections.abc import AsyncIterator

from msgspec.structs import replace

from oarlock.api.limits import MAX_REPLY_ENTRIES, MAX_UNREAD_ENTRIES
from oarlock.core.requests import Output
from oarlock.serving.errors import CallError, ErrorKind
from oarlock.serving.fleet.router import Router, TrackedRequest
from oarlock.serving.requests.choice import Choice
from oarlock.serving.requests.intake import Job
from oarlock.serving.requests.pacer import Pacer
from oarlock.serving.types import CompletionEvent, Scores


class Generation:
    """Iterate over it for its events: with a pacer a stream, and without one each choice whole. It must be closed."""

    def __init__(self, job: Job, router: Router, pacer: Pacer | None, scores: Scores | None = None) -> None:
        self.prompt = scores or Scores(job.requests[0].token_ids, None)
        self._unsent_scores = scores
        self._job = job
        self._router = router
        self._pacer = pacer
        self._unread_limit = MAX_UNREAD_ENTRIES if pacer else MAX_REPLY_ENTRIES // len(job.requests)
        self._choices: list[Choice] = []
        self._tracked: list[TrackedRequest] = []
        self._sendable: dict[Choice, None] = {}  # A set that keeps its order.
        self._wake = asyncio.Event()
        self._generates = job.requests[0].max_tokens > 0
        self._begun = False
        self._error: CallError | None = None
        self._submit(0)

    async def __aiter__(self) -> AsyncIterator[CompletionEvent]:
        unfinished = len(self._job.requests)
        while unfinished:
            await self._wake.wait()
            self._wake.clear()
            error = self._error  # Whatever came before it is still sent.
            for choice in list(self._sendable):
                del self._sendable[choice]
                unfinished -= bool(choice.finish)
                scores, self._unsent_scores = self._unsent_scores, None
                yield replace(choice.take(), prompt=scores) if scores else choice.take()
            if error:
                raise error

    def abort(self) -> None:
        """For a task other than the one that iterates."""
        self.fail(CallError(ErrorKind.CANCELLED, "the request was aborted"))

    def note_start(self) -> None:
        self._job.usage.started_at = self._job.usage.started_at or time.monotonic()

    def add(self, index: int, output: Output) -> None:
        choice = self._choices[index]
        if output.finish == "non_finite":
            return self.fail(CallError(ErrorKind.INTERNAL, "the model's logits were not finite"))
        if output.error:
            kind = ErrorKind.INVALID_ARGUMENT if output.finish == "refused" else ErrorKind.INTERNAL
            return self.fail(CallError(kind, output.error))
        if choice.unread >= self._unread_limit:
            excess = "the client has stopped reading" if self._pacer else "the reply is too large for one message"
            return self.fail(CallError(ErrorKind.RESOURCE_EXHAUSTED, f"{excess}: {choice.unread} entries are unsent"))
        choice.add(output)
        if choice.finish:
            if not index:
                self._time_tokens()
            if self._generates:
                self._job.usage.finishes.append((choice.finish, len(self._tracked[index].output_ids)))
            self._router.cancel(self._tracked[index])  # After a stop string it is still running.
            self._sendable[choice] = None
            self._wake.set()
        elif self._pacer and choice not in self._sendable:
            self._sendable[choice] = None
            self._pacer.wake_soon(self._wake)
        if not self._begun:
            self._begun = True
            usage = self._job.usage
            usage.prompt_tokens += len(self._job.requests[0].token_ids)
            usage.cached_tokens += output.cached_tokens
            if self._generates and usage.first_token_at is None:
                usage.first_token_at = time.monotonic()
            self._wake.set()  # The first token waits for no flush.
            for other in range(1, len(self._job.requests)):  # Only now can they find the prompt in the prefix cache.
                if not self._error:
                    self._submit(other)

    def fail(self, error: CallError) -> None:
        self._error = error
        self._wake.set()
        self.close()

    def close(self) -> None:
        while self._tracked:  # They point back here, and a cycle would wait for a full collection.
            self._router.cancel(tracked := self._tracked.pop())
            self._job.usage.output_tokens += len(tracked.output_ids) if self._generates else 0

    def _time_tokens(self) -> None:
        usage, gaps = self._job.usage, len(self._tracked[0].output_ids) - 1
        if usage.first_token_at is not None and gaps:
            usage.seconds_between_tokens = (time.monotonic() - usage.first_token_at) / gaps

    def _submit(self, index: int) -> None:
        request, new_reader = self._job.requests[index], self._job.new_reader
        self._choices.append(Choice(index, len(request.token_ids), new_reader() if new_reader else None))
        self._tracked.append(tracked := TrackedRequest(request, self, index))
        if request.max_tokens or request.score:
            self._router.submit(tracked)
        else:
            self.add(index, Output(request.id, [], finish="length"))
