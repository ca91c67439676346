"""The methods of oarlock.v1.Generation."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any

import grpc
from msgspec.structs import asdict

from oarlock.api import generation_pb2 as pb
from oarlock.api.limits import MAX_OPEN_CALLS
from oarlock.driver.call import Call
from oarlock.driver.errors import CallError
from oarlock.driver.intake import Intake
from oarlock.driver.model import ServedModel
from oarlock.driver.pacer import Pacer
from oarlock.driver.replica import Replica

_MAX_STATUS_CHARACTERS = 500  # A longer status may not fit a client's metadata limit.


class GenerationService:
    """On a disconnect or a deadline gRPC cancels the method's task, which closes its Call."""

    def __init__(self, model: ServedModel, intake: Intake, replica: Replica) -> None:
        self._model = model
        self._intake = intake
        self._replica = replica
        self._pacer = Pacer()
        self._open_calls = 0

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        async with self._admit(context) as capacity:
            job = await self._intake.generation(request, capacity)
            with closing(Call(job, self._replica, self._model.encoder, pacer=None)) as call:
                choices = [choice async for choice in call.completions()]
        return pb.GenerateResponse(choices=sorted(choices, key=lambda choice: choice.index))

    async def Stream(self, request: pb.GenerateRequest, context: Any) -> None:
        async with self._admit(context) as capacity:
            job = await self._intake.generation(request, capacity)
            with closing(Call(job, self._replica, self._model.encoder, self._pacer)) as call:
                async for completion in call.completions():
                    await context.write(completion)

    async def Score(self, request: pb.ScoreRequest, context: Any) -> pb.ScoreResponse:
        async with self._admit(context) as capacity:
            job = await self._intake.scoring(request, capacity)
            token_ids = job.requests[0].token_ids
            if len(token_ids) == 1:
                return pb.ScoreResponse(token_ids=token_ids)
            with closing(Call(job, self._replica, encoder=None, pacer=None)) as call:
                [scored] = [choice async for choice in call.completions()]
        return pb.ScoreResponse(token_ids=token_ids, logprobs=scored.logprobs, top_logprobs=scored.top_logprobs)

    async def GetModelInfo(self, request: pb.ModelInfoRequest, context: Any) -> pb.ModelInfo:
        async with self._admit(context):
            model = self._model
            return pb.ModelInfo(
                name=model.settings.served_model_name or model.settings.model,
                vocab_size=model.vocab_size,
                ranks=model.settings.gpus,
                has_tokenizer=bool(model.encoder),
                has_chat_template=bool(model.encoder and model.encoder.template),
                used_pages=self._replica.used_pages,
                **asdict(self._replica.require_ready()),
            )

    @asynccontextmanager
    async def _admit(self, context: Any) -> AsyncIterator[int]:
        """Yields the longest sequence that the replica can hold, and turns a CallError into the call's status."""
        self._open_calls += 1
        try:
            if self._open_calls > MAX_OPEN_CALLS:
                raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, f"the server has {MAX_OPEN_CALLS} calls open")
            yield self._replica.require_ready().max_context
        except CallError as error:
            await context.abort(error.code, str(error)[:_MAX_STATUS_CHARACTERS])
        finally:
            self._open_calls -= 1
