"""Turns the model that a user names into a folder."""

from pathlib import Path

from oarlock.checkpoint.config import read_config
from oarlock.checkpoint.shards import INDEX, UNSHARDED, indexed_shards
from oarlock.core.errors import CheckpointError

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
]


def locate(model: str, revision: str | None) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise CheckpointError(f"--revision applies to a hub name, and {model} is a folder")
        return path.resolve()
    if path.exists():
        raise CheckpointError(f"{model} is a file; name the checkpoint's folder")
    folder = _download(model, revision, SMALL_FILES)
    read_config(folder)  # Refuse a model before fetching its weights.
    return _download(model, revision, [*UNSHARDED, *indexed_shards(folder)])


def _download(model: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=files))
    except errors.HFValidationError as error:
        raise CheckpointError(f"the folder {model} does not exist") from error
    except errors.GatedRepoError as error:
        raise CheckpointError(f"{model} is gated: ask for access on its hub page, then set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{model} has no revision {revision}") from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(f"{model} is neither a folder nor a hub model; a private one needs HF_TOKEN") from error
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"{model} is not a folder, and downloading it failed: {cause}") from error
