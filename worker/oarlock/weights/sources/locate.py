"""Turns the model that a user names into a folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oarlock.core.errors import CheckpointError
from oarlock.weights.quantization import SIDE_FILES
from oarlock.weights.sources.config import read_config
from oarlock.weights.sources.drafts import head_kind
from oarlock.weights.sources.shards import (
    INDEX,
    NUMBERED,
    UNSHARDED,
    complete_series,
    indexed_shards,
    weight_files,
    write_sparse,
)

# Beside the weights, these are all that is downloaded, and all that a server can read.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    *SIDE_FILES,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "adapter_config.json",  # Only to say that the folder holds no model.
    INDEX,
]
HUB_SILENCE_SECONDS = 10.0


class HubError(CheckpointError):
    """The hub did not give what was asked for."""


def small_files(folder: Path) -> list[Path]:
    return [path for pattern in SMALL_FILES for path in sorted(folder.glob(pattern)) if path.is_file()]


def locate(model: str, revision: str | None, before_download: Callable[[], object] = lambda: None) -> Path:
    """`before_download` is called if weights have yet to be fetched."""
    if local := _local_folder(model, revision):
        return local
    folder = _download_small_files(model, revision)
    if not _has_all_weights(folder):
        before_download()
    commit = folder.name  # A branch may have moved since.
    folder = _download(model, commit, [*UNSHARDED, *indexed_shards(folder)])
    return folder if _has_all_weights(folder) else _download(model, commit, [NUMBERED])  # The index may be stale.


def locate_small_files(model: str) -> Path:
    """Like locate, but a hub model's weights are not downloaded."""
    return _local_folder(model, None) or _download_small_files(model, None)


def locate_headers(model: str, revision: str | None, scratch: Path) -> Path:
    """Like locate, but a hub model's weights are not downloaded: it is put in `scratch`, with every tensor zero."""
    if local := _local_folder(model, revision):
        return local
    folder = _download_small_files(model, revision)
    if _has_all_weights(folder):
        return folder
    with _hub_errors(model, revision):
        files = _fetch_headers(model, folder.name)
    for path in small_files(folder):
        (link := scratch / path.relative_to(folder)).parent.mkdir(exist_ok=True)
        link.symlink_to(path)
    for name, file in files.items():
        header = {
            key: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": tensor.data_offsets}
            for key, tensor in file.tensors.items()
        }
        write_sparse(scratch / name, header)
    return scratch


def _fetch_headers(model: str, commit: str) -> dict[str, Any]:
    import huggingface_hub as hub

    try:
        return hub.get_safetensors_metadata(model, revision=commit).files_metadata
    except hub.errors.EntryNotFoundError:  # The index may be stale.
        if not (names := complete_series(hub.list_repo_files(model, revision=commit))):
            raise
        return {name: hub.parse_safetensors_file_metadata(model, name, revision=commit) for name in names}


def _has_all_weights(folder: Path) -> bool:
    return bool(paths := weight_files(folder)) and all(path.exists() for path in paths)


def _local_folder(model: str, revision: str | None) -> Path | None:
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise CheckpointError(f"--revision applies to a hub name, and {model} is a folder")
        return path.resolve()
    if path.exists():
        raise CheckpointError(f"{model} is a file; name the checkpoint's folder")
    return None


def _download_small_files(model: str, revision: str | None) -> Path:
    """Refuses what it can before any weight is fetched."""
    folder = _download(model, revision, SMALL_FILES)
    try:
        read_config(folder)
    except CheckpointError:
        if not head_kind(folder):
            raise
    indexed_shards(folder)
    return folder


def _download(model: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _hub_errors(model, revision):
        return Path(snapshot_download(model, revision=revision, allow_patterns=files))


def _limit_silence(request: Any) -> None:
    """The hub's client waits for ever on some calls, and turns to its cache only once they have failed."""
    limits = request.extensions["timeout"]
    request.extensions["timeout"] = {phase: seconds or HUB_SILENCE_SECONDS for phase, seconds in limits.items()}


@contextmanager
def _hub_errors(model: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors, get_session

    if _limit_silence not in (hooks := get_session().event_hooks["request"]):
        hooks.append(_limit_silence)
    try:
        yield
    except errors.HFValidationError as error:
        raise CheckpointError(f"the folder {model} does not exist") from error
    except errors.GatedRepoError as error:
        raise HubError(f"{model} is gated: ask for access on its hub page, then set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise HubError(f"{model} has no revision {revision}") from error
    except errors.RepositoryNotFoundError as error:
        raise HubError(f"{model} is neither a folder nor a hub model; a private one needs HF_TOKEN") from error
    except (errors.NotASafetensorsRepoError, errors.SafetensorsParsingError) as error:
        raise HubError(f"{model} has no readable {UNSHARDED[0]} or {INDEX}") from error
    except (OSError, errors.HTTPError) as error:  # type: ignore[attr-defined]
        cause = str(error).strip().partition("\n")[0]
        raise HubError(f"{model} is not a folder, and downloading it failed: {cause}") from error
