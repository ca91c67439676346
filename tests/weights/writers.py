"""Rounds a weight and lays it out as each quantization tool does, sharing no code with the readers."""

import json
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Written(NamedTuple):
    config: dict  # The quantization_config.
    tensors: dict  # By their names within the module.
    values: torch.Tensor  # What they stand for, in float32.


def words(codes, bits):
    """Each row as one stream of bits, lowest first, in int32."""
    stream = np.unpackbits(codes.numpy().astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    stream = np.pad(stream.reshape(len(codes), -1), ((0, 0), (0, -codes.shape[1] * bits % 32)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(np.int32))


def _integers(weight, bits, group, symmetric, act_order=False):
    """Codes, float16 scales, zero points, each column's group, and the values."""
    columns, top = weight.shape[1], 2**bits - 1
    order = torch.randperm(columns, generator=torch.Generator().manual_seed(0)) if act_order else torch.arange(columns)
    groups = order // (columns if group == -1 else group)
    blocks = [weight[:, groups == each] for each in range(groups.max() + 1)]
    low = torch.stack([block.amin(1) for block in blocks], dim=1).clamp(max=0)
    high = torch.stack([block.amax(1) for block in blocks], dim=1).clamp(min=0)
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).half().clamp(min=1e-4)
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top).long()
    codes = ((weight / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, top)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def _peaks(weight, block):
    """Each block's largest magnitude. A side of -1 is the weight's own."""
    rows, columns = (size if side == -1 else side for side, size in zip(block, weight.shape, strict=True))
    padded = pad(weight.abs(), (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3))


def _by_element(scales, block, weight):
    rows, columns = (
        torch.arange(size) // side if side != -1 else [0] * size for side, size in zip(block, weight.shape, strict=True)
    )
    return scales.float()[rows][:, columns]


def _nearest(values, table):
    return (values[..., None] - table).abs().argmin(-1)


def _fp8(weight, block, dtype=E4M3):
    scales = _peaks(weight, block) / 400
    codes = (weight / _by_element(scales, block, weight)).to(dtype)
    return codes, scales, codes.float() * _by_element(scales, block, weight)


def _small_floats(weight, kind, global_scale=1.0):
    """A byte for each code, the scales as they are stored, and the values."""
    block = (1, 16 if kind == "nvfp4" else 32)
    wanted = _peaks(weight, block) / (448 if kind == "mxfp8" else 6)
    if kind == "nvfp4":
        stored = scales = (wanted / global_scale).clamp(min=2**-9).to(E4M3)
    else:
        stored, scales = (wanted.log2().ceil() + 127).to(torch.uint8), wanted.log2().ceil().exp2()
    scales = _by_element(scales, block, weight) * global_scale
    if kind == "mxfp8":
        codes = (weight / scales).to(E4M3)
        return codes.view(torch.uint8), stored, codes.float() * scales
    codes = _nearest(weight / scales, FP4)
    return codes, stored, FP4[codes] * scales


def _float_codes(codes, kind):
    return codes.view(E4M3) if kind == "mxfp8" else words(codes, 4).view(torch.uint8)[:, : (codes.shape[1] + 1) // 2]


def gptq(weight, bits=4, group=64, symmetric=False, act_order=False, layout="gptq"):
    codes, scales, zeros, groups, values = _integers(weight, bits, group, symmetric, act_order)
    ones = words(torch.ones(1, 32 // bits), bits) if layout == "gptq" else 0
    config = {"bits": bits, "group_size": group, "sym": symmetric, "desc_act": act_order, "checkpoint_format": layout}
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - ones, "scales": scales.T}
    return Written({"quant_method": "gptq"} | config, tensors | {"g_idx": groups}, values)


def awq(weight, group=64, symmetric=False):
    codes, scales, zeros, _, values = _integers(weight, 4, group, symmetric)
    order = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": not symmetric}
    tensors = {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4), "scales": scales.T}
    return Written(config, tensors, values)


def compressed_config(layout, weights, **group):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights} | group}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}


def compressed_int(weight, bits=4, group=64, symmetric=False, act_order=False, packed=True, packed_zeros=True):
    codes, scales, zeros, groups, values = _integers(weight, bits, group, symmetric, act_order)
    scheme = {"num_bits": bits, "type": "int", "symmetric": symmetric, "actorder": "group" if act_order else None}
    scheme |= {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    tensors = {"weight_scale": scales} | ({"weight_g_idx": groups} if act_order else {})
    if packed:
        tensors |= {"weight_packed": words(codes, bits), "weight_shape": torch.tensor(weight.shape)}
    else:
        tensors["weight"] = (codes - 2 ** (bits - 1)).char()
    if not symmetric:
        tensors["weight_zero_point"] = words(zeros.T, bits).T if packed_zeros else (zeros - 2 ** (bits - 1)).char()
    return Written(compressed_config("pack-quantized" if packed else "int-quantized", scheme), tensors, values)


def compressed_fp8(weight, block=(1, -1), dtype=E4M3, inputs=None):
    codes, scales, values = _fp8(weight, block, dtype)
    strategy = {(1, -1): "channel", (-1, -1): "tensor"}.get(block, "block")
    scheme = {"num_bits": 8, "type": "float", "strategy": strategy}
    scheme |= {"block_structure": block} if strategy == "block" else {}
    tensors = {"weight": codes, "weight_scale": scales[0] if strategy == "tensor" else scales}
    return Written(compressed_config("float-quantized", scheme, input_activations=inputs), tensors, values)


def compressed_small_floats(weight, kind):
    codes, scales, values = _small_floats(weight, kind, 2**-7 if kind == "nvfp4" else 1)
    scheme = {"num_bits": int(kind[-1]), "type": "float", "strategy": "group", "group_size": 32}
    tensors = {"weight" if kind == "mxfp8" else "weight_packed": _float_codes(codes, kind), "weight_scale": scales}
    if kind == "nvfp4":
        scheme |= {"strategy": "tensor_group", "group_size": 16}
        tensors |= {"weight_global_scale": torch.tensor([2.0**7]), "input_global_scale": torch.ones(1)}
    layout = "mxfp8-quantized" if kind == "mxfp8" else f"{kind}-pack-quantized"
    return Written(compressed_config(layout, scheme), tensors, values)


def fp8(weight, block=None, dtype=E4M3, input_scale=None):
    codes, scales, values = _fp8(weight, block or (-1, -1), dtype)
    config = {
        "quant_method": "fp8",
        "weight_block_size": block,
        "activation_scheme": "static" if input_scale else "dynamic",
    }
    tensors = {"weight_scale_inv": scales} if block else {"weight_scale": scales[0, 0]}
    tensors |= {"input_scale": torch.tensor(input_scale)} if input_scale else {}
    return Written(config, {"weight": codes} | tensors, values)


def modelopt(weight, algorithm):
    if algorithm.startswith("FP8"):
        block = {"FP8": (-1, -1), "FP8_PER_CHANNEL_PER_TOKEN": (1, -1), "FP8_PB_WO": (128, 128)}[algorithm]
        codes, scales, values = _fp8(weight, block)
        tensors = {"weight": codes, "weight_scale": scales[:, None, :, None] if block[0] == 128 else scales.squeeze()}
    else:
        kind = algorithm.lower()
        codes, scales, values = _small_floats(weight, kind, 2**-7 if kind == "nvfp4" else 1)
        tensors = {"weight": _float_codes(codes, kind), "weight_scale": scales}
        tensors |= {"weight_scale_2": torch.tensor(2.0**-7)} if kind == "nvfp4" else {}
    tensors |= {"input_scale": torch.tensor(0.25)} if algorithm in ("FP8", "NVFP4") else {}
    return Written({"quant_method": "modelopt", "quant_algo": algorithm}, tensors, values)


def mlx(weight, bits=4, group=64, mode="affine"):
    if mode == "affine":
        codes, scales, zeros, groups, _ = _integers(weight, bits, group, symmetric=False)
        tensors = {"scales": scales, "biases": (-zeros * scales).half()}
        values = codes * scales[:, groups].float() + tensors["biases"][:, groups]
    else:
        codes, scales, values = _small_floats(weight, mode)
        bits, group, tensors = int(mode[-1]), 16 if mode == "nvfp4" else 32, {"scales": scales.view(torch.uint8)}
    tensors["weight"] = words(codes, bits).view(torch.uint32)
    return Written({"bits": bits, "group_size": group, "mode": mode}, tensors, values)


def bitsandbytes(weight, kind="nf4", blocksize=64, double=False, storage=torch.uint8):
    flat, table = weight.reshape(1, -1), torch.linspace(-1, 1, 16) ** 3 if kind == "nf4" else FP4.flip(0) / 6
    scales = _peaks(flat, (1, blocksize))
    state, tensors = {"blocksize": blocksize, "shape": list(weight.shape)}, {"weight.absmax": scales[0]}
    if double:
        offset, levels = float(scales.mean()), torch.linspace(-1, 1, 256)
        outer = _peaks(scales - offset, (1, 256)) + 0.01
        spread = _by_element(outer, (1, 256), scales)
        indices = _nearest((scales - offset) / spread, levels)
        scales = levels[indices] * spread + offset
        state |= {"nested_blocksize": 256, "nested_offset": offset}
        tensors = {
            "weight.absmax": indices[0].byte(),
            "weight.nested_absmax": outer[0],
            "weight.nested_quant_map": levels,
        }
    scales = _by_element(scales, (1, blocksize), flat)
    codes = _nearest(flat / scales, table)
    tensors["weight"] = (codes[0, 0::2] * 16 + codes[0, 1::2]).byte().view(storage)[:, None]
    tensors["weight.quant_map"] = table
    tensors[f"weight.quant_state.bitsandbytes__{kind}"] = torch.tensor(list(json.dumps(state).encode())).byte()
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}
    return Written(config, tensors, (table[codes] * scales).view(weight.shape))


def _each(writer, **choices):
    """A named writer for every combination of the choices."""
    combinations = (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
    return {
        "-".join([writer.__name__, *(f"{key}={value}" for key, value in options.items())]): partial(writer, **options)
        for options in combinations
    }


_EITHER, _SMALL_FLOATS = (False, True), ("mxfp4", "mxfp8", "nvfp4")
WRITERS = (
    _each(gptq, bits=(4, 8), group=(32, 128), symmetric=_EITHER, act_order=_EITHER)
    | _each(gptq, group=(-1, 16, 24, 96, 1024), symmetric=_EITHER, layout=("gptq_v2",))
    | _each(awq, group=(-1, 32, 128), symmetric=_EITHER)
    | _each(compressed_int, bits=(4, 8), group=(-1, 128), symmetric=_EITHER, packed=_EITHER)
    | _each(compressed_int, bits=(4, 8), act_order=_EITHER, packed_zeros=_EITHER)
    | _each(compressed_fp8, block=((1, -1), (-1, -1), (128, 128), (16, 64)), dtype=(E4M3, E5M2))
    | _each(compressed_small_floats, kind=_SMALL_FLOATS)
    | _each(fp8, block=(None, (128, 128), (32, 32)), input_scale=(None, 0.5))
    | _each(modelopt, algorithm=("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "MXFP4", "MXFP8"))
    | _each(mlx, bits=(2, 3, 4, 5, 6, 8), group=(32, 128))
    | _each(mlx, mode=_SMALL_FLOATS)
    | _each(bitsandbytes, kind=("nf4", "fp4"), double=_EITHER)
    | _each(bitsandbytes, blocksize=(128,), storage=(torch.bfloat16,))
)
