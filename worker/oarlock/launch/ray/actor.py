"""The Ray actor that is one rank."""

import gc
import os
import socket
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import psutil
import ray
from msgspec.structs import replace

from oarlock.comm.channel import ChannelClosed
from oarlock.core.errors import OarlockError, StartupError
from oarlock.core.settings import LOOPBACK, RankConfig, StoreSocket
from oarlock.engine.control import Control
from oarlock.launch.failure import Evidence, Failure, raised
from oarlock.launch.transport import transport_environment
from oarlock.weights.sources.pinned import Manifest, find_pinned, naming_source


class Placement(NamedTuple):
    """Where Ray has put an actor."""

    host: str  # Its node's address in the cluster.
    gpu: int | None  # A CUDA index.


class Rank:
    def placement(self) -> Placement:
        gpu = None
        for name in ray.get_gpu_ids():  # Ray names a GPU as CUDA_VISIBLE_DEVICES does.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpu = visible.split(",").index(str(name)) if visible else int(name)
        return Placement(ray.util.get_node_ip_address(), gpu)

    def bind_store(self, host: str) -> StoreSocket:
        """Left to itself, torch's store would listen on every interface."""
        listener = socket.create_server((host, 0))
        return StoreSocket(listener.getsockname()[1], listener.detach())

    def run(self, config: RankConfig, manifests: list[Manifest], neighbours: int) -> Failure | None:
        """`manifests` are the model's and any draft's. `neighbours` ranks, with this one, may share its cores."""
        try:
            with ExitStack() as stack:
                control = stack.enter_context(closing(Control(config)))
                os.environ.update(_environment(config, neighbours))
                scratch = Path(ray.get_runtime_context().get_temp_dir())
                folders = [find_pinned(manifest, scratch) for manifest in manifests]
                for folder, manifest in zip(folders, manifests, strict=True):
                    stack.enter_context(naming_source(folder, manifest.source))
                draft = str(folders[1]) if config.settings.draft else None
                config = replace(config, folder=str(folders[0]), settings=replace(config.settings, draft=draft))
                gc.disable()  # Collections would take a sixth of torch's import, and find nothing.
                from oarlock.engine.rank import run_rank  # Only now: torch reads the environment as it is imported.

                gc.freeze()
                gc.enable()
                run_rank(config, control)
        except OarlockError as error:
            return Failure(Evidence.EXPLAINED, str(error))
        except ChannelClosed:
            return Failure(Evidence.LOST_PEER, f"rank {config.rank} lost its connection")
        except Exception as error:
            return raised(config.rank, error)
        return None


def _environment(config: RankConfig, neighbours: int) -> dict[str, str]:
    settings = config.settings
    interface = _interface(settings.interface) if config.leader_host != LOOPBACK else None
    threads = config.threads or max(len(os.sched_getaffinity(0)) // neighbours, 1)
    return {"OMP_NUM_THREADS": str(threads)} | transport_environment(config.rank, settings.share_gpu, interface)


def _interface(named: str | None) -> str:
    host = ray.util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        if name == named or (not named and any(each.address == host for each in addresses)):
            return name
    raise StartupError(f"the host {host} has no interface {named or 'with that address; name one with --interface'}")
