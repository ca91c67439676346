"""Walks masks at random with a real tokenizer, and lets jsonschema and re judge the text."""

import json
import random
import re
import uuid

import jsonschema
import numpy as np
import pytest
from llguidance import LLTokenizer
from tokenizers import Tokenizer

from oarlock.core.requests import Constraint
from oarlock.engine.grammar.matcher import Matcher
from tests.support.schemas import random_schema

EOS_IDS = (0, 2)


@pytest.fixture(scope="module")
def walk(smol_folder):
    tokenizer = Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    vocabulary = LLTokenizer(tokenizer.to_str(), eos_token=list(EOS_IDS))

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


COLOUR = {"enum": ["red", "green"], "title": "Colour", "type": "string"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SHORT = {"type": "string", "maxLength": 3}


@pytest.mark.parametrize(
    "schema",
    [
        DIGIT | {"example": 3, "nullable": True, "x-order": 1, "format": "int32", "x-guidance": {"lenient": True}},
        SHORT | {"format": "path", "contentMediaType": "text/plain", "if-not": {"not": 1}},
        {
            "type": "object",
            "additionalProperties": DIGIT,
            "propertyNames": {"$ref": "#/$defs/C"},
            "$defs": {"C": COLOUR},
        },
        {"type": "object", "additionalProperties": DIGIT, "propertyNames": {"pattern": "^[ab]$"}, "maxProperties": 1},
        {"type": "object", "additionalProperties": DIGIT, "propertyNames": {"maxLength": 2}, "maxProperties": 1},
        {"$ref": "#/components/schemas/a~1b", "components": {"schemas": {"a/b": COLOUR}}},
        {"$ref": "#digit", "$defs": {"d": DIGIT | {"$anchor": "digit"}, "unused": {"uniqueItems": True}}},
        {"type": "array", "items": {"anyOf": [{"not": {}}, DIGIT]}, "maxItems": 2, "uniqueItems": False},
        {"type": "object", "properties": {"a": DIGIT}, "unevaluatedProperties": False},
    ],
)
def test_annotations_are_ignored_and_the_rest_is_enforced(walk, schema):
    for seed in range(5):
        jsonschema.validate(json.loads(walk("json_schema", json.dumps(schema), seed)), schema)


def test_pydantics_uuids_and_draft_7_tuples_are_enforced(walk):
    for seed in range(5):
        assert uuid.UUID(json.loads(walk("json_schema", '{"type": "string", "format": "uuid4"}', seed))).version == 4
        pair = {"type": "array", "items": [DIGIT, COLOUR], "additionalItems": False, "minItems": 2}
        jsonschema.Draft7Validator(pair).validate(json.loads(walk("json_schema", json.dumps(pair), seed)))


@pytest.mark.parametrize(
    ("gbnf", "texts"),
    [
        (r"root ::= [\-] [a\-c] [+-]", {f"-{middle}{last}" for middle in "a-c" for last in "+-"}),
        (r'root ::= "\u00e9" | "\U0001F9A9" | "\xe9/" | [\u00e8-\u00e9]', {"é", "🦩", "é/", "è"}),
        (r'root ::= [\]\[^&] | "\"\\\t"', {"]", "[", "^", "&", '"\\\t'}),
        ('root ::= a-b a_b A-b # "c"\na-b ::= "1"\na_b ::= ("2" | )\nA-b ::= | "3"', {"1", "12", "13", "123"}),
        ('root ::= start "1"\r\nstart ::= "1"{1, 2}', {"11", "111"}),  # The first part must leave a digit.
        ('root ::= "<"\n  | ">"', {"<", ">"}),
    ],
)
def test_gbnf_is_read_as_llama_cpp_reads_it(walk, gbnf, texts):
    assert {walk("grammar", gbnf, seed) for seed in range(50)} == texts


def test_a_recursive_gbnf_grammar_is_walked(walk):
    for seed in range(10):
        text = walk("grammar", 'root ::= "(" root ")" | digit\ndigit ::= [0-9]', seed)
        assert re.fullmatch(r"\(*[0-9]\)*", text) and text.count("(") == text.count(")")


@pytest.mark.parametrize(
    ("kind", "text", "words"),
    [
        ("json_schema", "{", "line 1 column 2"),
        ("json_schema", "[]", "# must be a schema"),
        ("json_schema", "false", "Unsatisfiable"),
        ("json_schema", '{"anyOf": [{"uniqueItems": true}]}', "uniqueItems, at #/anyOf/0,"),
        ("json_schema", '{"properties": {"a": {"not": {"const": 1}}}}', "not, at #/properties/a,"),
        ("json_schema", '{"$ref": "#/$defs/absent"}', "points to nothing"),
        ("json_schema", '{"properties": {"a": {}}, "propertyNames": {"maxLength": 1}}', "propertyNames"),
        ("json_schema", json.dumps({"required": list(map(str, range(9000)))}), "9000 entries; the limit is 2048"),
        ("json_schema", '{"$ref": "other.json"}', "no other document is fetched"),
        ("json_schema", '{"oneOf": [{"type": "integer"}, {"type": "number"}]}', "oneOf"),
        ("regex", "a\\", "middle of an escape"),
        ("regex", "a(?=b)", "look-around"),
        ("regex", r"[^\s\S]", "no text can match it"),
        ("grammar", "start: missing", "missing"),
        ("grammar", 'start: %json {"x-guidance": {"lenient": true}, "not": {}}', "Unimplemented keys"),
        ("grammar", 'rule ::= "a"', "not valid GBNF"),
        ("grammar", 'root ::= "a" missing', "missing is not defined"),
        ("grammar", r'root ::= "\q"', "not an escape"),
        ("grammar", 'root ::= "a"\n  ; "b"', "at line 2"),
    ],
)
def test_what_would_not_be_enforced_is_refused_with_its_cause(walk, kind, text, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        walk(kind, text)
