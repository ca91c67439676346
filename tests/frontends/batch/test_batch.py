"""Batch files, through the real driver to a stand-in replica."""

import json
import random

import pytest

from oarlock.core.errors import OarlockError
from oarlock.frontends.batch.files import open_results, read_lines
from oarlock.frontends.batch.run import run_batch
from oarlock.serving.access import Credentials
from tests.frontends.http.served import BODIES, served
from tests.serving.expect import eventually

CHAT, TEXT, *_ = BODIES


def request(custom_id, url=CHAT, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": BODIES.get(url, {}) | body})


class Batch:
    def __init__(self, toy, background, folder):
        self.toy, self._background = toy, background
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, *lines):
        self.input.write_text("\n".join(lines))

    def start(self, model="toy"):
        async def run():
            lines = read_lines(self.input, model)
            with open_results(self.output, lines) as results:
                left = [line for line in lines if line.id not in results.statuses]
                await run_batch(self.toy.service, Credentials("", "one"), left, results, lambda tokens: None)
            return len(left)

        return self._background(run())

    def run(self, model="toy"):
        """How many lines it ran."""
        return self.start(model).result(60)

    @property
    def results(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]


@pytest.fixture
def batch(host, background, tmp_path):
    with served(host, tmp_path, settings={"max_streams": 4, "max_queue": 4}) as toy:
        toy.say("Hello world</s>")
        yield Batch(toy, background, tmp_path)


def test_each_line_gets_the_reply_that_http_gives_and_a_bad_one_an_error(batch):
    good = [request(url, url) for url in BODIES]
    bad = {
        "not a JSON object": "{oops",
        "custom_id is missing": "{}",
        "is also that of line 1": request(CHAT),
        "url='/v1/embeddings'": request("url", "/v1/embeddings"),
        "top_p": request("value", top_p=9),
        "model='other'": request("model", model="other"),
    }
    batch.write(*good, "", *bad.values())
    batch.run()
    replies = {each["custom_id"]: each["response"]["body"] for each in batch.results if not each["error"]}
    assert replies.keys() == BODIES.keys()
    assert replies[CHAT]["choices"] == batch.toy.ok(CHAT)["choices"]
    messages = sorted(
        (each["error"]["message"] for each in batch.results if each["error"]),
        key=lambda text: int(text.split()[1][:-1]),
    )
    for number, (words, message) in enumerate(zip(bad, messages, strict=True), 6):
        assert message.startswith(f"line {number}: ") and words in message
    assert batch.run() == 0 and len(batch.results) == 10


def test_lines_wait_for_room_in_a_small_queue(batch):
    batch.write(*(request(index, TEXT, n=1 + index % 4) for index in range(60)))
    batch.run()
    assert {each["custom_id"]: len(each["response"]["body"]["choices"]) for each in batch.results} == {
        index: 1 + index % 4 for index in range(60)
    }


def test_a_run_cut_at_any_byte_resumes_with_nothing_lost_or_repeated(batch):
    batch.write(*(request(f"é{index}") for index in range(8)), "{oops", "{oops")
    batch.run()
    whole, pick = batch.output.read_bytes(), random.Random(0)
    ends = [index for index, byte in enumerate(whole) if byte == ord("\n")]
    for size in [0, 3, ends[2], ends[2] + 1, *pick.sample(range(len(whole)), 12)]:
        batch.output.write_bytes(whole[:size])
        finished = sum(end <= size for end in ends)
        assert batch.run() == 10 - finished
        assert batch.output.read_bytes().startswith(b"".join(whole.splitlines(keepends=True)[:finished]))
        assert sorted(each["id"] for each in batch.results) == sorted(
            json.loads(line)["id"] for line in whole.splitlines()
        )


def test_a_corrected_line_replaces_its_error_and_other_work_is_never_overwritten(batch):
    batch.write(request("a"), request("b", top_p=9))
    batch.run()
    batch.write(request("new"), request("a"), request("b"))
    assert batch.run() == 2
    assert sorted((each["custom_id"], each["error"]) for each in batch.results) == [
        ("a", None),
        ("b", None),
        ("new", None),
    ]
    for model, earlier in [
        ("other", batch.output.read_bytes()),
        ("toy", b"my notes"),
        ("toy", batch.input.read_bytes()),
    ]:
        batch.output.write_bytes(earlier)
        with pytest.raises(OarlockError, match="choose another OUT"):
            batch.run(model)
        assert batch.output.read_bytes() == earlier


def test_a_drain_leaves_the_rest_for_the_next_run_and_two_runs_share_no_file(batch, background):
    answer, batch.toy.answer = batch.toy.answer, ()
    batch.write(*(request(index) for index in range(20)))
    running = batch.start()
    eventually(lambda: len(batch.toy.replica.requests) == 6)
    with pytest.raises(OarlockError, match="another run"):
        batch.run()
    background(batch.toy.service.fleet.refuse_calls()).result()
    batch.toy.answer, batch.toy.replica.alive = answer, False
    running.result(60)
    assert [each["error"] for each in batch.results] == [None] * 6


def test_files_as_people_save_them(tmp_path):
    path, text = tmp_path / "in.jsonl", request("a") + "\n" + request("b\u2028").replace("\\u2028", "\u2028")
    path.write_text(text)
    clean = [line[1:] for line in read_lines(path, "toy")]
    path.write_text(f"\n{text} \n\n", "utf-8-sig", newline="\r\n")
    assert [line[1:] for line in read_lines(path, "toy")] == clean and len(clean) == 2
    path.write_bytes(text.encode() + b'\n{"custom_id": "caf\xe9"}')
    assert "UTF-8" in read_lines(path, "toy")[2].problem
    for content in (text.encode("utf-16"), b"", b"[\n]"):
        path.write_bytes(content)
        with pytest.raises(OarlockError, match="has no request"):
            read_lines(path, "toy")
