"""What a caller can cost before its request is parsed, on both gRPC services."""

import gc
import logging
import random
import socket
import threading
import tracemalloc
from contextlib import ExitStack, suppress

import grpc
import h2.config
import h2.connection
import h2.events
import pytest

from oarlock import Client
from oarlock.api import generation_pb2 as pb
from oarlock.api import limits
from oarlock.frontends.grpc import gate, parsing
from oarlock.serving.requests import uploads
from tests.serving.expect import eventually, health, status
from tests.serving.stand_in import silent
from tests.support.wire import HEALTH, OURS, REFLECTION, UNKNOWN, VLLM, field, repeated

KEY = [("authorization", "Bearer k")]
KEYED = {"api_key": ("k", "other")}


def call(address, path, body, metadata=KEY):
    with grpc.insecure_channel(address) as channel:
        return list(channel.unary_stream(path)(body, metadata=metadata))


@pytest.mark.parametrize("path", [OURS, VLLM])
def test_a_strangers_request_is_not_read(drive, monkeypatch, path):
    monkeypatch.delattr(gate.Gate, "_read")
    with drive(settings=KEYED) as (client, _), status("UNAUTHENTICATED"):
        call(client.address, path, repeated(OURS, "messages", 4_000_000), metadata=None)


def test_entries_are_counted_before_they_are_parsed(drive):
    many = limits.MAX_FIELDS + 1
    with drive(settings=KEYED) as (client, _):
        for path, body, words in [
            (OURS, repeated(OURS, "messages", many), "messages has too many"),
            (OURS, repeated(OURS, "logit_bias", many, b"\x08\x01"), "logit_bias has too many"),
            (OURS, repeated(OURS, "choices.texts", many), "texts has too many"),
            (OURS, field(UNKNOWN, b"") * many, "an unknown field has too many"),
            (OURS, repeated(OURS, "token_ids", 2, bytes(limits.MAX_PACKED_BYTES // 2 + 1)), "token_ids is too long"),
            (VLLM, repeated(VLLM, "sampling_params.choice.choices", many), "choices has too many"),
            (VLLM, repeated(VLLM, "sampling_params.logit_bias", many), "logit_bias has too many"),
            (OURS, b"\xff", "not a valid oarlock.v1.GenerateRequest"),
            (OURS, b"\xff" * 2 * many, "not a valid oarlock.v1.GenerateRequest"),
            (HEALTH, field(1, b"x" * 5000), "the limit is 4096"),
            (REFLECTION, field(1, b"x" * 5000), "the limit is 4096"),
        ]:
            with status("INVALID_ARGUMENT", words):
                call(client.address, path, body)
        longest = pb.GenerateRequest(prompt="a", max_tokens=1, messages=[{"content": "a" * 40}] * limits.MAX_MESSAGES)
        with status("INVALID_ARGUMENT", "exactly one of"):
            call(client.address, OURS, longest.SerializeToString())


def test_counting_agrees_with_protobuf_and_survives_any_damage():
    request = pb.GenerateRequest(token_ids=[1, 300], messages=[{"role": "r"}] * 3, top_p=0.5, logit_bias={7: 1}, seed=9)
    body, rng = request.SerializeToString(), random.Random(0)
    expected = ["token_ids", *["messages"] * 6, "seed", "top_p", *["logit_bias"] * 3]
    assert sorted(parsing._fields(body, request.DESCRIPTOR)) == sorted(expected)
    for _ in range(2000):
        damaged = bytes(rng.randrange(256) if rng.random() < 0.1 else byte for byte in body)
        with suppress(parsing.DecodeError, parsing.InvalidArgument):
            assert len(list(parsing._fields(damaged, request.DESCRIPTOR))) <= len(body)


@pytest.mark.parametrize("path", [OURS, VLLM])
def test_a_refused_request_is_freed_at_once(drive, path):
    body = repeated(path, "prompt" if path == OURS else "text", 1, b"a" * (limits.MAX_PROMPT_CHARACTERS + 1))
    with drive(settings=KEYED) as (client, _), ExitStack() as stack:
        gc.collect()
        gc.disable(), stack.callback(gc.enable)
        tracemalloc.start(), stack.callback(tracemalloc.stop)
        for _ in range(4):
            with status("INVALID_ARGUMENT", "characters"):
                call(client.address, path, body)
        eventually(lambda: tracemalloc.get_traced_memory()[0] < len(body))


def test_a_request_that_never_arrives_is_timed_out_and_holds_up_no_other_client(drive_crew, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_SECONDS", 1)
    monkeypatch.setattr(limits, "KEYLESS_UPLOAD_SECONDS", 1)
    over = threading.Event()
    with drive_crew(settings=KEYED) as (client, crew), grpc.insecure_channel(client.address) as channel:
        paths = [OURS, VLLM] * limits.MAX_UPLOADS + [HEALTH, REFLECTION]
        stalled = [channel.stream_stream(path)(iter(over.wait, True), metadata=KEY) for path in paths]
        with Client(client.address, api_key="other") as other:  # On a connection of its own.
            assert other.generate("a", max_tokens=1).text == "a" and health(client.address) == "SERVING"
        for each in stalled:
            with status("INVALID_ARGUMENT", "did not arrive within 1 s"):
                next(each)
        over.set()
        assert not crew.driver.service.uploads._senders


def test_open_calls_hold_a_bounded_number_of_bytes(drive, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 4 << 20)
    padded = pb.GenerateRequest(prompt="a").SerializeToString() + field(UNKNOWN, bytes(7 << 18))
    with drive(silent, settings=KEYED) as (client, replica), grpc.insecure_channel(client.address) as channel:
        start = channel.unary_stream(OURS)
        first = start(padded, metadata=KEY)
        eventually(lambda: len(replica.open) == 1)
        with status("RESOURCE_EXHAUSTED", "this client has"):
            next(start(padded, metadata=KEY))
        others = start(padded, metadata=[("authorization", "Bearer other")])
        eventually(lambda: len(replica.open) == 2)
        first.cancel(), others.cancel()
        eventually(lambda: not replica.open)
        again = start(padded, metadata=KEY)
        eventually(lambda: replica.open and again.is_active())


@pytest.mark.parametrize("ending", [b"\r", b"\r\n", b"\0", b"\xa0", b"\xff\xfe", b" \t"])
def test_a_malformed_key_reaches_no_log(drive, caplog, capfd, ending):
    settings = {"api_key": ("k",), "log_requests": True}
    with caplog.at_level(logging.INFO), drive(settings=settings) as (client, _):
        host, port = client.address.split(":")
        unchecked = h2.config.H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
        with socket.create_connection((host, port), timeout=10) as wire:
            connection, events = h2.connection.H2Connection(unchecked), []
            connection.initiate_connection()
            headers = {":method": "POST", ":scheme": "http", ":path": OURS, ":authority": host, "te": "trailers"}
            headers |= {"content-type": "application/grpc", "authorization": b"Bearer hunter2" + ending}
            connection.send_headers(1, headers.items())
            connection.send_data(1, bytes(5), end_stream=True)
            wire.sendall(connection.data_to_send())
            while not any(isinstance(event, h2.events.StreamEnded | h2.events.StreamReset) for event in events):
                events += connection.receive_data(wire.recv(1 << 16) or pytest.fail("no answer"))
    assert "hunter2" not in caplog.text + "".join(capfd.readouterr()) + repr(events)
