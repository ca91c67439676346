"""What `serve` makes sure of before it spends minutes on fetching weights."""

import logging
import subprocess
import sys
from pathlib import Path

import msgspec
from msgspec.structs import replace

from oarlock.core.errors import StartupError
from oarlock.core.settings import Settings
from oarlock.frontends.listening import check_ports
from oarlock.launch.ray.cluster import Cluster

log = logging.getLogger(__name__)


def check_before_download(settings: Settings, cluster: Cluster, scratch: Path) -> None:
    from oarlock.launch.ray.placement import find_demand  # It imports Ray, which launch.ray.cluster must do first.

    check_ports(settings.host, [settings.port, settings.openai_port, settings.metrics_port])
    settings = replace(settings, device=find_demand(settings, cluster, settings.replicas).device)
    log.info("Checking %s before its weights are downloaded", settings.model)
    command = [sys.executable, "-P", "-m", "oarlock.launch.rehearsal", str(scratch)]
    rehearsal = subprocess.run(command, input=msgspec.json.encode(settings), capture_output=True)
    if rehearsal.stdout:
        raise StartupError(rehearsal.stdout.decode())
    if rehearsal.returncode:  # No verdict on the model, which may yet load.
        log.warning("The check did not finish: %s", rehearsal.stderr.decode(errors="replace").strip()[-300:])
