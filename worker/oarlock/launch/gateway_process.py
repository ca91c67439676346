"""Runs the smg gateway until its stdin closes, so that it never outlives the driver.

Its arguments come as a line of JSON on stdin, since they hold a key that the process list would show.
"""

import json
import os
import sys
import threading

from smg.launch_router import launch_router, parse_router_args


def _exit_with_the_driver() -> None:
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    arguments = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_the_driver, daemon=True).start()
    launch_router(parse_router_args(arguments))
