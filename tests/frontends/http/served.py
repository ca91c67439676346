"""The real driver and its HTTP port, before a stand-in replica that says what a test tells it to."""

import json
from contextlib import contextmanager
from urllib.parse import urlsplit

from oarlock import Client
from tests.serving.expect import http
from tests.serving.stand_in import driven

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {  # The same call of each API.
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO},
}


class Served:
    """After its answer, the replica falls silent."""

    answer = ()

    def script(self, request):
        yield from self.answer
        while True:
            yield None

    @property
    def replica(self):
        return self.crew[-1]

    @property
    def last(self):
        return self.replica.requests[-1]

    def say(self, text):
        self.answer = self.encoder.tokenizer.encode(text, add_special_tokens=False).ids

    def get(self, path, key="one"):
        status, text = http(self.url + path, key=key)
        return status, text and json.loads(text)

    def post(self, path, body=None, key="one", **fields):
        """The status, and the reply's JSON or for a stream the list of its events' data."""
        data = body if isinstance(body, bytes) else json.dumps(BODIES.get(path, {}) | (body or {}) | fields).encode()
        status, text = http(self.url + path, data, key)
        if not text.startswith(("data:", "event:")):
            return status, json.loads(text)
        lines = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
        return status, [json.loads(line) for line in lines if line != "[DONE]"]

    def ok(self, path, body=None, **fields):
        status, reply = self.post(path, body, **fields)
        assert status == 200, reply
        return reply

    def refusal(self, path, body=None, status=400, **fields):
        got, reply = self.post(path, body, **fields)
        assert got == status, reply
        return reply["error"]["message"]


@contextmanager
def served(host, folder, files=None, settings=None, **options):
    state, settings = Served(), {"openai_port": 0, "api_key": ("one", "two")} | (settings or {})
    with driven(host, folder, state.script, files, settings=settings, **options) as (_, state.crew):
        driver = state.crew.driver
        state.url, state.service, state.encoder = driver.http_url, driver.service, driver.service.model.encoder
        state.address = "127.0.0.1", urlsplit(state.url).port
        with Client(driver.address, api_key="one") as state.grpc:
            yield state
