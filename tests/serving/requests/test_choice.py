"""Detokenizing and stop strings together, however the tokens arrive."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.core.requests import Output
from oarlock.serving.requests.choice import Choice
from oarlock.serving.text.reader import ReplyFormat, ReplyReader
from oarlock.serving.types import GenerateRequest
from tests.serving.toy import read_encoder, write_toy

FRAGMENTS = st.sampled_from(["a", "E", "N", "D", " ", " world", "é", "船", "🚣", "\n"])


@pytest.fixture(scope="module", params=["byte fallback", "byte level"])
def encoder(request, tmp_path_factory):
    if request.param == "byte level":
        return read_encoder(request.getfixturevalue("smol_folder"))
    return read_encoder(write_toy(tmp_path_factory.mktemp("toy")))


def before_the_first_stop(text, stops):
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, ended))], "stop"
    return text, "length"


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    text=st.lists(FRAGMENTS, min_size=1).map("".join),
    stops=st.lists(st.lists(FRAGMENTS, min_size=1, max_size=3).map("".join), max_size=3),
    burst=st.integers(1, 5),
)
def test_chunks_add_up_to_the_text_before_the_first_stop(encoder, text, stops, burst):
    tokenizer = encoder.tokenizer
    prompt, tokens = (tokenizer.encode(each, add_special_tokens=False).ids for each in ("Hello", text))
    whole = tokenizer.decode(prompt + tokens).removeprefix("Hello")
    choice, sent = Choice(0, len(prompt), ReplyReader(encoder, ReplyFormat(), GenerateRequest(), prompt, stops)), ""
    while not choice.finish:
        arrived, tokens = tokens[:burst], tokens[burst:]
        choice.add(Output(0, arrived, finish=None if tokens else "length"))
        sent += choice.take().text
    assert (sent, choice.finish) == before_the_first_stop(whole, stops)
