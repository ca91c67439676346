"""Starts a model with no data and no GPU, so that it meets whatever would stop `serve`.

`oarlock plan` does so, and `serve` runs this file before it downloads weights, since the driver imports no torch.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cache
from pathlib import Path

import msgspec
import torch

from oarlock.core.errors import CheckpointError, OarlockError, StartupError
from oarlock.core.files import read_json
from oarlock.core.messages import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from oarlock.core.settings import Settings
from oarlock.engine.preview import H100_BYTES, empty_decoders, memory_needs
from oarlock.kernels.cuda.runtime.gpu import H100
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.launch.checks import check_model
from oarlock.models.checks import check_rank_count
from oarlock.models.decoder import Decoder
from oarlock.models.spec import ModelSpec
from oarlock.weights.lora import read_adapter
from oarlock.weights.sources.config import read_spec
from oarlock.weights.sources.drafts import layers_of, read_draft
from oarlock.weights.sources.locate import HubError, locate_headers
from oarlock.weights.sources.pinned import naming_source

Ranks = list[tuple[Decoder, Decoder | None]]  # Each one's model, and any draft model.
StartRank = Callable[[int, int], tuple[Decoder, Decoder | None]]  # From a rank, and how many there are.


def rehearse(settings: Settings, scratch: Path, on_gpu: bool = True) -> Ranks:
    with rehearsal(settings, scratch, on_gpu) as start:
        return [start(rank, settings.gpus) for rank in range(settings.gpus)]


@contextmanager
def rehearsal(
    settings: Settings, scratch: Path, on_gpu: bool = True, gpu_bytes: int = H100_BYTES
) -> Iterator[StartRank]:
    """Checks the model once. Any rank of any count can then be started."""
    with ExitStack() as naming:

        def find(name: str, revision: str | None) -> Path:
            naming.enter_context(naming_source(headers := Path(tempfile.mkdtemp(dir=scratch)), Path(name)))
            return locate_headers(name, revision, headers)

        model = check_model(settings, find, scratch)()
        for pin in model.pins:
            naming.enter_context(naming_source(pin.folder, pin.manifest.source))
        spec = read_spec(model.folder)
        draft = layers_of(read_draft(Path(model.settings.draft), spec)) if model.settings.draft else None
        _check_adapters(settings, spec)
        launcher = Launcher(H100, getattr(torch, spec.dtype), scratch) if on_gpu else None

        @cache
        def start(rank: int, ranks: int) -> tuple[Decoder, Decoder | None]:
            for each in filter(None, (spec, draft)):
                check_rank_count(each, ranks)
            counted = msgspec.structs.replace(model.settings, gpus=ranks)
            return empty_decoders(counted, model.folder, rank, launcher, gpu_bytes)

        yield start


def check_fit(settings: Settings, ranks: Ranks, gpu_bytes: int) -> None:
    """By the weights alone, so that it never refuses what might fit."""
    weights = max(memory_needs(*models)["weights"] for models in ranks)
    if weights > (allowed := gpu_bytes * settings.gpu_memory_fraction):
        raise StartupError(
            f"a GPU's weights take {weights / 1e9:.1f} GB, and it may use {allowed / 1e9:.1f}; "
            "raise --gpus or --gpu-memory-fraction, or take a quantized checkpoint"
        )


def _check_adapters(settings: Settings, spec: ModelSpec) -> None:
    for name, path in settings.startup_adapters.items():
        try:
            weights = (path / ADAPTER_WEIGHTS).read_bytes()
            read_adapter(read_json(path / ADAPTER_CONFIG), weights, spec, settings.max_lora_rank)
        except (CheckpointError, OSError) as error:
            raise StartupError(f"--lora {name}={path}: {error}") from error


def _find_obstacle(settings: Settings, scratch: Path) -> str:
    try:
        ranks = rehearse(settings, scratch, settings.device == "cuda")
        if settings.device == "cuda" and not settings.ray_address:
            check_fit(settings, ranks, torch.cuda.get_device_properties(0).total_memory)
    except HubError:
        pass  # A mirror may serve whole files and not their headers.
    except OarlockError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        obstacle = _find_obstacle(msgspec.json.decode(sys.stdin.read(), type=Settings), Path(sys.argv[1]))
    print(obstacle, end="")
