"""What a rank does once it is ready. Rank 0 leads: it schedules, and the others run what it sends them."""

from collections.abc import Sequence
from typing import NoReturn

from oarlock.comm.channel import Channel
from oarlock.core.messages import Cancel, DropAdapter, Outputs
from oarlock.core.plan import STEPS_IN_FLIGHT, StepPlan
from oarlock.core.requests import Request
from oarlock.engine.control import Control
from oarlock.engine.grammar.manager import GrammarManager
from oarlock.engine.loop import StepLoop
from oarlock.runner.runner import Runner
from oarlock.scheduler.scheduler import Scheduler

ToFollower = StepPlan | DropAdapter


def lead(
    driver: Channel,
    followers: Sequence[Channel],
    scheduler: Scheduler,
    runner: Runner,
    grammars: GrammarManager,
    control: Control,
) -> NoReturn:
    """Until a channel closes."""

    def order(message: ToFollower) -> None:
        for follower in followers:
            follower.send(message)
        _carry_out(message, runner, control)

    loop = StepLoop(scheduler, order, runner.collect)
    while True:
        for message in driver.receive(wait=scheduler.idle and grammars.idle):
            if isinstance(message, Request):
                (grammars if message.constraint else scheduler).submit(message)
            elif isinstance(message, Cancel):
                scheduler.cancel(message.id)
                grammars.cancel(message.id)
            else:
                order(message)
        grammars.poll()
        committed = loop.step()
        outputs = committed.outputs if committed else []
        outputs += grammars.advance(outputs)
        if (started := scheduler.take_started()) or outputs or scheduler.idle:
            counts = scheduler.verifier.draft_tokens, scheduler.verifier.accepted_tokens
            experts = runner.take_distinct_experts() if scheduler.idle else None
            used_pages, preemptions = scheduler.cache.used_pages, scheduler.preemptions
            driver.send(Outputs(outputs, used_pages, *counts, scheduler.running, preemptions, started, experts))
        if runner.awaits_masks:
            grammars.settle()
        elif not (committed or loop.in_flight or grammars.idle):
            grammars.wait(driver)
            control.steps += 1  # Waiting for a grammar is not a hang.


def follow(leader: Channel, runner: Runner, control: Control) -> NoReturn:
    """Until the channel closes."""
    while True:
        for message in leader.receive(wait=True):
            if runner.steps_in_flight == STEPS_IN_FLIGHT:
                runner.collect()
            _carry_out(message, runner, control)


def _carry_out(message: ToFollower, runner: Runner, control: Control) -> None:
    if isinstance(message, DropAdapter):
        control.adapters.pop(message.id, None)  # A broken one was never kept.
        return
    for load in message.adapter_loads:
        runner.load_adapter(load.adapter_slot, control.adapters[load.adapter])
    runner.launch(message)
    control.steps += 1
