"""What a stranger, or a caller past a limit, can cost the server."""

import gc
import json
import logging
import socket
import tracemalloc
from contextlib import ExitStack

import pytest

from oarlock.api.limits import MAX_HELD_BYTES, MAX_MESSAGE_BYTES, MAX_PROMPT_CHARACTERS
from oarlock.frontends.http import body, server
from tests.frontends.http.served import BODIES, served
from tests.serving.expect import eventually

CHAT, TEXT, RESPONSES, MESSAGES = BODIES
HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: here\r\n"
KEYED = HEAD + b"authorization: Bearer one\r\n"


def opened(toy, data):
    connection = socket.create_connection(toy.address, timeout=20)
    connection.sendall(data)
    return connection


def first_line(toy, data):
    with opened(toy, data) as connection, connection.makefile("rb") as file:
        return file.readline().decode()


def test_the_key_and_the_length_are_checked_before_the_body_is_sent(toy):
    assert " 401 " in first_line(toy, HEAD + b"content-length: 1000\r\n\r\n")
    assert " 413 " in first_line(toy, KEYED + b"content-length: %d\r\n\r\n" % (MAX_MESSAGE_BYTES + 1))
    assert " 100 " in first_line(toy, KEYED + b"content-length: 9\r\nexpect: 100-continue\r\n\r\n")
    chunk = b"%x\r\n%b\r\n" % (1 << 20, b" " * (1 << 20))
    assert " 413 " in first_line(toy, KEYED + b"transfer-encoding: chunked\r\n\r\n" + chunk * 33)


def test_large_bodies_that_are_open_share_a_bound(toy):
    asks = KEYED + b"content-length: %d\r\nexpect: 100-continue\r\n\r\n" % MAX_MESSAGE_BYTES
    with ExitStack() as stack:
        for _ in range(MAX_HELD_BYTES // 4 // MAX_MESSAGE_BYTES):
            assert b" 100 " in stack.enter_context(opened(toy, asks)).recv(99)
        assert " 429 " in first_line(toy, asks)
        toy.ok(TEXT)
    eventually(lambda: " 100 " in first_line(toy, asks))


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_would_repeat_millions_of_entries_is_refused(toy, stream):
    assert "too large" in toy.refusal(TEXT, prompt=[5] * 900, echo=True, logprobs=20, n=128, stream=stream)


def test_too_much_text_is_refused_before_it_is_tokenized(toy, monkeypatch):
    monkeypatch.setattr(toy.encoder, "tokenizer", None)
    text = "a" * (MAX_PROMPT_CHARACTERS + 1)
    messages = {"messages": [{"role": "user", "content": text}]}
    for path, fields in [
        (CHAT, messages),
        (TEXT, {"prompt": text}),
        (RESPONSES, {"input": text}),
        (MESSAGES, messages),
    ]:
        assert f"the limit is {MAX_PROMPT_CHARACTERS}" in toy.refusal(path, fields)


def test_millions_of_entries_are_counted_and_not_parsed(toy, monkeypatch):
    for data in (
        b'{"messages": [%b{}]}' % (b"{}," * 10**6),
        b'{"logit_bias": {%b"1": 1}}' % (b'"1":1,' * 10**6),
        b'{"structured_outputs": {"choice": [%b""]}}' % (b'"",' * 3 * 10**6),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(body, "msgspec", None)
            assert "too many entries" in toy.refusal(CHAT, data, status=413)
    assert "messages has 9000 entries" in toy.refusal(CHAT, messages=[{}] * 9000)


@pytest.mark.parametrize(
    ("key", "field"), [(None, "prompt"), ("one", "prompt"), ("one", "unknown"), ("one", "cache_salt"), ("one", "regex")]
)
def test_a_refused_body_is_freed_without_a_collection(toy, key, field):
    large = {field: "a" * (9 << 20)}  # Each is refused at another stage.
    data = json.dumps({"prompt": "a"} | ({"structured_outputs": large} if field == "regex" else large)).encode()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(4):
            assert toy.post(TEXT, data, key)[0] in (400, 401)
        toy.get("/health")
        assert tracemalloc.get_traced_memory()[0] < len(data) // 2
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_malformed_header_puts_no_key_in_the_log(toy, caplog):
    caplog.set_level(logging.DEBUG)
    for line in (
        b"authorization: Bearer sesame\r\r\n",
        b"authorization : Bearer sesame\r\n",
        b"x-api-key: sesame\0\r\n",
        b"authorization: Bearer sesame" + b"e" * 9000 + b"\r\n",
    ):
        assert " 400 " in first_line(toy, HEAD + line + b"\r\n")
    assert "sesame" not in caplog.text


def test_requests_that_never_finish_are_timed_out(toy, monkeypatch):
    monkeypatch.setattr(server, "FIRST_REQUEST_SECONDS", 0.2)
    monkeypatch.setattr(body, "BODY_SECONDS", 0.2)
    assert first_line(toy, b"") == first_line(toy, HEAD) == ""
    assert " 408 " in first_line(toy, KEYED + b"content-length: 99\r\n\r\n{")


def test_idle_connections_make_room_for_new_ones(host, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "MAX_OPEN_CALLS", 20)
    monkeypatch.setattr(server, "FIRST_REQUEST_SECONDS", 600)
    with served(host, tmp_path) as toy, ExitStack() as stack:
        busy = stack.enter_context(opened(toy, KEYED + b"content-length: 2\r\nexpect: 100-continue\r\n\r\n"))
        assert b" 100 " in busy.recv(99)
        oldest = stack.enter_context(opened(toy, b"GET /health HTTP/1.1\r\nhost: here\r\n\r\n"))
        assert b" 200 " in oldest.recv(999)
        for _ in range(20):
            stack.enter_context(opened(toy, HEAD))
        assert oldest.recv(1) == b"" and toy.get("/health")[0] == 200
        busy.sendall(b"{}")
        assert b" 400 " in busy.recv(99)
