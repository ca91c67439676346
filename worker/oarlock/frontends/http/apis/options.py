"""The fields that every API takes alike: sampling, vLLM's extensions, and the forms of a constraint."""

from typing import Any, ClassVar, Literal, Self

import msgspec

from oarlock.core.requests import MAX_LOGIT_BIAS
from oarlock.frontends.http.body import Body, typed
from oarlock.serving.errors import CallError, ErrorKind, InvalidArgument
from oarlock.serving.requests.checks import check_count
from oarlock.serving.service import Service
from oarlock.serving.types import ANY_OBJECT, GenerateRequest

Schema = dict[str, Any] | bool
_AS_THEY_ARE = (
    "stream", "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "logit_bias", "stop_token_ids", "ignore_eos", "min_tokens", "priority", "cache_salt", "skip_special_tokens",
    "include_stop_str_in_output", "add_special_tokens",
)  # fmt: skip
_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")


class Options(Body, kw_only=True):
    harmless: ClassVar[frozenset[str]] = frozenset([
        "user", "metadata", "client_metadata", "safety_identifier", "service_tier", "request_id",
        "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "guided_decoding_backend",
    ])  # fmt: skip
    neutral: ClassVar[dict[str, Any]] = {
        "n": 1,
        "best_of": 1,
        "use_beam_search": False,
        "length_penalty": 1,
        "spaces_between_special_tokens": True,
        "bad_words": [],
        "extra_body": {},
    }
    advice: ClassVar[dict[str, str]] = dict.fromkeys(_GUIDED, "use structured_outputs")

    model: str = ""
    stream: bool = False
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    min_tokens: int = 0
    priority: int = 0
    cache_salt: str = ""
    add_special_tokens: bool | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: dict[str, Any] = {}

    @classmethod
    def read(cls, fields: dict[str, Any], path: str = "") -> Self:
        if isinstance(biases := fields.get("logit_bias"), dict):  # Before its keys are turned into numbers.
            check_count("logit_bias", biases, MAX_LOGIT_BIAS)
        return super().read(fields, path)

    def request(self, service: Service, json_schema: str | None = None, **fields: Any) -> GenerateRequest:
        """`fields` are those that the API spells in its own way."""
        constraint = _StructuredOutputs.read(self.structured_outputs, "structured_outputs").fields()
        if json_schema and constraint:
            raise InvalidArgument("structured_outputs cannot be used with a response format")
        usual: dict[str, Any] = {name: getattr(self, name) for name in _AS_THEY_ARE} | {
            "adapter": adapter_of(service, self.model),
            "seed": self.seed % 2**64 if self.seed is not None and -(2**63) <= self.seed < 0 else self.seed,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "stop": [self.stop] if self.stop and isinstance(self.stop, str) else self.stop or (),
            "json_schema": json_schema,
        }
        return GenerateRequest(**usual | constraint | fields)


def adapter_of(service: Service, model: str) -> str:
    """Empty for the base model."""
    if model in service.fleet.adapters.named:
        return model
    if model and model != service.model.name:
        raise CallError(ErrorKind.NOT_FOUND, f"model={model!r} does not exist; /v1/models lists those that do")
    return ""


class _StructuredOutputs(Body):
    neutral: ClassVar[dict[str, Any]] = dict.fromkeys(
        ["disable_fallback", "disable_any_whitespace", "disable_additional_properties"], False
    )

    json: str | dict[str, Any] | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None

    def fields(self) -> dict[str, Any]:
        schema = json_text(self.json) if isinstance(self.json, dict) else self.json
        fields = {
            "json_schema": ANY_OBJECT if schema is None and self.json_object else schema,
            "regex": self.regex,
            "choices": self.choice,
            "grammar": self.grammar,
            "structural_tag": self.structural_tag,
        }
        return {name: value for name, value in fields.items() if value is not None}


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Schema | None = None
    json_schema: dict[str, Any] | None = None  # Where Chat Completions keeps the schema.


def format_schema(field: str, value: dict[str, Any] | None) -> str | None:
    """Of any API's response format. It is enforced whatever its `strict` says."""
    if value is None or (given := typed(field, value, _Format)).type == "text":
        return None
    schema = (given.json_schema or {}).get("schema", given.schema)
    if schema is None and given.type == "json_schema":
        raise InvalidArgument(f"{field} has no schema")
    return ANY_OBJECT if schema is None else json_text(schema)


def json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()
