import asyncio
import socket
import threading
from contextlib import closing

import msgspec
import pytest

from oarlock.comm.channel import AsyncListener, Channel, ChannelClosed, Listener
from oarlock.core.messages import Cancel, Progress, ToDriver, ToReplica
from oarlock.core.requests import Request, Sampling

SECRET = b"secret"


@pytest.fixture
def listener():
    with closing(Listener(SECRET)) as listener:
        yield listener


@pytest.fixture
def ends(listener):
    with (
        closing(Channel.connect(listener.address, SECRET, receives=ToReplica)) as near,
        closing(listener.accept(receives=ToReplica, timeout=5)) as far,
    ):
        yield near, far


def receive(channel, count):
    messages = []
    while len(messages) < count:
        messages += channel.receive(wait=True)
    return messages


def test_messages_arrive_typed_and_in_order(ends):
    near, far = ends
    sent = [Request(1, [5, 6], sampling=Sampling(seed=2**64 - 1, logit_bias={3: -1.5})), Cancel(1)]
    assert far.receive(wait=False) == []
    for message in sent:
        near.send(message)
    assert receive(far, 2) == sent


def test_a_message_larger_than_the_socket_buffers_arrives_whole(ends):
    near, far = ends
    large = Request(1, list(range(2_000_000)))
    sender = threading.Thread(target=near.send, args=(large,))
    sender.start()
    assert far.receive(wait=True) == [large]
    sender.join()


def test_only_the_named_type_is_decoded(ends):
    near, far = ends
    near.send(Progress("weights", 1, 2))
    with pytest.raises(msgspec.ValidationError):
        far.receive(wait=True)


def test_a_close_shows_after_the_last_message(ends):
    near, far = ends
    near.send(Cancel(7))
    near.close()
    assert far.receive(wait=True) == [Cancel(7)]
    for wait in (True, False):
        with pytest.raises(ChannelClosed):
            far.receive(wait=wait)
    with pytest.raises(ChannelClosed):
        for _ in range(1000):  # The first sends only fill the kernel's buffer.
            far.send(Cancel(8))


def test_wrong_and_silent_peers_do_not_block_the_right_one(listener):
    with (
        socket.create_connection(listener.address),
        closing(Channel.connect(listener.address, b"wrong", receives=Cancel)) as wrong,
    ):
        with pytest.raises(TimeoutError):
            listener.accept(receives=Cancel, timeout=0.1)
        with pytest.raises(ChannelClosed):
            wrong.receive(wait=True)
        with closing(Channel.connect(listener.address, SECRET, receives=Cancel)) as right:
            right.send(Cancel(1))
            with closing(listener.accept(receives=Cancel, timeout=5)) as accepted:
                assert accepted.receive(wait=True) == [Cancel(1)]


def test_the_asyncio_end_speaks_to_the_blocking_end():
    async def converse():
        listener = AsyncListener(SECRET)
        with (
            socket.create_connection(listener.address),
            closing(Channel.connect(listener.address, b"wrong", receives=ToReplica)) as wrong,
            closing(Channel.connect(listener.address, SECRET, receives=ToReplica)) as rank,
        ):
            wrong.send(Progress("forged", 0, 1))
            rank.send(Progress("weights", 1, 2))
            driver = await listener.accept(receives=ToDriver)
            assert await driver.receive() == [Progress("weights", 1, 2)]
            driver.send(Cancel(3))
            assert await asyncio.to_thread(rank.receive, True) == [Cancel(3)]
        with pytest.raises(ChannelClosed):
            await driver.receive()
        driver.close()
        listener.close()

    asyncio.run(converse())
