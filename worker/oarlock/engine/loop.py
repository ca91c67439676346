"""The step loop. Rank 0 leads: it schedules, and the others run what it sends them."""

from collections.abc import Sequence
from typing import NoReturn

from oarlock.comm.channel import Channel
from oarlock.core.messages import Cancel, Outputs
from oarlock.runner.runner import STEPS_IN_FLIGHT, Runner
from oarlock.scheduler.scheduler import Scheduler


def lead(driver: Channel, followers: Sequence[Channel], scheduler: Scheduler, runner: Runner) -> NoReturn:
    """Until a channel closes."""
    while True:
        for message in driver.receive(wait=scheduler.idle):
            if isinstance(message, Cancel):
                scheduler.cancel(message.id)
            else:
                scheduler.submit(message)
        plan = scheduler.plan()
        if plan is not None:
            for follower in followers:
                follower.send(plan)
            runner.launch(plan)
        outputs = []
        if runner.steps_in_flight == STEPS_IN_FLIGHT or (plan is None and runner.steps_in_flight):
            outputs = scheduler.commit(runner.collect())
        if outputs or scheduler.idle:
            driver.send(Outputs(outputs, scheduler.used_pages))


def follow(leader: Channel, runner: Runner) -> NoReturn:
    """Until the channel closes."""
    while True:
        for plan in leader.receive(wait=True):
            if runner.steps_in_flight == STEPS_IN_FLIGHT:
                runner.collect()
            runner.launch(plan)
