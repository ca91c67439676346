"""What the driver does with a constraint, before a stand-in replica."""

from contextlib import closing

import pytest

from oarlock.api.limits import MAX_CONSTRAINT_CHARACTERS
from oarlock.core.requests import Constraint
from tests.serving.expect import eventually, status
from tests.serving.stand_in import emits
from tests.serving.toy import EOS, ids


def test_what_cannot_be_honoured_is_refused(drive):
    with drive() as (client, replica):
        for words, options in [
            ("has regex and grammar", {"regex": "a", "grammar": "a"}),
            ("choices is empty", {"choices": []}),
            ("choices: expected a list", {"choices": "ab"}),
            ("json_schema: ", {"json_schema": {"const": {1, 2}}}),
            ("ignore_eos cannot be used with regex", {"regex": "a", "ignore_eos": True}),
            ("grammar has 262145 characters", {"grammar": "a" * (MAX_CONSTRAINT_CHARACTERS + 1)}),
        ]:
            with status("INVALID_ARGUMENT", words):
                client.generate(token_ids=[5], **options)
    assert not replica.requests


@pytest.mark.parametrize(
    ("missing", "words"), [("tokenizer.json", "a tokenizer"), ("tokenizer_config.json", "an end-of")]
)
def test_a_model_needs_a_tokenizer_and_a_token_to_end_with(drive, missing, words):
    with drive(files={missing: None}) as (client, _), status("INVALID_ARGUMENT", f"regex needs {words}"):
        client.generate(token_ids=[5], regex="a")


def test_the_models_own_stop_strings_do_not_apply(drive):
    with drive(emits([*ids("a", "b"), EOS]), {"generation_config.json": {"stop_strings": "b"}}) as (client, _):
        assert [client.generate(token_ids=[5], regex=regex).text for regex in ("ab", None)] == ["ab", "a"]


def test_a_stream_takes_its_constraint_and_output_to_the_next_replica(drive_crew):
    with drive_crew() as (client, crew), closing(client.stream(token_ids=[5], json_schema={"const": "é"})) as stream:
        next(stream)
        crew[0].alive = False
        eventually(lambda: len(crew) == 2 and crew[1].requests)
        [request] = crew[1].requests
    assert request.constraint == Constraint("json_schema", '{"const": "é"}') and request.output_ids
