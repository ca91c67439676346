"""Masks, some of them late, in verify steps and in plain steps, on every back end."""

import random

import numpy as np
from msgspec.structs import replace

from oarlock.core.requests import Constraint, Request
from tests.runner.test_speculation import SAMPLINGS, start, with_the_emulator_too
from tests.support.checkpoints import write_tiny_llama


def multiples_of(step):
    return np.packbits(np.arange(256) % step == 0, bitorder="little").view(np.int32)


def run(rank, requests, is_late):
    """A constrained request's n-th token must be a multiple of n + 2."""
    scheduler, runner, tokens, due = rank.scheduler, rank.runner, {each.id: [] for each in requests}, set()
    for request in requests:
        scheduler.submit(request)
    with rank.context.buffers.on(rank.stream):
        while not scheduler.idle:
            if committed := rank.loop.step():
                for output in committed.outputs:
                    tokens[output.id] += output.token_ids
                    (due.discard if output.finish else due.add)(output.id)
            for request_id in [each for each in sorted(due) if not is_late()]:
                due.remove(request_id)
                scheduler.note_mask(request_id, ready=True)
            if runner.awaits_masks:
                runner.resample(
                    {slot: multiples_of(len(tokens[each]) + 2) for slot, each in scheduler.masks.settle().items()}
                )
    return list(tokens.values())


@with_the_emulator_too
def test_neither_late_masks_nor_speculation_change_a_token(tmp_path, target):
    folder, pick = write_tiny_llama(tmp_path), random.Random(0)
    free = Request(9, list(range(20)), 24, SAMPLINGS[0])
    constrained = [
        replace(free, id=index, max_tokens=10, sampling=each, constraint=Constraint("regex", ""))
        for index, each in enumerate(SAMPLINGS)
    ]
    plain, speculative = (start(folder, target, speculation=mode, prefix_cache=False) for mode in ("off", "always"))
    *masked, unmasked = want = run(plain, [*constrained, free], is_late=lambda: False)
    assert all(token % (index + 2) == 0 for tokens in masked for index, token in enumerate(tokens))
    assert unmasked == plain.run(free)[0][0]
    assert run(speculative, [*constrained, free], is_late=lambda: pick.random() < 0.3) == want
    assert speculative.scheduler.verifier.accepted_tokens
