"""GBNF to Lark. That is Python whose time grows as the square of the rules, so it runs in a process of its own."""

import signal
import subprocess
import sys
from functools import lru_cache

from llguidance.gbnf_to_lark import gbnf_to_lark

_MOST_SECONDS = 10


@lru_cache(maxsize=32)
def to_lark(gbnf: str) -> str:
    command = [sys.executable, "-P", "-m", __name__]
    converted = subprocess.run(command, input=gbnf.encode(), capture_output=True)
    if converted.returncode == -signal.SIGALRM:
        raise ValueError(f"reading it as GBNF took over {_MOST_SECONDS} s")
    if converted.returncode:
        cause = converted.stderr.decode().strip()
        raise ValueError(f"it has no start rule, which Lark needs, and is not valid GBNF: {cause}")
    return converted.stdout.decode()


if __name__ == "__main__":
    signal.alarm(_MOST_SECONDS)  # Its own limit, which holds even if the worker dies.
    try:
        sys.stdout.buffer.write(gbnf_to_lark(sys.stdin.buffer.read().decode()).encode())
    except Exception as error:  # The library raises nothing narrower.
        sys.exit(str(error))
