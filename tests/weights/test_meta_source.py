"""Planning sees the weights that serving will, from a checkpoint's files, their headers, or its configuration."""

import json
import shutil

import pytest
import torch

from oarlock.models.tensors import VectorSpec
from oarlock.weights.formats.dense import DenseWeight
from oarlock.weights.sources.shards import INDEX, write_sparse
from tests.support.checkpoints import producer_checkpoint, producer_models, save_modules, write_tiny_llama
from tests.weights import writers
from tests.weights.helpers import K_PROJ, opened, refused, weight_shapes, whole
from tests.weights.writers import WRITERS

SHAPE = (136, 384)


def exact_form(weight):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in weight.tensors.items()}, rough_form(weight)


def rough_form(weight):
    """All but the type of the scales, and a global scale, which a configuration does not give."""
    if isinstance(weight, DenseWeight):
        return weight.shape, weight.values.dtype
    shapes = {name: tensor.shape for name, tensor in weight.tensors.items() if name != "row_scales"}
    return weight.code, shapes, weight.group, weight.order is None, weight.activations and weight.activations.scaling


def forms(folder, device, shapes, form):
    with opened(folder, device=device) as source:
        weights = {name: whole(source, name, shape) for name, shape in shapes.items()}
        assert all(tensor.device.type == device for each in weights.values() for tensor in each.tensors.values())
    return {name: form(weight) for name, weight in weights.items()}


def check_every_stage(folder, shapes):
    """Takes away the folder's values, and then its weight file."""
    exact, rough = forms(folder, "cpu", shapes, exact_form), forms(folder, "cpu", shapes, rough_form)
    assert forms(folder, "meta", shapes, exact_form) == exact
    content = (folder / "model.safetensors").read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    header.pop("__metadata__", None)
    write_sparse(folder / "model.safetensors", header)
    assert forms(folder, "meta", shapes, exact_form) == exact
    (folder / "model.safetensors").unlink()
    assert forms(folder, "meta", shapes, rough_form) == rough


@pytest.mark.parametrize("name", [name for name in WRITERS if "e5m2" not in name and "blocksize" not in name])
def test_every_dialect_is_foreseen(tmp_path, name):
    save_modules(tmp_path, {K_PROJ: WRITERS[name](torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)))})
    check_every_stage(tmp_path, {K_PROJ: SHAPE})


@pytest.mark.parametrize("name", producer_models())
def test_a_producers_checkpoint_is_foreseen(tmp_path, name):
    folder = shutil.copytree(producer_checkpoint(name), tmp_path / name, copy_function=shutil.copyfile)
    folder.chmod(0o700)
    check_every_stage(folder, weight_shapes(folder))


@pytest.mark.parametrize(
    ("writer", "settings"),
    [
        (writers.gptq, {"dynamic": {r"-:.*\.1\.mlp": {}}}),
        (writers.awq, {"modules_to_not_convert": ["layers.1.mlp"]}),
        (writers.compressed_int, {"ignore": [r"re:.*\.1\.mlp"]}),
        (writers.fp8, {"ignored_layers": ["model.layers.1.*"]}),
        (writers.bitsandbytes, {"llm_int8_skip_modules": ["model.layers.1"]}),
        (writers.mlx, {"model.layers.1.mlp.up_proj": False}),
    ],
)
def test_a_configuration_alone_shows_which_modules_are_dense(tmp_path, writer, settings):
    save_modules(tmp_path, {K_PROJ: writer(torch.ones(SHAPE))}, **settings)
    (tmp_path / "model.safetensors").unlink()
    with opened(tmp_path, device="meta") as source:
        weights = [whole(source, f"model.layers.{layer}.mlp.up_proj", SHAPE) for layer in (0, 1, 10)]
    assert [isinstance(weight, DenseWeight) for weight in weights] == [False, True, False]


def test_an_index_without_its_shards_can_be_planned_and_not_served(tmp_path):
    (write_tiny_llama(tmp_path) / "model.safetensors").unlink()
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": "part-1.safetensors"}}))
    with opened(tmp_path, device="meta") as source:
        assert (
            whole(source, K_PROJ, (128, 256)).values.is_meta
            and source.vector(VectorSpec("model.norm.weight", 256)).is_meta
        )
    with refused(r"part-1\.safetensors is missing"):
        opened(tmp_path)
