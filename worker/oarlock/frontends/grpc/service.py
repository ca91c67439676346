"""The methods of oarlock.v1.Generation."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from oarlock.api import generation_pb2 as pb
from oarlock.frontends.grpc import messages
from oarlock.frontends.grpc.calls import admit, authenticate
from oarlock.serving.service import Service

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Generation"].full_name

_Result = TypeVar("_Result")
_Reply = TypeVar("_Reply")


class GenerationService:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        async with (
            admit(self._service, context, "Generate", request.request_id) as call,
            self._service.generate(call, messages.read_generate_request(request, stream=False)) as events,
        ):
            choices = [event async for event in events]
            return await _write_whole(messages.generate_response, choices, request.logprobs + request.prompt_logprobs)

    async def Stream(self, request: pb.GenerateRequest, context: Any) -> None:
        async with (
            admit(self._service, context, "Stream", request.request_id) as call,
            self._service.generate(call, messages.read_generate_request(request, stream=True)) as events,
        ):
            await context.send_initial_metadata(())  # The client deals with it while the prompt is computed.
            async for event in events:
                await context.write(messages.completion(event))

    async def Score(self, request: pb.ScoreRequest, context: Any) -> pb.ScoreResponse:
        async with admit(self._service, context, "Score", request.request_id) as call:
            scores = await self._service.score(call, messages.read_score_request(request))
            return await _write_whole(messages.score_response, scores, request.logprobs)

    async def GetModelInfo(self, request: pb.ModelInfoRequest, context: Any) -> pb.ModelInfo:
        async with admit(self._service, context, "GetModelInfo"):
            return messages.model_info(self._service)

    async def GetStatus(self, request: pb.StatusRequest, context: Any) -> pb.Status:
        await authenticate(self._service, context)
        return messages.status(self._service.fleet)

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Any) -> pb.LoadAdapterResponse:
        async with admit(self._service, context, "LoadAdapter"):
            await self._service.load_adapter(request.name, request.path)
        return pb.LoadAdapterResponse()

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Any) -> pb.UnloadAdapterResponse:
        async with admit(self._service, context, "UnloadAdapter"):
            self._service.unload_adapter(request.name)
        return pb.UnloadAdapterResponse()


async def _write_whole(write: Callable[[_Result], _Reply], result: _Result, top_logprobs: int) -> _Reply:
    """Top logprobs are a message for each token, which in a long reply would hold up the loop."""
    return await asyncio.to_thread(write, result) if top_logprobs else write(result)
