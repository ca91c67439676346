"""The methods of oarlock.v1.Generation."""

from contextlib import closing
from pathlib import Path
from typing import Any

import grpc
from msgspec.structs import asdict

from oarlock.api import generation_pb2 as pb
from oarlock.api.limits import MAX_CHOICES
from oarlock.serving.errors import CallError
from oarlock.serving.fleet.fleet import Fleet
from oarlock.serving.fleet.status import describe
from oarlock.serving.model import ServedModel
from oarlock.serving.requests.admission import Gate
from oarlock.serving.requests.generation import Call
from oarlock.serving.requests.intake import Intake
from oarlock.serving.requests.pacer import Pacer
from oarlock.serving.requests.visit import CallContext


def places(choices: int) -> int:
    """What a call takes of the queue. One with an invalid `n` is refused a little later, and for that reason."""
    return choices if 1 <= choices <= MAX_CHOICES else 1


class GenerationService:
    """On a disconnect or a deadline gRPC cancels the method's task, which closes its Call."""

    def __init__(self, model: ServedModel, intake: Intake, fleet: Fleet, gate: Gate) -> None:
        self._model = model
        self._intake = intake
        self._fleet = fleet
        self._pacer = Pacer()
        self._gate = gate

    async def start(self, request: pb.GenerateRequest, visit: CallContext, streamed: bool) -> Call:
        job = await self._intake.generation(request, visit)
        return Call(job, self._fleet.router, self._model.encoder, self._pacer if streamed else None)

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        async with self._gate.admit(
            context, "Generate", places(request.n), request.adapter, request.request_id
        ) as visit:
            with closing(await self.start(request, visit, streamed=False)) as call:
                choices = [choice async for choice in call.completions()]
        return pb.GenerateResponse(choices=sorted(choices, key=lambda choice: choice.index))

    async def Stream(self, request: pb.GenerateRequest, context: Any) -> None:
        async with self._gate.admit(context, "Stream", places(request.n), request.adapter, request.request_id) as visit:
            with closing(await self.start(request, visit, streamed=True)) as call:
                await context.send_initial_metadata(())  # The client deals with it while the prompt is computed.
                async for completion in call.completions():
                    await context.write(completion)

    async def Score(self, request: pb.ScoreRequest, context: Any) -> pb.ScoreResponse:
        async with self._gate.admit(context, "Score", 1, request.adapter, request.request_id) as visit:
            job = await self._intake.scoring(request, visit)
            token_ids = job.requests[0].token_ids
            if len(token_ids) == 1:
                return pb.ScoreResponse(token_ids=token_ids)
            with closing(Call(job, self._fleet.router, encoder=None, pacer=None)) as call:
                [scored] = [choice async for choice in call.completions()]
        return pb.ScoreResponse(token_ids=token_ids, logprobs=scored.logprobs, top_logprobs=scored.top_logprobs)

    async def GetModelInfo(self, request: pb.ModelInfoRequest, context: Any) -> pb.ModelInfo:
        async with self._gate.admit(context, "GetModelInfo"):
            model, fleet = self._model, self._fleet
            return pb.ModelInfo(
                name=model.name,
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
        await self._gate.authenticate(context)
        return describe(self._fleet)

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Any) -> pb.LoadAdapterResponse:
        async with self._gate.admit(context, "LoadAdapter"):
            root = self._lora_folder()
            await self._fleet.adapters.load(request.name, root / request.path, root)
        return pb.LoadAdapterResponse()

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Any) -> pb.UnloadAdapterResponse:
        async with self._gate.admit(context, "UnloadAdapter"):
            self._lora_folder()
            self._fleet.adapters.unload(request.name)
        return pb.UnloadAdapterResponse()

    def _lora_folder(self) -> Path:
        if not (folder := self._model.settings.lora_folder):
            raise CallError(grpc.StatusCode.FAILED_PRECONDITION, "the server was started without --lora-folder")
        return Path(folder).resolve()
