"""llama.cpp's GBNF to Lark, in linear time. The converter in llguidance is quadratic, and misreads many escapes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\r\n]*)
    |(?P<head>[\w-]+)\s*::=
    |(?P<name>[\w-]+)
    |"(?P<text>(?:[^"\\]|\\.)*)"
    |\[(?P<set>(?:[^\]\\]|\\.)*)\]
    |(?P<repeat>[*+?]|\{\s*\d*\s*(?:,\s*\d*\s*)?\})
    |(?P<other>[().|])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|\\(.)|(.)", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}


class _Name(str):
    """A reference, among pieces of Lark."""


def to_lark(gbnf: str) -> str:
    try:
        rules = _read_rules(gbnf)
    except ValueError as error:
        raise ValueError(f"it has no start rule, which Lark needs, and is not valid GBNF: {error}") from error
    # A lexeme is matched far sooner than a rule, and within one, no part takes text that the next needs.
    regular = _regular_rules(rules)
    names = {name: f"RULE_{index}" if name in regular else f"rule_{index}" for index, name in enumerate(rules)}
    lines = [f"start: {names['root']}"]
    for name, pieces in rules.items():
        lines.append(f"{names[name]}: " + " ".join(names[p] if isinstance(p, _Name) else p for p in pieces))
    return "\n".join(lines)


def _read_rules(gbnf: str) -> dict[str, list[str]]:
    rules: dict[str, list[str]] = {}
    pieces: list[str] | None = None
    at = 0
    while at < len(gbnf):
        token = _TOKEN.match(gbnf, at)
        if not token or (pieces is None and token.lastgroup not in ("space", "head")):
            raise ValueError(f"{gbnf[at : at + 20]!r} is unexpected, at line {gbnf.count(chr(10), 0, at) + 1}")
        kind, at = token.lastgroup or "", token.end()
        if kind == "head":
            pieces = rules[token[kind]] = []
        elif kind != "space" and pieces is not None:
            if token[0] in ("|", ")") and (not pieces or pieces[-1] in ("(", "|")):
                pieces.append('""')
            pieces.append(_as_lark(kind, token[kind]))
    for pieces in rules.values():
        if not pieces or pieces[-1] == "|":
            pieces.append('""')
    for name in ("root", *(piece for pieces in rules.values() for piece in pieces if isinstance(piece, _Name))):
        if name not in rules:
            raise ValueError(f"the rule {name} is not defined")
    return rules


def _as_lark(kind: str, text: str) -> str:
    if kind == "name":
        return _Name(text)
    if kind == "text":
        return f"/{''.join(_escape(character) for character, _ in _characters(text))}/" if text else '""'
    if kind == "set":
        return _character_set(text)
    return "/(?s:.)/" if text == "." else "".join(text.split())


def _character_set(text: str) -> str:
    negation = "^" if text.startswith("^") else ""
    characters, ranges, at = list(_characters(text[len(negation) :])), [], 0
    while at < len(characters):
        ranged = at + 2 < len(characters) and characters[at + 1] == ("-", False)
        ranges.append("-".join(_escape(character) for character, _ in characters[at : at + 1 + 2 * ranged : 2]))
        at += 1 + 2 * ranged
    return f"/[{negation}{''.join(ranges)}]/"


def _characters(text: str) -> Iterator[tuple[str, bool]]:
    """Each, and whether it was escaped."""
    for code, escaped, plain in _CHARACTER.findall(text):
        if escaped.isalnum() and escaped not in _ESCAPED:
            raise ValueError(f"\\{escaped} is not an escape")
        yield chr(int(code[1:], 16)) if code else _ESCAPED.get(escaped, escaped) or plain, not plain


def _escape(character: str) -> str:
    return character if character.isascii() and character.isalnum() else f"\\x{{{ord(character):x}}}"


def _regular_rules(rules: dict[str, list[str]]) -> set[str]:
    """Those from which no recursion can be reached."""
    users, unknown = defaultdict(list), Counter[str]()
    for name, pieces in rules.items():
        for used in {piece for piece in pieces if isinstance(piece, _Name)}:
            users[str(used)].append(name)
            unknown[name] += 1
    regular = [name for name in rules if not unknown[name]]
    for name in regular:
        for user in users[name]:
            unknown[user] -= 1
            if not unknown[user]:
                regular.append(user)
    return set(regular)
