"""Keeps a group of ranks in one replica slot, and replaces it whenever it fails."""

import asyncio
import logging
from contextlib import closing
from typing import NoReturn

from oarlock.comm.channel import ChannelClosed
from oarlock.core.errors import OarlockError, StartupError
from oarlock.core.tasks import race
from oarlock.core.temporary import check_temporary_room
from oarlock.launch.progress import ProgressBars
from oarlock.launch.ray.cluster import Cluster
from oarlock.launch.ray.group import RankGroup
from oarlock.serving.fleet.fleet import Fleet, ReplicaSlot
from oarlock.serving.fleet.replica import Replica
from oarlock.serving.fleet.watchdog import Hang
from oarlock.serving.model import ServedModel

log = logging.getLogger(__name__)

_FAILED_LOADS_TO_GIVE_UP = 3
_LONGEST_PAUSE_SECONDS = 30


async def supervise(slot: ReplicaSlot, fleet: Fleet, model: ServedModel, cluster: Cluster) -> NoReturn:
    """Raises for any failure before the server has opened, and later when no replica can be rebuilt."""
    while True:
        earlier = slot.ready
        async with RankGroup(model.settings, cluster) as ranks:
            try:
                cause = await _run(ranks, slot, fleet, model, cluster)
            except StartupError as error:
                cause = str(error)
            if slot.ready is earlier:
                cause = await asyncio.to_thread(_find_full_folder) or cause
            if not fleet.opened:
                raise OarlockError(cause)
            first_line, *details = cause.splitlines()
            slot.restarts, slot.last_failure = slot.restarts + 1, " ".join([first_line, *details[-1:]])
            slot.failed_loads += slot.ready is earlier
            if all(each.failed_loads >= _FAILED_LOADS_TO_GIVE_UP for each in fleet.replica_slots):
                raise OarlockError(f"no replica could be rebuilt: {cause}")
            log.warning("Rebuilding replica %d: %s", slot.index, cause)
        await asyncio.sleep(min(slot.failed_loads**2, _LONGEST_PAUSE_SECONDS))


def _find_full_folder() -> str:
    """Ray and torch fail in many ways when it is, and name none."""
    try:
        check_temporary_room()
    except StartupError as error:
        return str(error)
    return ""


async def _run(ranks: RankGroup, slot: ReplicaSlot, fleet: Fleet, model: ServedModel, cluster: Cluster) -> str:
    """Returns why the group stopped."""
    if cluster.scratch:
        await asyncio.to_thread(check_temporary_room)
    await ranks.place(with_all_replicas=not fleet.opened)
    log.info("Loading %s on %s", model.settings.model, ", ".join(ranks.devices))
    cause = "a rank closed its channel to the driver"
    shown = slot.index == 0 and not fleet.opened and model.settings.log_format == "text"
    with closing(Replica(model.settings, cluster.host)) as replica, closing(ProgressBars(shown)) as bars:
        await ranks.start(model, replica)
        try:
            await race(fleet.keep(slot, replica, bars.show), ranks.wait_for_an_end())
        except Hang as hang:
            return str(hang)
        except ChannelClosed as error:
            cause = str(error) or cause
    return await ranks.explain_failure() or cause
