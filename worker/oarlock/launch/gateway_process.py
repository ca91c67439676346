"""Runs the smg gateway until its stdin closes, so that neither it nor its folder outlives the driver.

Its arguments come as a line of JSON on stdin, since they hold a key that the process list would show.
"""

import json
import os
import shutil
import sys
import threading

from smg.launch_router import launch_router, parse_router_args


def _exit_with_the_driver(folder: str) -> None:
    sys.stdin.read()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    arguments = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_the_driver, args=[sys.argv[1]], daemon=True).start()
    launch_router(parse_router_args(arguments))
