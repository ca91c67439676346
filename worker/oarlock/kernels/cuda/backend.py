"""Puts the CUDA back end together, and refuses the shapes that its kernels cannot take."""

from oarlock.core.errors import CheckpointError
from oarlock.kernels.buffers import Buffers
from oarlock.kernels.cuda import delta_rule
from oarlock.kernels.cuda.matmul import routes
from oarlock.kernels.cuda.ops import CudaOps
from oarlock.kernels.cuda.runtime.graphs import CudaGraphs
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.cuda.sampling import MAX_VOCAB_SIZE, CudaSampler
from oarlock.kernels.cuda.speculation import CudaSpeculation
from oarlock.kernels.interface import Backend
from oarlock.kernels.operands import VEC8
from oarlock.kernels.state import DeviceState
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.delta_net import DeltaNetSpec
from oarlock.models.blocks.experts import ExpertsSpec
from oarlock.models.blocks.latent import LatentAttentionSpec
from oarlock.models.spec import ModelSpec

_MAX_HEAD_DIM = 512


def check_supported(spec: ModelSpec, fp8_kv: bool) -> None:
    def require(name: str, value: int, unit: int = 1, most: int | None = None) -> None:
        if value % unit:
            raise CheckpointError(f"{name} is {value}; on a GPU it must be a multiple of {unit}")
        if most is not None and value > most:
            raise CheckpointError(f"{name} is {value}; on a GPU it must be at most {most}")

    require("hidden_size", spec.hidden, VEC8)
    require("vocab_size", spec.vocab_size, most=MAX_VOCAB_SIZE)
    if spec.layer_inputs:
        require("hidden_size_per_layer_input", spec.layer_inputs.width, VEC8)
    for latent in spec.blocks(LatentAttentionSpec):
        cached = VEC8 * (1 + fp8_kv)
        require("q_lora_rank", latent.query_rank or 0, VEC8, 4096)
        require("kv_lora_rank", latent.latent_dim, cached, 512)
        require("qk_rope_head_dim", latent.rope_dim, cached, 64)
        require("qk_nope_head_dim", latent.nope_dim, VEC8, 256)
        require("v_head_dim", latent.value_dim, VEC8, _MAX_HEAD_DIM)
    for attention in spec.blocks(AttentionSpec):
        for dim in (attention.key_dim, attention.value_dim):
            require("head_dim, with --fp8-kv," if fp8_kv else "head_dim", dim, VEC8 * (1 + fp8_kv), _MAX_HEAD_DIM)
        require("the rotated part of a head", attention.rope.pairing_dim, VEC8)
    for block in spec.blocks(ExpertsSpec):
        require("the number of experts", block.router.experts, most=routes.MAX_EXPERTS)
        require("n_group", block.router.groups, most=routes.MAX_EXPERT_GROUPS)
        require("num_experts_per_tok", block.router.top_k, most=routes.MAX_TOP_K)
    for delta_net in spec.blocks(DeltaNetSpec):
        require("linear_key_head_dim", delta_net.key_dim, delta_rule.HEAD_DIM_UNIT, delta_rule.MAX_HEAD_DIM)
        require("linear_value_head_dim", delta_net.value_dim, delta_rule.HEAD_DIM_UNIT, delta_rule.MAX_HEAD_DIM)
        require("linear_conv_kernel_dim", delta_net.taps, most=delta_rule.MAX_TAPS)


def cuda_backend(launcher: Launcher, buffers: Buffers, state: DeviceState) -> Backend:
    parts = launcher, buffers, state
    return Backend(state, CudaOps(*parts), CudaSampler(*parts), CudaSpeculation(*parts), CudaGraphs(launcher))
