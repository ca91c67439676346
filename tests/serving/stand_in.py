"""A replica that speaks the channel's protocol, and emits whichever tokens a test chooses."""

import asyncio
import itertools
import threading
import time
from contextlib import asynccontextmanager, closing, contextmanager, suppress

from oarlock import Client
from oarlock.comm.channel import Channel, ChannelClosed
from oarlock.core.messages import (
    AdapterPiece,
    AdapterRead,
    Cancel,
    DropAdapter,
    Heartbeat,
    Outputs,
    Progress,
    RankStatus,
    Ready,
    ToControl,
    ToReplica,
)
from oarlock.core.requests import Output
from oarlock.core.settings import LOOPBACK
from oarlock.frontends.driver import open_driver
from oarlock.serving.fleet.replica import Replica
from oarlock.serving.fleet.watchdog import Hang
from tests.serving.toy import ids, toy_model

NON_FINITE = -1


def endless(request):
    return itertools.repeat(*ids("a"))


def silent(request):
    return itertools.repeat(None)


def emits(tokens):
    return lambda request: itertools.chain(tokens, endless(request))


def logprob(token):
    return -token / 4


class Crash(Exception):
    """A script raises it to kill its replica."""


class StandIn(threading.Thread):
    """Each step takes up to `burst` tokens from `script(request)` for each open request. None is no token."""

    def __init__(self, addresses, script, capacity, step_seconds=0.001, burst=1):
        super().__init__(daemon=True)
        address, control_address, secret = addresses
        self.channel = Channel.connect(address, secret, receives=ToReplica)
        self.control = Channel.connect(control_address, secret, receives=ToControl)
        self.script, self.capacity, self.step_seconds, self.burst = script, capacity, step_seconds, burst
        self.requests, self.cancelled, self.started, self.open, self.adapters = [], [], [], {}, {}
        self.alive, self.heartbeating, self.stepping, self.progress = True, True, True, 0

    def run(self):
        threading.Thread(target=self.answer_control, daemon=True).start()
        with suppress(ChannelClosed, Crash), closing(self.channel):
            self.channel.send(Progress("Loading", 1, 1))
            self.channel.send(Ready(self.capacity, self.capacity, "stand-in", 11, 22, 33, self.capacity // 16))
            while self.alive:
                for message in self.channel.receive(wait=not self.open):
                    self.take(message)
                if self.stepping:
                    self.step()
                time.sleep(self.step_seconds)

    def step(self):
        outputs = [output for steps in list(self.open.values()) if (output := next(steps))]
        for output in outputs:
            if output.finish:
                del self.open[output.id]
        self.progress += 1
        started, self.started = self.started, []
        self.channel.send(Outputs(outputs, len(self.open), running=len(self.open), started=started))

    def answer_control(self):
        """An adapter whose weights are b"broken" is refused."""
        weights = b""
        with suppress(ChannelClosed), closing(self.control):
            while self.alive:
                if self.heartbeating:
                    self.control.send(Heartbeat(RankStatus(0, "here", 7, "cuda:0", 10**9, 8 * 10**9), self.progress))
                for message in self.control.receive(wait=False):
                    if isinstance(message, AdapterPiece):
                        weights += message.data
                    else:
                        self.adapters[message.id], weights = weights, b""
                        self.control.send(AdapterRead("damaged" if self.adapters[message.id] == b"broken" else None))
                time.sleep(0.05)

    def take(self, message):
        if isinstance(message, Cancel):
            self.cancelled.append(message.id)
            self.open.pop(message.id, None)
        elif isinstance(message, DropAdapter):
            del self.adapters[message.id]
        else:
            self.requests.append(message)
            self.started.append(message.id)
            self.open[message.id] = self.steps(message)

    def steps(self, request):
        sent = len(request.output_ids)
        tokens = itertools.islice(request.token_ids[1:] if request.score else self.script(request), sent, None)
        left = (len(request.token_ids) - 1 if request.score else request.max_tokens) - sent
        listed, cached = request.sampling.logprobs, len(request.token_ids) // 16 * 16
        while True:
            output = Output(request.id, [], cached_tokens=cached)
            for token in itertools.islice(tokens, min(self.burst, left)):
                if token == NON_FINITE:
                    output.finish = "non_finite"
                elif token is not None:
                    output.token_ids.append(token)
                    left -= 1
                    output.finish = "stop" if token in request.stop_token_ids else None if left else "length"
                if output.finish:
                    break
            if listed is not None:
                output.logprobs = [logprob(token) for token in output.token_ids]
                output.top_logprobs = [[(top, logprob(top)) for top in range(listed)] for _ in output.token_ids]
            cached = 0 if output.token_ids else cached
            yield output if output.token_ids or output.finish else None


@asynccontextmanager
async def driver_before(model, start):
    """An open driver. `await start(addresses)` starts a stand-in, at first and whenever one is lost."""

    async def supervise(slot):
        while True:
            with closing(Replica(model.settings, LOOPBACK)) as replica, suppress(ChannelClosed, Hang):
                await start((replica.address, replica.control_address, replica.secret))
                await driver.service.fleet.keep(slot, replica, lambda progress: None)

    async with open_driver(model) as driver:
        supervisors = asyncio.gather(*map(supervise, driver.service.fleet.replica_slots))
        try:
            await driver.service.fleet.open()
            yield driver
        finally:
            supervisors.cancel()
            with suppress(asyncio.CancelledError):
                await supervisors


class Crew(list):
    """Every stand-in so far. While `rebuilding` is off, a lost one is not replaced."""

    rebuilding = True
    driver = None


@contextmanager
def driven(host, folder, script=endless, files=None, context=4096, capacity=None, settings=None, **pace):
    model, crew = toy_model(folder, files, context, **settings or {}), Crew()

    async def start(addresses):
        while not crew.rebuilding:
            await asyncio.sleep(0.01)
        crew.append(StandIn(addresses, script, capacity or context, **pace))
        crew[-1].start()

    async def run(use):
        async with driver_before(model, start) as crew.driver:
            await use(crew.driver.address)

    with host(run) as address, Client(address) as client:
        yield client, crew
