"""Reads the numbers that Python and the kernels must agree on, so that each is written once, in its header."""

import re

from oarlock.kernels.cuda.runtime.compiler import HEADERS

_HEADERS = "".join(path.read_text() for path in HEADERS)


def constant(name: str) -> int:
    """One that a header declares as `constexpr int NAME = 123`, outside any function or class."""
    values = re.findall(rf"^constexpr int (?:[^;]*, )?{name} = (\d+)[,;]", _HEADERS, re.MULTILINE)
    if len(values) != 1:
        raise ValueError(f"the headers in csrc/ give {name} {len(values)} plain values, and must give it one")
    return int(values[0])
