"""The routes that generate nothing, and what every route shares: keys, errors, metrics and the log."""

import http.client
import json
import logging
from contextlib import closing

import pytest

from oarlock.core.errors import StartupError
from tests.frontends.http.served import BODIES, HELLO, served
from tests.serving.expect import eventually
from tests.serving.expect import http as fetch
from tests.serving.stand_in import NON_FINITE
from tests.serving.toy import ids

CHAT, TEXT, RESPONSES, MESSAGES = BODIES
KEY = {"authorization": "Bearer one"}


def send(toy, method, path, body=None, **headers):
    with closing(http.client.HTTPConnection(*toy.address, timeout=30)) as connection:
        connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()


def test_health_needs_no_key_and_fails_during_a_drain_that_lets_a_stream_end(host, background, tmp_path):
    with served(host, tmp_path) as toy, closing(http.client.HTTPConnection(*toy.address, timeout=30)) as connection:
        assert toy.get("/health", key=None)[0] == 200
        toy.answer = ids("a")
        connection.request("POST", TEXT, json.dumps({"prompt": "a", "stream": True, "max_tokens": 2}), KEY)
        stream = connection.getresponse()
        drained = background(toy.service.drain(30))
        eventually(lambda: toy.get("/health", key=None)[0] == 503)
        assert "stopping" in toy.refusal(CHAT, status=503) and not drained.done()
        toy.answer, toy.replica.alive = ids("a", "b"), False  # Another replica goes on with it.
        assert stream.read().endswith(b"data: [DONE]\n\n")
        drained.result(10)


def test_models_have_their_context(toy):
    listed = toy.get("/v1/models")[1]["data"]
    assert [(each["id"], each["max_model_len"], each["parent"]) for each in listed] == [
        ("toy", 4096, None),
        ("tuned", 4096, "toy"),
    ]
    assert toy.get("/v1/models/tuned") == (200, listed[1])
    status, reply = toy.get("/v1/models/an/other")
    assert (status, reply["error"]["code"]) == (404, "model_not_found") and "an/other" in reply["error"]["message"]
    assert toy.get("/version")[1]["version"]


def test_tokenize_gives_the_ids_of_a_call_and_detokenize_their_text(toy):
    for path in (CHAT, TEXT):
        toy.ok(path)
        reply = toy.ok("/tokenize", BODIES[path], return_token_strs=True)
        assert (reply["tokens"], reply["count"]) == (toy.last.token_ids, len(toy.last.token_ids))
    assert "".join(reply["token_strs"]) == "<s> Hello"
    assert toy.ok("/detokenize", tokens=reply["tokens"][1:]) == {"prompt": "Hello"}
    assert toy.ok("/tokenize", prompt="a" * 5000)["count"] == 5002  # More than the context.
    assert "tokens" in toy.refusal("/detokenize", tokens=[-1])
    for path, counter in [(MESSAGES, "/count_tokens"), (RESPONSES, "/input_tokens")]:
        toy.ok(path)
        assert toy.ok(path + counter, BODIES[path])["input_tokens"] == len(toy.last.token_ids)


def test_adapters_load_and_unload_only_from_the_folder(toy):
    toy.ok("/v1/load_lora_adapter", lora_name="new", lora_path=".")
    assert toy.ok(CHAT, model="new")["model"] == "new" and toy.last.adapter is not None
    toy.ok("/v1/unload_lora_adapter", lora_name="new")
    assert "'new'" in toy.refusal(CHAT, model="new", status=404)
    assert "--lora-folder" in toy.refusal("/v1/load_lora_adapter", lora_name="out", lora_path="..", status=403)


def test_every_route_needs_the_key_in_either_header(toy):
    for path in [*BODIES, "/tokenize", "/detokenize", "/v1/load_lora_adapter", "/v1/messages/count_tokens", "/nothing"]:
        assert toy.post(path, key=None)[0] == toy.post(path, key="wrong")[0] == 401
    for path in ("/v1/models", "/v1/models/toy", "/version"):
        assert (toy.get(path, key=None)[0], send(toy, "GET", path, x_api_key="two")[0]) == (401, 200)


def test_errors_have_each_apis_shape(toy):
    assert toy.post(CHAT, key="wrong")[1] == {
        "error": {
            "message": "the API key is not valid",
            "type": "authentication_error",
            "param": None,
            "code": "invalid_api_key",
        }
    }
    assert toy.post(MESSAGES, key="wrong")[1] == {
        "type": "error",
        "error": {"type": "authentication_error", "message": "the API key is not valid"},
    }
    assert "stores no responses" in toy.get("/v1/responses/resp_1")[1]["error"]["message"]
    assert (toy.get(CHAT)[0], toy.post("/v1/embeddings")[0]) == (405, 404)
    for body in (b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"a":' * 10**4):
        assert "JSON object" in toy.refusal(TEXT, body)


def test_a_failure_in_the_middle_of_a_stream_is_its_last_event(toy):
    toy.answer = [*ids("a"), *[None] * 20, NON_FINITE]
    for path in BODIES:
        last = toy.ok(path, stream=True)[-1]
        assert "not finite" in last.get("response", last)["error"]["message"]
        assert "not finite" in toy.refusal(path, status=500)


def test_a_full_queue_answers_429(host, tmp_path):
    with served(host, tmp_path, settings={"max_streams": 4, "max_queue": 0}) as toy:
        assert "queue is full" in toy.refusal(CHAT, n=5, status=429)
        assert "queue is full" in toy.refusal(TEXT, prompt=["a"] * 5, status=429)


def test_a_wrong_key_model_or_value_is_counted_and_logged(toy, caplog):
    def count(status):
        name = f'oarlock_calls_total{{method="http.ChatCompletions",status="{status}"}} '
        lines = fetch(f"{toy.crew.driver.metrics_url}/metrics", key="one")[1].splitlines()
        return sum(float(line.removeprefix(name)) for line in lines if line.startswith(name))

    caplog.set_level(logging.INFO, "oarlock")
    for status, key, fields in [
        ("UNAUTHENTICATED", "wrong", {}),
        ("NOT_FOUND", "one", {"model": "other"}),
        ("INVALID_ARGUMENT", "one", {"top_p": 7}),
        ("INVALID_ARGUMENT", "one", {"messages": 1}),
        ("OK", "one", {}),
    ]:
        before, body = count(status), json.dumps({"messages": HELLO} | fields)
        _, headers, _ = send(toy, "POST", CHAT, body, authorization=f"Bearer {key}", x_request_id="mine")
        logged = caplog.records[-1].fields
        assert (logged["status"], logged["request_id"], headers["x-request-id"]) == (status, "mine", "mine")
        assert count(status) == before + 1


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("answer", [[], ids("a")])
def test_a_caller_that_leaves_frees_its_requests(toy, stream, answer):
    toy.answer, before = answer, len(toy.replica.requests)
    with closing(http.client.HTTPConnection(*toy.address)) as connection:
        connection.request("POST", TEXT, json.dumps({"prompt": ["a", "b"], "stream": stream}), KEY)
        eventually(lambda: len(toy.replica.requests) == before + 2)
    eventually(lambda: not toy.replica.open and not toy.service.admission.open_calls)


def test_only_listed_origins_may_call_from_a_browser(toy):
    asks = {"access_control_request_method": "POST", "access_control_request_headers": "authorization"}
    status, headers, _ = send(toy, "OPTIONS", CHAT, origin="https://app.example", **asks)
    assert (status, headers["access-control-allow-origin"]) == (204, "https://app.example")
    assert headers["access-control-allow-headers"] == "authorization"
    assert send(toy, "POST", CHAT, origin="https://app.example")[1]["access-control-allow-origin"]  # On a 401 too.
    status, headers, _ = send(toy, "OPTIONS", CHAT, origin="https://other.example", **asks)
    assert status == 403 and "access-control-allow-origin" not in headers
    unasked = {"origin": "https://other.example", "content_type": "text/plain"}
    assert send(toy, "POST", CHAT, json.dumps(BODIES[CHAT]), **unasked, **KEY)[0] == 403


def test_a_taken_port_stops_the_start(toy, host, tmp_path):
    with (
        pytest.raises(StartupError, match="cannot listen"),
        served(host, tmp_path, settings={"openai_port": toy.address[1]}),
    ):
        pass
