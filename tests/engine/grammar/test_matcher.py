"""Walks masks at random with a real tokenizer, and lets jsonschema and re judge the text."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer

from oarlock.core.requests import Constraint
from oarlock.engine.grammar.matcher import Matcher, read_vocabulary
from oarlock.engine.grammar.messages import Setup
from tests.support.schemas import random_schema

EOS_IDS = (0, 2)


@pytest.fixture(scope="module")
def walk(smol_folder):
    tokenizer = Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    vocabulary = read_vocabulary(Setup(str(smol_folder), tokenizer.get_vocab_size(), EOS_IDS, 1))

    def walk(kind, text, seed=0):
        pick, matcher, tokens = random.Random(seed), Matcher(vocabulary, Constraint(kind, text)), []
        while not tokens or tokens[-1] not in EOS_IDS:
            mask = matcher.mask_after(tokens[-1:])
            allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0]
            tokens.append(int(pick.choice(allowed)))
        assert Matcher(vocabulary, Constraint(kind, text)).mask_after(tokens[:-1]) == mask  # As on another replica.
        return tokenizer.decode(tokens[:-1], skip_special_tokens=False)

    return walk


def test_every_walk_of_a_random_schema_is_valid(walk):
    for seed in range(60):
        schema = random_schema(random.Random(seed), depth=3)
        jsonschema.validate(json.loads(walk("json_schema", json.dumps(schema), seed)), schema)


@pytest.mark.parametrize("pattern", ["", r"^\d{3}/[^a-z]{2}$", "(é|😀|ab?){1,4}", r"<\|im_end\|>", "a\n\\\\/"])
def test_every_walk_of_a_regex_matches(walk, pattern):
    for seed in range(10):
        assert re.fullmatch(pattern, walk("regex", pattern, seed))


def test_a_special_tokens_text_stays_text(walk):
    assert walk("json_schema", '{"const": "<|im_end|>"}') == '"<|im_end|>"'
    assert walk("grammar", 'root ::= "<|im_end|>"') == "<|im_end|>"


def test_any_text_can_be_a_choice(walk):
    choices = ["", "a|b", "(.*)\\", "\x00\x7f\n", "é😀", "/", "<|im_end|>"]
    assert {walk("choices", json.dumps(choices), seed) for seed in range(60)} == set(choices)


def test_an_older_draft_weakens_no_keyword_and_a_property_may_have_a_keywords_name(walk):
    inner = {"$ref": "#/definitions/digit", "const": 7}
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "definitions": {"digit": {"type": "integer"}}}
    schema |= {"type": "object", "properties": {"title": inner}, "required": ["title"], "additionalProperties": False}
    assert json.loads(walk("json_schema", json.dumps(schema))) == {"title": 7}


@pytest.mark.parametrize(
    ("kind", "text", "words"),
    [
        ("json_schema", "{", "line 1 column 2"),
        ("json_schema", "[]", "# must be a schema"),
        ("json_schema", "false", "Unsatisfiable"),
        ("json_schema", '{"anyOf": [{"minLenght": 1}]}', "minLenght, at #/anyOf/0,"),
        ("json_schema", '{"properties": {"a": {"not": {}}}}', "not, at #/properties/a,"),
        ("json_schema", '{"x-guidance": {"lenient": true}}', "x-guidance"),
        ("json_schema", '{"$ref": "other.json"}', "no other document is fetched"),
        ("json_schema", '{"type": "string", "format": "boat"}', "Unknown format: boat"),
        ("json_schema", '{"oneOf": [{"type": "integer"}, {"type": "number"}]}', "oneOf"),
        ("regex", "a\\", "middle of an escape"),
        ("regex", "a(?=b)", "look-around"),
        ("regex", r"[^\s\S]", "no text can match it"),
        ("grammar", "start: missing", "missing"),
        ("grammar", 'start: %json {"x-guidance": {"lenient": true}, "not": {}}', "Unimplemented keys"),
        ("grammar", 'rule ::= "a"', "not valid GBNF"),
    ],
)
def test_what_would_not_be_enforced_is_refused_with_its_cause(walk, kind, text, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        walk(kind, text)
