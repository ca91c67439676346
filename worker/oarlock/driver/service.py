"""The methods of oarlock.v1.Generation."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any

import grpc
from msgspec.structs import asdict

from oarlock.api import generation_pb2 as pb
from oarlock.api.limits import MAX_OPEN_CALLS
from oarlock.driver.call import Call
from oarlock.driver.errors import CallError
from oarlock.driver.fleet import Fleet
from oarlock.driver.intake import Intake
from oarlock.driver.model import ServedModel
from oarlock.driver.pacer import Pacer
from oarlock.driver.status import describe

_MAX_STATUS_CHARACTERS = 500  # A longer status may not fit a client's metadata limit.


class GenerationService:
    """On a disconnect or a deadline gRPC cancels the method's task, which closes its Call."""

    def __init__(self, model: ServedModel, intake: Intake, fleet: Fleet) -> None:
        self._model = model
        self._intake = intake
        self._fleet = fleet
        self._pacer = Pacer()
        self.open_calls = 0

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        async with self._admit(context, request.adapter) as (capacity, adapter):
            job = await self._intake.generation(request, capacity, adapter)
            with closing(Call(job, self._fleet.router, self._model.encoder, pacer=None)) as call:
                choices = [choice async for choice in call.completions()]
        return pb.GenerateResponse(choices=sorted(choices, key=lambda choice: choice.index))

    async def Stream(self, request: pb.GenerateRequest, context: Any) -> None:
        async with self._admit(context, request.adapter) as (capacity, adapter):
            job = await self._intake.generation(request, capacity, adapter)
            with closing(Call(job, self._fleet.router, self._model.encoder, self._pacer)) as call:
                async for completion in call.completions():
                    await context.write(completion)

    async def Score(self, request: pb.ScoreRequest, context: Any) -> pb.ScoreResponse:
        async with self._admit(context, request.adapter) as (capacity, adapter):
            job = await self._intake.scoring(request, capacity, adapter)
            token_ids = job.requests[0].token_ids
            if len(token_ids) == 1:
                return pb.ScoreResponse(token_ids=token_ids)
            with closing(Call(job, self._fleet.router, encoder=None, pacer=None)) as call:
                [scored] = [choice async for choice in call.completions()]
        return pb.ScoreResponse(token_ids=token_ids, logprobs=scored.logprobs, top_logprobs=scored.top_logprobs)

    async def GetModelInfo(self, request: pb.ModelInfoRequest, context: Any) -> pb.ModelInfo:
        async with self._admit(context):
            model, fleet = self._model, self._fleet
            return pb.ModelInfo(
                name=model.settings.served_model_name or model.settings.model,
                vocab_size=model.vocab_size,
                ranks=model.settings.gpus,
                replicas=model.settings.replicas,
                has_tokenizer=bool(model.encoder),
                has_chat_template=bool(model.encoder and model.encoder.template),
                used_pages=sum(replica.used_pages for replica in fleet.router.replicas),
                adapters=sorted(fleet.adapters.named),
                **asdict(fleet.require_open()),
            )

    async def GetStatus(self, request: pb.StatusRequest, context: Any) -> pb.Status:
        return describe(self._fleet)

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Any) -> pb.LoadAdapterResponse:
        async with self._admit(context):
            root = self._lora_folder()
            await self._fleet.adapters.load(request.name, root / request.path, root)
        return pb.LoadAdapterResponse()

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Any) -> pb.UnloadAdapterResponse:
        async with self._admit(context):
            self._lora_folder()
            self._fleet.adapters.unload(request.name)
        return pb.UnloadAdapterResponse()

    def _lora_folder(self) -> Path:
        if not (folder := self._model.settings.lora_folder):
            raise CallError(grpc.StatusCode.FAILED_PRECONDITION, "the server was started without --lora-folder")
        return Path(folder).resolve()

    @asynccontextmanager
    async def _admit(self, context: Any, adapter: str = "") -> AsyncIterator[tuple[int, int | None]]:
        """Yields the longest sequence that fits and the adapter's id, and turns a CallError into the call's status."""
        self.open_calls += 1
        try:
            if self.open_calls > MAX_OPEN_CALLS:
                raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, f"the server has {MAX_OPEN_CALLS} calls open")
            capacity = self._fleet.require_open().max_context
            with self._fleet.adapters.use(adapter) as adapter_id:
                yield capacity, adapter_id
        except CallError as error:
            await context.abort(error.code, str(error)[:_MAX_STATUS_CHARACTERS])
        finally:
            self.open_calls -= 1
