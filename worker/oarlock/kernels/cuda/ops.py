"""The maths of a forward pass, as launches of our kernels and of cuBLAS."""

from typing import Any

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.attention.paged import PagedAttention
from oarlock.kernels.cuda.delta_rule import DeltaRule
from oarlock.kernels.cuda.latent.attention import LatentAttention
from oarlock.kernels.cuda.matmul import packing
from oarlock.kernels.cuda.matmul.cublas import Cublas
from oarlock.kernels.cuda.matmul.epilogue import Epilogue, activation_kind, squares_stride
from oarlock.kernels.cuda.matmul.experts import ExpertMatmuls
from oarlock.kernels.cuda.matmul.inputs import Inputs
from oarlock.kernels.cuda.matmul.launch import Matmuls, decoder_defines, weights_argument
from oarlock.kernels.cuda.matmul.lora import Adapters
from oarlock.kernels.cuda.peers import Peers
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.limits import PEER_ALL_REDUCE_TOKENS, SMALL_GEMM_TOKENS
from oarlock.kernels.operands import (
    VEC8,
    Activations,
    DeferredNorm,
    ExpertCall,
    Matmul,
    MatmulInput,
    MatmulKernel,
    Matrix,
    Norm,
    ResidualUpdate,
)
from oarlock.kernels.state import DeviceState, Purpose, StepShape
from oarlock.models.blocks.block import Activation
from oarlock.weights.formats.corrected import CorrectedWeight
from oarlock.weights.formats.weight import Weight


class CudaOps:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState) -> None:
        self.dtype = launcher.dtype
        self._state = state
        gpu, gemms = launcher.gpu, (MatmulKernel.GEMM, MatmulKernel.GEMM_FP8)
        usable = dict.fromkeys(gemms, gpu.has_wgmma) | {MatmulKernel.CUBLAS_FP8: gpu.has_fp8}
        self.kernels = frozenset(kernel for kernel in MatmulKernel if usable.get(kernel, True))
        self._launcher = launcher
        self._buffers = buffers
        self._inputs = Inputs(launcher, buffers)
        self._matmuls = Matmuls(launcher, buffers)
        self._library = Cublas(launcher, buffers)
        self._adapters = Adapters(launcher, buffers, state)
        self._attention = PagedAttention(launcher, buffers, state)
        self._experts = ExpertMatmuls(launcher, buffers, state)
        self.reserve_experts = self._experts.reserve
        self._latent = latent = LatentAttention(launcher, buffers, state, self._attention)
        self.reserve_latent, self.append_latent, self.attend_latent = latent.reserve, latent.append, latent.attend
        self.unpack = self._library.unpack
        self.reserve_lora = self._adapters.reserve
        self.reserve_attention, self.attend = self._attention.reserve, self._attention.attend
        self.mean_squares, self.append_kv = self._attention.mean_squares, self._attention.append
        self.delta_rule = DeltaRule(launcher, buffers, state)
        self.reserve_delta_rule = self.delta_rule.reserve
        self.peer_tokens = 0
        self._peers: Peers | None = None

    def use_peers(self, peers: Peers) -> None:
        self._peers, self.peer_tokens = peers, PEER_ALL_REDUCE_TOKENS

    def pack(self, weight: Weight | CorrectedWeight, bias: Tensor | None, tokens: int) -> Matrix:
        matrix = packing.pack(weight, bias, self.dtype, self._launcher.gpu)
        self._buffers.reserve(Region.SQUARES, torch.float32, SMALL_GEMM_TOKENS, squares_stride(matrix.columns))
        self._inputs.reserve(matrix, tokens)
        if matrix.activations:
            self._library.reserve_fp8(matrix, tokens)
        self._matmuls.reserve(matrix)
        if matrix.packed and MatmulKernel.GEMM not in self.kernels:
            self._library.reserve_unpacking(matrix)
        return matrix

    def begin_step(self, shape: StepShape) -> None:
        self._attention.begin_step(shape)
        self._experts.counts_reads = shape.decoding and shape.purpose is Purpose.PLAIN
        self._latent.begin_step(shape)
        if shape.adapters:
            self._adapters.begin_step(shape.tokens)

    def embed(self, table: Matrix, first_row: int, scale: float, out: Tensor) -> None:
        self._launcher.launch(
            "embed",
            decoder_defines(table),
            (len(out), 1),
            512,
            overlap=False,
            weights=weights_argument(table),
            tokens=self._state.tokens,
            out=out,
            first_row=first_row,
            width=out.shape[1],
            scale=scale,
        )

    def gather_rows(self, table: Tensor, indices: Tensor, out: Tensor) -> None:
        grid = (len(out), 1)
        self._launcher.launch("gather_rows", {}, grid, 512, indices=indices, table=table, out=out, width=out.shape[1])

    def copy_rows(self, rows: Tensor, out: Tensor) -> None:
        tokens, vec8s = len(rows), rows.shape[1] // VEC8
        arguments: dict[str, Any] = {"tokens": tokens, "vec8s": vec8s, "out_stride": out.stride(0)}
        self._launcher.launch_small(
            "copy_rows", ceil_div(tokens * vec8s, 256), 256, tokens, rows=rows, out=out, **arguments
        )

    def add_norm(self, residual: Tensor, update: ResidualUpdate | None, norm: Norm | None, out: Tensor) -> Activations:
        tokens, hidden = residual.shape
        delta, delta_norm, scale, exchanged, partial, branch_norm = update or (None, None, 1.0, False, False, None)
        peers = self._peers if partial else None
        if exchanged:
            self._launcher.end_chain()
        # Scattered writes are slow in bulk.
        inverse_perm = norm.inverse_perm if norm and tokens <= SMALL_GEMM_TOKENS else None
        partials = delta if delta is not None and delta.ndim == 3 and not branch_norm else None  # A matmul's.
        self._launcher.launch_small(
            "add_norm",
            tokens,
            512,
            tokens,
            {
                "VEC8S": ceil_div(hidden, 512 * VEC8),
                "RANKS": len(peers.inboxes) if peers else 1,
                "BRANCHES": len(branch_norm.gain) if branch_norm else 1,
                "GAINS": norm.gain.numel() // hidden if norm else 1,
                "NORMS_DELTA": int(delta_norm is not None),
            },
            peers=peers and peers.argument,
            residual=residual,
            delta=delta if partials is None else None,
            partials=partials,
            splits=0 if partials is None else len(partials),
            branch_gains=branch_norm and branch_norm.gain,
            delta_gain=delta_norm and delta_norm.gain,
            gain=norm and norm.gain,
            inverse_perm=inverse_perm,
            out=out,
            tokens=tokens,
            hidden=hidden,
            branch_eps=branch_norm and branch_norm.eps,
            delta_eps=delta_norm and delta_norm.eps,
            eps=norm and norm.eps,
            residual_scale=scale,
        )
        return Activations(residual) if norm is None else Activations(out, inverse_perm is not None)

    def matmul(self, x: MatmulInput, matmul: Matmul, out: Tensor) -> None:
        self._multiply(x, matmul, Epilogue("STORE" if out.dtype == self.dtype else "STORE_FLOAT"), out)

    def gated_matmul(self, x: MatmulInput, matmul: Matmul, activation: Activation, out: Tensor) -> None:
        ours = matmul.kernel is MatmulKernel.SMALL_GEMM or matmul.kernel.is_gemm
        if ours and (matmul.lora is None or len(out) <= SMALL_GEMM_TOKENS):
            self._multiply(x, matmul, Epilogue(activation_kind(activation)), out)
            return
        both = self._buffers.view(Region.PROJECTED, self.dtype, len(out), matmul.matrix.rows)
        self.matmul(x, matmul, both)
        gate, up = both.unflatten(1, (-1, 2, VEC8)).unbind(2)
        self.activate(gate, up, activation, out)

    def matmul_add_norm(self, x: MatmulInput, matmul: Matmul, residual: Tensor, norm: Norm, out: Tensor) -> MatmulInput:
        if len(out) > SMALL_GEMM_TOKENS:
            delta, partials = self._buffers.view(Region.DELTA, self.dtype, *out.shape), None
            if isinstance(x, Activations) and matmul.kernel.is_gemm and matmul.lora is None:
                operand = self._inputs.rounded(self._inputs.in_order(x, matmul.matrix), matmul)
                partials = self._matmuls.gemm_or_partials(operand, matmul.matrix, Epilogue("STORE"), delta)
            else:
                self.matmul(x, matmul, delta)
            return self.add_norm(residual, ResidualUpdate(delta if partials is None else partials), norm, out)
        epilogue, normed = self._deferring(residual, norm, out)
        self._multiply(x, matmul, epilogue, out)
        return normed

    def experts(self, call: ExpertCall, out: Tensor) -> None:
        self._experts.run(call, Epilogue("STORE"), out)

    def experts_add_norm(self, call: ExpertCall, residual: Tensor, norm: Norm, out: Tensor) -> MatmulInput:
        if len(out) > SMALL_GEMM_TOKENS:
            delta = self._buffers.view(Region.DELTA, self.dtype, *out.shape)
            self.experts(call, delta)
            return self.add_norm(residual, ResidualUpdate(delta), norm, out)
        epilogue, normed = self._deferring(residual, norm, out)
        self._experts.run(call, epilogue, out)
        return normed

    def _deferring(self, residual: Tensor, norm: Norm, out: Tensor) -> tuple[Epilogue, DeferredNorm]:
        """The epilogue that adds to the residual, and what it leaves in `out`."""
        squares = self._buffers.view(Region.SQUARES, torch.float32, len(out), squares_stride(out.shape[1]))
        normed = DeferredNorm(Activations(out, norm.inverse_perm is not None), squares, norm)
        return Epilogue("ADD_NORM", residual=residual, norm=norm, next_squares=squares), normed

    def _multiply(self, x: MatmulInput, matmul: Matmul, epilogue: Epilogue, out: Tensor) -> None:
        matrix, kernel, lora = matmul
        if isinstance(x, DeferredNorm):
            assert kernel is MatmulKernel.SMALL_GEMM, f"{kernel.value} cannot finish a deferred norm"
            epilogue = epilogue._replace(input_norm=x)
            x = x.undivided
        x = self._inputs.in_order(x, matrix)
        fused = self._adapters.lora_a(x.values, lora) if lora and len(out) <= SMALL_GEMM_TOKENS else None
        if kernel is MatmulKernel.SMALL_GEMM:
            self._matmuls.gemv_or_small_gemm(x, matrix, epilogue._replace(lora=fused), out)
        elif kernel.is_gemm:
            self._matmuls.gemm(self._inputs.rounded(x, matmul), matrix, epilogue, out)
        elif kernel is MatmulKernel.CUBLAS_FP8:
            self._library.fp8(self._inputs.rounded(x, matmul), matrix, out)
        else:
            self._library.elements(x.values, matrix, out)
        if lora and not fused:
            self._adapters.add(x.values, lora, out)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        tokens, vec8s, _ = gate.shape
        self._launcher.launch_small(
            "activate",
            ceil_div(tokens * vec8s, 256),
            256,
            tokens,
            gate=gate,
            up=up,
            out=out,
            tokens=tokens,
            vec8s=vec8s,
            vec8_stride=gate.stride(1),
            gate_stride=gate.stride(0),
            b_stride=up.stride(0),
            gelu=activation != "silu",
        )
