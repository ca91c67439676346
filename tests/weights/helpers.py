import json
import random
from contextlib import closing, contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

from oarlock.core.arithmetic import ceil_div
from oarlock.core.errors import CheckpointError
from oarlock.models.tensors import VectorSpec
from oarlock.weights.formats.quantized import COLUMN_OFFSET_UNIT, GROUP_UNIT, QuantizedWeight
from oarlock.weights.sources.config import read_spec
from oarlock.weights.sources.source import open_source

K_PROJ = "model.layers.0.self_attn.k_proj"


def opened(folder, random_weights=None, device="cpu"):
    return closing(open_source(folder, read_spec(folder), torch.device(device), random_weights))


def whole(source, module, shape):
    return source.linear(module, tuple(shape), range(shape[0]), range(shape[1]))


def check_slices(source, module, expected):
    rng, (height, width) = random.Random(0), expected.shape
    parts = [(range(height), range(width))]
    for step in [8] * 12 + [1] * 4:
        top, left = rng.randrange(height), rng.randrange(0, width, step)
        parts.append((range(top, rng.randint(top + 1, height)), range(left, rng.randint(left + 1, width))))
    for rows, columns in parts:
        weight = source.linear(module, (height, width), rows, columns)
        wanted = expected[rows.start : rows.stop, columns.start : columns.stop]
        # Tools multiply two scales in either order, which moves the last bit.
        torch.testing.assert_close(weight.dequantize(torch.float32).cpu(), wanted, rtol=2e-7, atol=0)
        for tensor in weight.tensors.values():
            assert tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        if isinstance(weight, QuantizedWeight):
            check_layout(weight)


def check_layout(weight):
    """What the kernels rely on."""
    stored = weight.stored_columns
    assert (
        weight.group % GROUP_UNIT == 0
        and weight.column_offset % COLUMN_OFFSET_UNIT == 0
        and weight.column_offset < weight.group
    )
    assert weight.codes.dtype == torch.uint8 and weight.codes.shape[1] == ceil_div(stored * weight.code.bits, 8)
    for by_group in (weight.scales, weight.zeros, weight.offsets):
        assert by_group is None or by_group.shape == (weight.shape[0], ceil_div(stored, weight.group))
    if weight.order is not None:
        assert weight.column_offset == 0 and stored % GROUP_UNIT == 0 and weight.order.dtype == torch.int32
        assert sorted(weight.order[weight.order >= 0].tolist()) == list(range(weight.columns))


def weight_shapes(folder):
    """Of every matrix in a Llama."""
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig.from_pretrained(folder))
    return {name.removesuffix(".weight"): each.shape for name, each in model.named_parameters() if each.ndim == 2}


def load_model(folder, random_weights=None):
    """A float32 transformers model filled through a source."""
    model = LlamaForCausalLM(LlamaConfig.from_pretrained(folder, tie_word_embeddings=read_spec(folder).tied_head))
    with opened(folder, random_weights) as source:
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.data = source.vector(VectorSpec(name, len(parameter))).float()
            else:
                parameter.data = whole(source, name.removesuffix(".weight"), parameter.shape).dequantize(torch.float32)
        source.check_all_used()
    return model.requires_grad_(False)


@contextmanager
def refused(match):
    with pytest.raises(CheckpointError, match=match) as caught:
        yield
    assert "\n" not in str(caught.value)


@contextmanager
def edited_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextmanager
def edited_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    yield tensors
    save_file(tensors, folder / "model.safetensors")
