"""Rewrites a JSON schema as one that llguidance enforces in full. It passes over keywords that it does not know."""

from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote

MAX_PROPERTIES = 2048  # Of one object. The time to compile it grows as their square.

_SCHEMA_MAPS = {"properties", "patternProperties"}
_SCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SCHEMAS = {"items", "additionalProperties"}
_PLAIN = {
    "type", "enum", "const", "required", "minProperties", "maxProperties", "minItems", "maxItems", "minLength",
    "maxLength", "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
}  # fmt: skip
# With those above, these are all the keywords that demand something of a value. Any other is an annotation.
_UNSUPPORTED = {
    "not", "if", "contains", "uniqueItems", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames",
    "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
}  # fmt: skip

_ESCAPES = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}
_HEX = "[0-9a-fA-F]"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_DAY})|([0-9]{{2}}(0[48]|[2468][048]|[13579][26])|2000)-02-29)"
_HOURS_MINUTES = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS_MINUTES}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOURS_MINUTES})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,30}[a-zA-Z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUPS = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?"
# llguidance has its own for these in JSON. They serve for keys, and for strings in other syntaxes.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": "P([0-9]+[YMWD]|([0-9]+D)?T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S))",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_LABEL}(\.{_LABEL}){{1,6}}",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,6}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_GROUPS}::{_GROUPS})",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})*",
}
_VERSIONED_UUIDS = {  # pydantic's formats.
    f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
    for version in range(1, 9)
}


def escape_regex(text: str) -> str:
    return text.translate(_ESCAPES)


def enforceable(schema: Any, root: Any = None) -> Any:
    """Without annotations, and with only the definitions that it uses, which may be in `root`, an earlier result.

    Raises ValueError for a keyword that cannot be enforced.
    """
    cleaner = _Cleaner(schema, _anchors(schema)) if root is None else _Cleaner(root, {})
    cleaned, definitions = cleaner.clean(schema, "#"), {}
    while cleaner.pending:
        reference = cleaner.pending.pop()
        definitions[cleaner.names[reference]] = cleaner.clean(cleaner.resolve(reference), reference)
    return cleaned | {"$defs": definitions} if definitions else cleaned


def resolve(root: Any, reference: Any, anchors: Mapping[str, Any] | None = None) -> Any:
    """What a $ref points to."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        raise ValueError(f"the $ref {reference} must start with #: no other document is fetched")
    anchor, *steps = unquote(reference[1:]).split("/")
    try:
        found = (anchors or {})[anchor] if anchor else root
        for step in steps:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"the $ref {reference} points to nothing") from None
    return found


def _anchors(root: Any) -> dict[str, Any]:
    anchors, pending = {}, [root]
    while pending:
        if isinstance(value := pending.pop(), dict):
            if isinstance(name := value.get("$anchor"), str):
                anchors[name] = value
            pending += value.values()
        elif isinstance(value, list):
            pending += value
    return anchors


class _Cleaner:
    def __init__(self, root: Any, anchors: Mapping[str, Any]) -> None:
        self.resolve = partial(resolve, root, anchors=anchors)
        self.names: dict[str, str] = {}  # Of definitions, by the reference to each.
        self.pending: list[str] = []

    def clean(self, schema: Any, path: str) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ValueError(f"{path} must be a schema: an object, true or false")
        if schema.get("not") in ({}, True):  # How zod writes a value that must be absent.
            return False
        cleaned = {}
        for key, value in self._modern(dict(schema), path).items():
            here = f"{path}/{key}"
            if key in _SCHEMAS:
                cleaned[key] = self.clean(value, here)
            elif key in _SCHEMA_MAPS:
                if not isinstance(value, dict):
                    raise ValueError(f"{here} must be an object")
                cleaned[key] = {name: self.clean(each, f"{here}/{name}") for name, each in value.items()}
            elif key in _SCHEMA_LISTS:
                if not isinstance(value, list):
                    raise ValueError(f"{here} must be a list")
                cleaned[key] = [self.clean(each, f"{here}/{index}") for index, each in enumerate(value)]
            elif key == "$ref":
                cleaned[key] = self._refer(value)
            elif key in _PLAIN:
                cleaned[key] = value
            elif key in _UNSUPPORTED:
                raise ValueError(f"the keyword {key}, at {path}, is not supported")
        for key in ("properties", "required"):
            if isinstance(names := cleaned.get(key), dict | list) and len(names) > MAX_PROPERTIES:
                raise ValueError(f"{path}/{key} has {len(names)} entries; the limit is {MAX_PROPERTIES}")
        return cleaned

    def _refer(self, reference: Any) -> str:
        if not isinstance(reference, str) or reference not in self.names:
            self.resolve(reference)
            self.names[reference] = str(len(self.names))
            self.pending.append(reference)
        return f"#/$defs/{self.names[reference]}"

    def _modern(self, schema: dict[str, Any], path: str) -> dict[str, Any]:
        """Says in the keywords that llguidance has what other drafts and generators say in others."""
        if isinstance(schema.get("items"), list):
            schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
        if isinstance(schema.get("required"), bool):
            del schema["required"]
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        if "unevaluatedProperties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
        if "format" in schema and (format := str(schema["format"])) not in FORMAT_PATTERNS:
            del schema["format"]
            if format in _VERSIONED_UUIDS:
                schema["allOf"] = [{"pattern": _VERSIONED_UUIDS[format]}, *schema.get("allOf", ())]
        if "propertyNames" in schema and not schema.keys() & _SCHEMA_MAPS:
            self._name_keys(schema, path)
        return schema

    def _name_keys(self, schema: dict[str, Any], path: str) -> None:
        """Leaves `propertyNames` in place, to be refused, if it is of any other form."""
        names = schema["propertyNames"]
        if isinstance(names, dict) and "$ref" in names:
            names = self.resolve(names["$ref"])
        names, values = self.clean(names, f"{path}/propertyNames"), schema.get("additionalProperties", True)
        rules = {} if names is True else {"enum": []} if names is False else names
        if rules.pop("type", "string") != "string":
            return
        if rules.keys() in ({"enum"}, {"const"}):
            keys = rules.get("enum", [rules.get("const")])
            schema["properties"] = {key: values for key in keys if isinstance(key, str)}
        elif rules.keys() == {"pattern"}:
            schema["patternProperties"] = {rules["pattern"]: values}
        elif rules.keys() == {"format"}:
            schema["patternProperties"] = {f"^{FORMAT_PATTERNS[rules['format']]}$": values}
        elif rules and rules.keys() <= {"minLength", "maxLength"}:
            schema["patternProperties"] = {f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$": values}
        elif rules:
            return
        del schema["propertyNames"]
        if rules:
            schema["additionalProperties"] = False
