import asyncio

from oarlock.api.limits import UNCOUNTED_BODY_BYTES
from oarlock.serving.access import Caller
from oarlock.serving.requests.uploads import Uploads


def test_small_bodies_earn_turns_and_a_large_one_takes_them_back():
    uploads, reading, at_once = Uploads(), set(), []

    async def send(index, size):
        async with uploads.turn(Caller(b"", 1), 2) as sender:
            reading.add(index)
            at_once.append(len(reading))
            await asyncio.sleep(0)
            reading.remove(index)
            sender.adapt(size)

    async def burst():
        sizes = [100] * 200 + [UNCOUNTED_BODY_BYTES + 1] * 100
        await asyncio.gather(*(send(index, size) for index, size in enumerate(sizes)))

    asyncio.run(burst())
    assert at_once[:2] == [1, 2] and max(at_once[:100]) == max(at_once) == 32
    assert max(at_once[200 + 32 :]) == 2
