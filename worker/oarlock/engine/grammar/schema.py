"""Checks that every keyword of a JSON schema will be enforced. llguidance passes over those that it does not know."""

from typing import Any

_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SCHEMAS = {"items", "additionalProperties"}
_PLAIN = {
    "type", "enum", "const", "required", "minProperties", "maxProperties", "minItems", "maxItems", "minLength",
    "maxLength", "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "$id", "$anchor",
}  # fmt: skip
# These demand nothing of a value. Under the $schema of an older draft, llguidance would ignore newer keywords.
_ANNOTATIONS = {
    "$schema", "$comment", "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly",
    "discriminator",
}  # fmt: skip


def enforceable(schema: Any, path: str = "#") -> Any:
    """The schema without its annotations, or ValueError."""
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise ValueError(f"{path} must be a schema: an object, true or false")
    return {key: _keyword(key, value, path) for key, value in schema.items() if key not in _ANNOTATIONS}


def _keyword(key: str, value: Any, path: str) -> Any:
    here = f"{path}/{key}"
    if key in _SCHEMAS:
        return enforceable(value, here)
    if key in _SCHEMA_MAPS:
        if not isinstance(value, dict):
            raise ValueError(f"{here} must be an object")
        return {name: enforceable(each, f"{here}/{name}") for name, each in value.items()}
    if key in _SCHEMA_LISTS:
        if not isinstance(value, list):
            raise ValueError(f"{here} must be a list")
        return [enforceable(each, f"{here}/{index}") for index, each in enumerate(value)]
    if key == "$ref":
        if not (isinstance(value, str) and value.startswith("#")):
            raise ValueError(f"{here} must start with #: no other document is fetched")
    elif key not in _PLAIN:
        raise ValueError(f"the keyword {key}, at {path}, is not supported")
    return value
