import asyncio
import threading
from contextlib import closing

from oarlock.serving.requests.turns import Turns


def test_a_client_cannot_take_every_thread_and_its_abandoned_work_stops():
    begun, stopped, go_on = [], threading.Event(), threading.Event()

    def endless(check):
        begun.append(None)
        try:
            while go_on.wait():
                check()
        finally:
            stopped.set()

    async def run(turns):
        hogs = [asyncio.create_task(turns.run(1, endless)) for _ in range(8)]
        while not begun:
            await asyncio.sleep(0.01)
        assert await turns.run(2, lambda check: "served") == "served"
        for hog in hogs:
            hog.cancel()
        await asyncio.wait(hogs)
        go_on.set()
        assert await turns.run(1, lambda check: stopped.is_set())  # It had to wait for the abandoned job's end.

    with closing(Turns("test", threads=2, share=1)) as turns:
        asyncio.run(run(turns))
    assert len(begun) == 1
