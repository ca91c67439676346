"""JSON schemas whose every instance is short, so that a random model finishes one."""

BOAT = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "title": "Boat",
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "oars": {"type": "integer", "minimum": 2, "maximum": 16},
        "hull": {"$ref": "#/definitions/hull"},
    },
    "required": ["name", "oars", "hull"],
    "additionalProperties": False,
    "definitions": {"hull": {"enum": ["wood", "steel", None]}},
}


def random_schema(pick, depth=2):
    low = pick.randrange(-50, 50)
    leaves = [
        {"type": ["boolean", "null"]},
        {"type": "integer", "exclusiveMinimum": low, "maximum": low + 40, "multipleOf": pick.choice([1, 7])},
        {"type": "string", "minLength": 1, "maxLength": pick.randrange(1, 5)},
        {"type": "string", "pattern": "^[A-H]{2}-[0-9]$"},
        {"enum": [low, "é\n", [1], {"a": None}]},
        {"const": 'a "b"'},
    ]
    if not depth:
        return pick.choice(leaves)
    first, second = (random_schema(pick, pick.randrange(depth)) for _ in range(2))
    return pick.choice(
        [
            {
                "type": "object",
                "properties": {"a": first, "é": second},
                "required": ["é"],
                "additionalProperties": False,
            },
            {"type": "array", "prefixItems": [first], "items": second, "minItems": 1, "maxItems": 3},
            {"anyOf": [first, second]},
        ]
    )
