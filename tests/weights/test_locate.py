import json
from unittest.mock import MagicMock

import huggingface_hub
import pytest
from huggingface_hub import errors
from huggingface_hub.utils import SafetensorsFileMetadata, SafetensorsRepoMetadata, TensorInfo, filter_repo_objects

from oarlock.weights.sources.config import read_spec
from oarlock.weights.sources.locate import locate, locate_headers
from oarlock.weights.sources.shards import weight_files
from tests.weights.helpers import refused

SERIES = [f"model-0000{index}-of-00002.safetensors" for index in (1, 2)]
STALE = {"model.safetensors.index.json": {"weight_map": {"a": "model-00001-of-00005.safetensors"}}}
STALE |= {name: {} for name in SERIES}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of a hub model, by name. They are downloaded to tmp_path."""
    files = {"config.json": {"model_type": "llama"}, "tokenizer.json": {}}
    files |= {name: {} for name in ("consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "model.py")}

    def download(model, revision, allow_patterns):
        assert model == "owner/name" and revision in ("v2", tmp_path.name)  # The second stands for its commit.
        for name in filter_repo_objects(files, allow_patterns=allow_patterns):
            (tmp_path / name).write_text(json.dumps(files[name]))
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return files


@pytest.mark.parametrize(
    "weights",
    [
        {"model.safetensors": {}},
        {"model.safetensors.index.json": {"weight_map": {"a": "part-1.safetensors"}}, "part-1.safetensors": {}},
        STALE,
    ],
)
def test_only_the_needed_files_are_downloaded(hub, weights):
    hub |= weights
    assert {path.name for path in locate("owner/name", "v2").iterdir()} == {"config.json", "tokenizer.json", *weights}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}, "hqq"),
    ],
)
def test_another_architecture_or_method_is_refused_before_the_weights_are_downloaded(hub, tmp_path, config, named):
    hub |= {"config.json": config, "model.safetensors": {}}
    with refused(named):
        locate("owner/name", "v2")
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("error", "named"),
    [
        (errors.GatedRepoError("403", response=MagicMock()), "is gated"),
        (errors.RepositoryNotFoundError("404", response=MagicMock()), "neither a folder nor a hub model"),
        (errors.RevisionNotFoundError("404", response=MagicMock()), "no revision v2"),
        (errors.LocalEntryNotFoundError("No connection.\nTry again."), "No connection"),
        (errors.HTTPError("Connection refused"), "Connection refused"),
    ],
)
def test_a_hub_error_is_one_line(monkeypatch, error, named):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", MagicMock(side_effect=error))
    with refused(f"owner/name.*{named}"):
        locate("owner/name", "v2")


def test_headers_are_fetched_without_the_weights(hub, tmp_path, tmp_path_factory, monkeypatch):
    hub["model.safetensors.index.json"] = {"weight_map": {"model.norm.weight": "part-1.safetensors"}}
    hub["part-1.safetensors"] = {}
    file = SafetensorsFileMetadata({}, {"model.norm.weight": TensorInfo("F16", [2**28], (0, 2**29))})
    fetch = MagicMock(return_value=SafetensorsRepoMetadata(None, True, {}, {"part-1.safetensors": file}))
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", fetch)
    folder = locate_headers("owner/name", "v2", tmp_path_factory.mktemp("scratch"))
    assert read_spec(folder).dtype == "float16" and not (tmp_path / "part-1.safetensors").exists()
    assert (folder / "part-1.safetensors").stat().st_blocks < 1000
    downloaded = locate("owner/name", "v2")
    assert locate_headers("owner/name", "v2", tmp_path_factory.mktemp("scratch")) == downloaded


def test_headers_are_fetched_past_a_stale_index(hub, tmp_path_factory, monkeypatch):
    hub |= STALE
    absent = errors.RemoteEntryNotFoundError("404", response=MagicMock())
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", MagicMock(side_effect=absent))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", MagicMock(return_value=list(hub)))
    header = MagicMock(return_value=SafetensorsFileMetadata({}, {}))
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
    folder = locate_headers("owner/name", "v2", tmp_path_factory.mktemp("scratch"))
    assert [path.name for path in weight_files(folder)] == SERIES


def test_local_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert locate(".", None) == tmp_path
    with refused("does not exist"):
        locate(str(tmp_path / "absent"), None)
    with refused("is a file"):
        locate("file", None)
    with refused("--revision"):
        locate(".", "v2")
