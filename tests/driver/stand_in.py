"""A replica that speaks the channel's protocol, and emits whichever tokens a test chooses."""

import itertools
import threading
import time
from contextlib import closing, contextmanager, suppress

from oarlock import Client
from oarlock.comm.channel import Channel, ChannelClosed
from oarlock.core.messages import Cancel, Outputs, Progress, Ready, ToReplica
from oarlock.core.requests import Output
from oarlock.driver.server import open_driver
from tests.driver.toy import ids, toy_model

NON_FINITE = -1


def endless(request):
    return itertools.repeat(*ids("a"))


def silent(request):
    return itertools.repeat(None)


def emits(tokens):
    return lambda request: itertools.chain(tokens, endless(request))


def logprob(token):
    return -token / 4


class StandIn(threading.Thread):
    """Each step takes up to `burst` tokens from `script(request)` for each open request. None is no token."""

    def __init__(self, address, secret, script, capacity, step_seconds=0.001, burst=1):
        super().__init__(daemon=True)
        self.channel = Channel.connect(address, secret, receives=ToReplica)
        self.script, self.capacity, self.step_seconds, self.burst = script, capacity, step_seconds, burst
        self.requests, self.cancelled, self.open = [], [], {}
        self.alive = True

    def run(self):
        with suppress(ChannelClosed), closing(self.channel):
            self.channel.send(Progress("Loading", 1, 1))
            self.channel.send(Ready(self.capacity, self.capacity, "stand-in", 11, 22, 33))
            while self.alive:
                for message in self.channel.receive(wait=not self.open):
                    self.take(message)
                outputs = [output for steps in list(self.open.values()) if (output := next(steps))]
                for output in outputs:
                    if output.finish:
                        del self.open[output.id]
                self.channel.send(Outputs(outputs, used_pages=len(self.open)))
                time.sleep(self.step_seconds)

    def take(self, message):
        if isinstance(message, Cancel):
            self.cancelled.append(message.id)
            self.open.pop(message.id, None)
        else:
            self.requests.append(message)
            self.open[message.id] = self.steps(message)

    def steps(self, request):
        tokens = iter(request.token_ids[1:] if request.score else self.script(request))
        left = len(request.token_ids) - 1 if request.score else request.max_tokens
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


@contextmanager
def driven(host, folder, script=endless, files=None, context=4096, capacity=None, **pace):
    model = toy_model(folder, files, context)

    async def run(use):
        async with open_driver(model, lambda progress: None) as driver:
            replica = StandIn(driver.replica.address, driver.replica.secret, script, capacity or context, **pace)
            replica.start()
            await driver.serving.wait()
            await use((driver.address, replica))

    with host(run) as (address, replica), Client(address) as client:
        yield client, replica
