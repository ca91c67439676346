"""Lets scripts/chaos.py break a rank from inside. Python imports this file when its folder is on PYTHONPATH.

On SIGUSR1, a process reads "KIND PHASE" from $OARLOCK_FAULTS/order. It writes the time to $OARLOCK_FAULTS/fired as the
fault strikes.
"""

import os
import signal
import threading
import time
import traceback
from pathlib import Path
from typing import Any


def _arm(*_: object) -> None:
    folder = Path(os.environ["OARLOCK_FAULTS"])
    kind, phase = (folder / "order").read_text().split()

    def fire(*_: object) -> None:
        (folder / "fired").write_text(str(time.time()))
        if kind == "exception":
            raise RuntimeError("an injected fault")
        if kind != "hang":
            os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        threading.Event().wait()

    if kind == "exception" and any("importlib" in frame.filename for frame in traceback.extract_stack()):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()  # An import might swallow it.
        return
    if phase == "loading":
        fire()

    from oarlock.comm.collectives import Collectives
    from oarlock.core.plan import CONTINUE
    from oarlock.runner.runner import Runner

    usual = Runner.launch

    def launch(runner: Runner, plan: Any) -> None:
        if not plan.segments or any(row.start != CONTINUE for row in plan.segments) != (phase == "prefill"):
            return usual(runner, plan)
        if kind == "diverge":
            Runner.launch, state, slot = usual, runner._decoder.context.backend.state, plan.segments[0].slot
            state.history[slot, state.lengths[slot]] ^= 1
            (folder / "fired").write_text(str(time.time()))
            return usual(runner, plan)
        Collectives.all_reduce = fire  # The other ranks are left waiting in it.
        usual(runner, plan)
        fire()  # A CUDA graph calls no Python.

    Runner.launch = launch


signal.signal(signal.SIGUSR1, _arm)
