"""The calls that every front end adapts."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

from oarlock.api.limits import MAX_CHOICES
from oarlock.serving.access import Caller, Credentials
from oarlock.serving.errors import CallError, ErrorKind
from oarlock.serving.fleet.fleet import Fleet
from oarlock.serving.model import ServedModel
from oarlock.serving.requests.admission import Admission, CallContext
from oarlock.serving.requests.checks import check_id
from oarlock.serving.requests.generation import Generation
from oarlock.serving.requests.intake import Intake, Job
from oarlock.serving.requests.pacer import Pacer
from oarlock.serving.requests.uploads import Uploads
from oarlock.serving.types import GenerateRequest, PromptedRequest, ScoreRequest, Scores

_DRAIN_POLL_SECONDS = 0.05


class Service:
    """Whatever fails raises CallError. To end a call early, leave its blocks or cancel its task.

    with service.admit("Chat", credentials) as call:
        async with service.generate(call, request) as events:
            async for event in events: ...
    """

    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self.fleet = Fleet(model.settings)
        self.admission = Admission(model.settings, model.access, self.fleet)
        self.uploads = Uploads()
        self._intake = Intake(model)
        self._pacer = Pacer()

    @contextmanager
    def admit(
        self, method: str, sender: Credentials | Caller, request_id: str = "", timeout: float | None = None
    ) -> Iterator[CallContext]:
        """Checks the key and the server's state. The block is one call in the metrics and the log, under `method`.

        Parse a request within it, so that a stranger costs little and a malformed request is counted.
        """
        with self.admission.admit(method, sender, request_id, timeout) as call:
            check_id("request_id", request_id)
            yield call

    @asynccontextmanager
    async def generate(self, call: CallContext, request: GenerateRequest) -> AsyncIterator[Generation]:
        """Once the block begins, the request has passed its checks and is queued."""
        # A bad `n` is refused a little later, and for that reason.
        choices = request.n if request.n and 1 <= request.n <= MAX_CHOICES else 1
        with self.admission.reserve(call, choices), self.fleet.adapters.use(request.adapter) as adapter:
            job = await self._intake.generation(request, call, adapter)
            scores = None if job.prompt_logprobs is None else await self._run_scoring(job.prompt_scoring())
            pacer = self._pacer if request.stream else None
            with closing(Generation(job, self.fleet.router, pacer, scores)) as generation:
                yield generation

    async def score(self, call: CallContext, request: ScoreRequest) -> Scores:
        with self.admission.reserve(call, 1), self.fleet.adapters.use(request.adapter) as adapter:
            return await self._run_scoring(await self._intake.scoring(request, call, adapter))

    async def tokenize(self, call: CallContext, request: PromptedRequest) -> list[int]:
        """The prompt that `generate` or `score` would make of it, even if that is too long for them."""
        with self.admission.reserve(call, 1):
            return await self._intake.tokenize(request, call)

    async def load_adapter(self, name: str, path: str) -> None:
        """Within `admit`, as is the next. `path` is relative to --lora-folder."""
        root = self._lora_folder()
        await self.fleet.adapters.load(name, root / path, root)

    def unload_adapter(self, name: str) -> None:
        self._lora_folder()
        self.fleet.adapters.unload(name)

    async def drain(self, seconds: float) -> None:
        """Refuses new calls, and waits up to `seconds` for the open ones."""
        await self.fleet.refuse_calls()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.admission.open_calls:
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def stop(self) -> None:
        """Ends the calls that wait for a replica. Call it after the replicas have been let go."""
        await self.fleet.refuse_calls()
        self.fleet.router.fail_waiting(CallError(ErrorKind.UNAVAILABLE, "the model has stopped"))

    def close(self) -> None:
        self._intake.close()

    async def _run_scoring(self, job: Job) -> Scores:
        token_ids = job.requests[0].token_ids
        if len(token_ids) == 1:
            return Scores(token_ids, None)
        with closing(Generation(job, self.fleet.router, pacer=None)) as generation:
            [scored] = [event async for event in generation]
        return Scores(token_ids, scored.logprobs)

    def _lora_folder(self) -> Path:
        if not (folder := self.model.settings.lora_folder):
            raise CallError(ErrorKind.FAILED_PRECONDITION, "the server was started without --lora-folder")
        return Path(folder).resolve()
