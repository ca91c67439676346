"""The server as gRPC sees it: health, load, sizes, and clients that leave or stall."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from oarlock import AsyncClient, Client
from oarlock.api import generation_pb2 as pb
from oarlock.api import limits
from oarlock.api.generation_pb2_grpc import GenerationStub
from oarlock.core.errors import StartupError
from oarlock.frontends.driver import open_driver
from oarlock.frontends.grpc.service import SERVICE_NAME
from oarlock.serving.requests import admission, generation
from tests.serving.expect import eventually, health, status
from tests.serving.stand_in import silent
from tests.serving.toy import VOCAB_SIZE, toy_model


def without_replica(model):
    async def run(use):
        async with open_driver(model) as driver:
            await use(driver.address)

    return run


def test_model_info_and_reflection(drive):
    with drive(capacity=512) as (client, _), grpc.insecure_channel(client.address) as channel:
        assert client.model_info() == pb.ModelInfo(
            name="toy",
            vocab_size=VOCAB_SIZE,
            ranks=1,
            replicas=1,
            has_tokenizer=True,
            has_chat_template=True,
            max_context=512,
            kv_tokens=512,
            device_name="stand-in",
            weight_bytes=11,
            bytes_before_kv=22,
            step_bytes=33,
            pages=32,
        )
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert {"oarlock.v1.Generation", "grpc.health.v1.Health"} <= set(reflected.get_services())
        methods = DescriptorPool(reflected).FindServiceByName("oarlock.v1.Generation").methods_by_name
        assert set(methods) == {
            "Generate",
            "Stream",
            "Score",
            "GetModelInfo",
            "GetStatus",
            "LoadAdapter",
            "UnloadAdapter",
        }


def test_nothing_is_served_while_loading(host, tmp_path):
    with host(without_replica(toy_model(tmp_path))) as address, Client(address) as client:
        assert health(address) == health(address, SERVICE_NAME) == "NOT_SERVING"
        with status("UNAVAILABLE", "loading"):
            client.generate("a")


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost"])
def test_a_second_server_cannot_share_the_port(host, tmp_path, name):
    with host(without_replica(toy_model(tmp_path))) as address:
        port = int(address.rpartition(":")[2])
        second = without_replica(toy_model(tmp_path, host=name, port=port))
        with pytest.raises(StartupError, match=f"{name}:{port}"), host(second):
            pass


def test_a_client_that_leaves_cancels_its_requests(drive):
    with drive(context=10**6) as (client, replica):
        for leave in (lambda stream, own: stream.close(), lambda stream, own: own.close()):
            with Client(client.address) as own:
                stream = own.stream("a", n=2)
                next(stream)
                eventually(lambda: client.model_info().used_pages == 2)
                leave(stream, own)
                eventually(lambda: client.model_info().used_pages == 0)
        assert sorted(replica.cancelled) == [request.id for request in replica.requests]


def test_a_deadline_cancels_the_request(drive):
    with drive(silent) as (client, replica):
        with status("DEADLINE_EXCEEDED"):
            client.generate("a", timeout=0.5)
        with status("DEADLINE_EXCEEDED"):
            list(client.stream("a", timeout=0.5))
        eventually(lambda: len(replica.cancelled) == 2)


def test_a_stream_that_is_not_read_ends_and_harms_no_other(drive):
    with drive(context=10**9, burst=500) as (client, replica):
        stalled = client.stream("a", logprobs=20)
        next(stalled)
        eventually(lambda: replica.cancelled, seconds=60)
        assert client.generate("a", max_tokens=1000).text == "a" * 1000
        with status("RESOURCE_EXHAUSTED", "stopped reading"):
            list(stalled)


def test_large_messages_work_up_to_the_limit(drive, monkeypatch):
    tokens = 2_600_000  # Two bytes each.
    with drive(context=tokens + 1, burst=10_000, step_seconds=0) as (client, _):
        assert client.generate(token_ids=[200] * tokens, max_tokens=1).prompt_tokens == tokens
        assert len(client.score(token_ids=[200] * 900_000).logprobs) == 900_000 - 1  # Six bytes each.
        monkeypatch.setattr(generation, "MAX_REPLY_ENTRIES", 10_000)
        with status("RESOURCE_EXHAUSTED", "too large"):
            client.generate("a")
        with grpc.insecure_channel(client.address) as unlimited, status("RESOURCE_EXHAUSTED"):
            GenerationStub(unlimited).Generate(pb.GenerateRequest(prompt="a" * limits.MAX_MESSAGE_BYTES))


def test_others_are_served_while_a_huge_prompt_is_tokenized(drive):
    """Tokenizing stops at the context's length, so that is large too."""
    with drive(context=600_000) as (client, _), ThreadPoolExecutor() as threads:
        stream = client.stream("a")
        huge = threads.submit(client.generate, "Hello world " * 420_000)
        served = 0
        while not huge.done():
            assert health(client.address) == "SERVING"
            assert next(stream).text
            assert client.generate("Hello", max_tokens=1).text == "a"
            served += 1
        assert served > 10
        with status("INVALID_ARGUMENT", "context"):
            huge.result()


def test_a_burst_of_calls_is_served(drive, background):
    async def burst(address):
        async with AsyncClient(address) as client:
            return await asyncio.gather(*(client.generate("Hello", max_tokens=3) for _ in range(2000)))

    with drive() as (client, _):
        results = background(burst(client.address))
        while not results.done():
            assert health(client.address) == "SERVING"
            time.sleep(0.05)
        assert [result.text for result in results.result()] == ["aaa"] * 2000


def test_calls_past_the_limit_are_refused(drive, monkeypatch):
    monkeypatch.setattr(admission, "MAX_OPEN_CALLS", 1)
    with drive(context=10**6) as (client, replica):
        stream = client.stream("a")
        next(stream)
        with status("RESOURCE_EXHAUSTED", "calls open"):
            client.generate("a")
        stream.close()
        eventually(lambda: replica.cancelled)
        assert client.generate("a", max_tokens=1).text == "a"


@pytest.mark.full
def test_a_client_may_ping_through_a_long_silence(drive):
    def late(request):
        until = time.monotonic() + 90
        while time.monotonic() < until:
            yield None  # Steps go on, as in a long prefill.
        yield 5

    pings = [("grpc.keepalive_time_ms", 10_000), ("grpc.http2.max_pings_without_data", 0)]
    with drive(late) as (client, _), grpc.insecure_channel(client.address, pings) as channel:
        reply = GenerationStub(channel).Generate(pb.GenerateRequest(prompt="a", max_tokens=1))
    assert reply.choices[0].token_ids == [5]
