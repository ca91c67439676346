"""The Service with no transport before it: what any front end gets without doing anything itself."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest

from oarlock.api import generation_pb2 as pb
from oarlock.serving.access import Credentials
from oarlock.serving.errors import CallError, ErrorKind
from oarlock.serving.types import ChatMessage, GenerateRequest, ScoreRequest
from tests.serving.stand_in import StandIn, driver_before, emits, logprob
from tests.serving.toy import ids, toy_model

KEY = Credentials("here", "one")
REPLY = ids("▁Hello", "▁world", "a")


@asynccontextmanager
async def serving(folder, **settings):
    """Yields the service, its replica, and the method, status and output tokens of each call that has ended."""
    replicas, ended = [], []

    async def start(addresses):
        replicas.append(await asyncio.to_thread(StandIn, addresses, emits(REPLY), 10**6))
        replicas[-1].start()

    async with driver_before(toy_model(folder, context=10**6, api_key=("one", "two"), **settings), start) as driver:
        service = driver.service
        service.admission.observer = lambda method, status, _, usage: ended.append(
            (method, status, usage.output_tokens)
        )
        yield service, replicas[0], ended


async def generate(service, credentials=KEY, **fields):
    with service.admit("Test", credentials) as call:
        async with service.generate(call, GenerateRequest(**fields)) as events:
            return [event async for event in events]


def test_a_stream_adds_up_to_the_whole_reply(tmp_path):
    async def run():
        async with serving(tmp_path) as (service, _, ended):
            fields = {"messages": [ChatMessage("user", "a")], "max_tokens": 3, "logprobs": 2}
            [whole], pieces = await generate(service, **fields), await generate(service, stream=True, **fields)
        assert (whole.text, whole.token_ids, whole.finish_reason) == (" Hello worlda", REPLY, "length")
        assert list(whole.logprobs.chosen) == [logprob(token) for token in REPLY]
        assert list(whole.logprobs.top()) == [([0, 1], [logprob(0), logprob(1)])] * 3
        assert "".join(piece.text for piece in pieces) == whole.text
        assert [top for piece in pieces for top in piece.logprobs.top()] == list(whole.logprobs.top())
        assert ended == [("Test", "OK", 3)] * 2

    asyncio.run(run())


def test_keys_checks_and_tenants_apply_and_refusals_are_counted(tmp_path):
    refusals = [
        (ErrorKind.UNAUTHENTICATED, {"credentials": Credentials("here")}),
        (ErrorKind.UNAUTHENTICATED, {"credentials": Credentials("here", "")}),
        (ErrorKind.INVALID_ARGUMENT, {"seed": -1}),
        (ErrorKind.INVALID_ARGUMENT, {"n": 0}),
        (ErrorKind.NOT_FOUND, {"adapter": "absent"}),
        (ErrorKind.RESOURCE_EXHAUSTED, {"n": 5}),
    ]

    async def run():
        async with serving(tmp_path, max_streams=1, max_queue=4) as (service, replica, ended):
            for kind, fields in refusals:
                with pytest.raises(CallError) as caught:
                    await generate(service, prompt="a", max_tokens=1, **fields)
                assert (caught.value.kind, ended.pop()) == (kind, ("Test", kind.name, 0))
            for key in ("one", "two", "one"):
                await generate(service, Credentials("here", key), prompt="a", max_tokens=1)
        one, two, again = (request.cache_salt for request in replica.requests)
        assert one == again != two

    asyncio.run(run())


def test_leaving_the_block_ends_the_request_and_frees_the_queue(tmp_path):
    async def run():
        async with serving(tmp_path, max_streams=1, max_queue=0) as (service, replica, _):
            with service.admit("Test", KEY) as call:
                async with service.generate(call, GenerateRequest(prompt="a", stream=True)) as events:
                    await anext(aiter(events))
            await generate(service, prompt="a", max_tokens=1)
        assert replica.cancelled == [replica.requests[0].id]

    asyncio.run(run())


def test_grpc_has_a_status_for_each_kind_and_the_service_a_field_for_each_of_its_fields():
    assert {kind.name for kind in ErrorKind} <= set(grpc.StatusCode.__members__)
    for message, request in ((pb.GenerateRequest, GenerateRequest), (pb.ScoreRequest, ScoreRequest)):
        assert set(message.DESCRIPTOR.fields_by_name) - {"request_id"} <= set(request.__struct_fields__)
