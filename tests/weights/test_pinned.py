"""A checkpoint stays as it was at start-up, on the driver's host and on others, or reading it is refused."""

import dataclasses
import os
import shutil

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from oarlock.weights.sources.pinned import Pin, check_unchanged, find_pinned
from oarlock.weights.sources.shards import write_sparse
from tests.weights.helpers import refused

WEIGHTS = "model.safetensors"
NAMES = [f"layer.{index}" for index in range(20)]


def write_weights(path, changed=None):
    save_file({name: np.full(4000, name == changed, np.float32) for name in NAMES}, path)


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_weights(folder / WEIGHTS)
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_text("{}")
    return folder


def on_another_host(pin, scratch):
    scratch.mkdir(exist_ok=True)
    return find_pinned(dataclasses.replace(pin.manifest, folder=scratch / "absent" / pin.folder.name), scratch)


def test_renaming_deleting_and_adding_files_changes_nothing_on_the_drivers_host(source, tmp_path):
    pin = Pin(source)
    write_weights(tmp_path / "other", changed=NAMES[0])
    os.replace(tmp_path / "other", source / WEIGHTS)
    (source / "tokenizer.json").write_text("[]")
    (source / "generation_config.json").write_text("{}")
    for _ in range(2):
        folder = find_pinned(pin.manifest, tmp_path)
        assert not load_file(folder / WEIGHTS)[NAMES[0]].any()
        assert (folder / "tokenizer.json").read_text() == "{}" and not (folder / "generation_config.json").exists()
        shutil.rmtree(source, ignore_errors=True)
    del pin
    assert not folder.exists()


@pytest.mark.parametrize("change", ["one byte", "a tensor, at the same time", "truncation"])
def test_weights_that_are_written_over_are_refused_by_name(source, tmp_path, change):
    pin, before = Pin(source), (source / WEIGHTS).stat()
    write_weights(tmp_path / "other", changed=NAMES[7])
    contents = {"one byte": (source / WEIGHTS).read_bytes()[:-1] + b"\1", "truncation": b""}
    (source / WEIGHTS).write_bytes(contents.get(change, (tmp_path / "other").read_bytes()))
    os.utime(source / WEIGHTS, ns=(0, before.st_mtime_ns + (change == "one byte")))
    for read in (lambda: check_unchanged(pin.folder), lambda: find_pinned(pin.manifest, tmp_path)):
        with refused(f"{source / WEIGHTS} has changed"):
            read()


def test_another_host_takes_a_copy_and_no_other_file(source, tmp_path):
    pin = Pin(source)
    for name in NAMES:
        (source / WEIGHTS).unlink()
        write_weights(source / WEIGHTS, changed=name)
        with refused(f"{WEIGHTS} on .* is not the file"):
            on_another_host(pin, tmp_path / "host")
    write_weights(source / WEIGHTS)
    (source / "generation_config.json").write_text("{}")
    with refused("generation_config.json on"):
        on_another_host(pin, tmp_path / "host")
    (source / "generation_config.json").unlink()
    folder = on_another_host(pin, tmp_path / "host")

    (source / "tokenizer.json").write_text("[]")
    assert (on_another_host(pin, tmp_path / "host") / "tokenizer.json").read_text() == "{}"
    assert list((tmp_path / "host").iterdir()) == [folder]
    os.utime(source / WEIGHTS, ns=(0, 0))
    with refused("has changed"):
        on_another_host(pin, tmp_path / "host")


def test_little_of_a_large_file_is_read(source):
    size = 1 << 20
    tensors = {str(at): {"data_offsets": [at * size, (at + 1) * size]} for at in range(5000)}
    write_sparse(source / WEIGHTS, tensors)
    before = psutil.Process().io_counters().read_chars
    Pin(source)
    assert psutil.Process().io_counters().read_chars - before < 2 << 20
