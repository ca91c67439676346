"""The back end's operations, as launches of our kernels and of cuBLAS."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.core.errors import CheckpointError
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.attention import PagedAttention
from oarlock.kernels.cuda.matmul import packing
from oarlock.kernels.cuda.matmul.cublas import LibraryProducts
from oarlock.kernels.cuda.matmul.inputs import Inputs
from oarlock.kernels.cuda.matmul.launch import Products, decoder_defines, weights_argument
from oarlock.kernels.cuda.matmul.lora import Adapters
from oarlock.kernels.cuda.peers import Peers
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.cuda.sampling import MAX_VOCAB_SIZE, Sampler
from oarlock.kernels.cuda.speculation import Rounds
from oarlock.kernels.operands import PIECE, VECTOR_TOKENS, Activations, Change, Matrix, Norm, Product, ProductKernel
from oarlock.kernels.state import DeviceState, StepShape
from oarlock.models.spec import Activation, ModelSpec
from oarlock.weights.formats.corrected import CorrectedWeight
from oarlock.weights.formats.weight import Weight

_MAX_HEAD_DIM = 512


def check_supported(spec: ModelSpec, fp8_kv: bool) -> None:
    def require(name: str, value: int, unit: int = 1, most: int | None = None) -> None:
        if value % unit:
            raise CheckpointError(f"{name} is {value}; on a GPU it must be a multiple of {unit}")
        if most is not None and value > most:
            raise CheckpointError(f"{name} is {value}; on a GPU it must be at most {most}")

    require("hidden_size", spec.hidden, PIECE)
    require("vocab_size", spec.vocab_size, most=MAX_VOCAB_SIZE)
    if spec.layer_inputs:
        require("hidden_size_per_layer_input", spec.layer_inputs.width, PIECE)
    for attention in (layer.attention for layer in spec.layers):
        for dim in (attention.key_dim, attention.value_dim):
            require("head_dim, with --fp8-kv," if fp8_kv else "head_dim", dim, PIECE * (1 + fp8_kv), _MAX_HEAD_DIM)
        require("the rotated part of a head", attention.rope.pairing_dim, PIECE)


def _squares(width: int) -> int:
    """Of a token, as in csrc/outputs.cuh."""
    return 4 * ceil_div(width, 4 * packing.TILE_ROWS)


class CudaBackend:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState) -> None:
        self.dtype = launcher.dtype
        self.state = state
        gpu, hopper_only = launcher.gpu, (ProductKernel.MATRIX, ProductKernel.MATRIX_FP8)
        usable = dict.fromkeys(hopper_only, gpu.has_warpgroup_products) | {ProductKernel.FP8: gpu.has_fp8}
        self.kernels = frozenset(kernel for kernel in ProductKernel if usable.get(kernel, True))
        self._launcher = launcher
        self._buffers = buffers
        self._inputs = Inputs(launcher, buffers)
        self._products = Products(launcher, buffers)
        self._library = LibraryProducts(launcher, buffers)
        self._adapters = Adapters(launcher, buffers, state)
        self._attention = PagedAttention(launcher, buffers, state)
        sampler, rounds = Sampler(launcher, buffers, state), Rounds(launcher, buffers, state)
        self.unpack = self._library.unpack
        self.expect_pool, self.look_up, self.accept = rounds.expect, rounds.look_up, rounds.accept
        self.repeat_guess = rounds.repeat_guess
        self.compile_for = launcher.compile_for
        self.expect_adapters = self._adapters.expect
        self.expect_attention, self.attend = self._attention.expect, self._attention.attend
        self.expect_sampling, self.sample = sampler.expect, sampler.sample
        self.nominate, self.elect = sampler.nominate, sampler.elect
        self.redraw, self.adopt = sampler.redraw, sampler.adopt
        self.peer_tokens = 0
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._peers: Peers | None = None

    def use_peers(self, peers: Peers) -> None:
        self._peers, self.peer_tokens = peers, VECTOR_TOKENS

    def pack(self, weight: Weight | CorrectedWeight, bias: Tensor | None, tokens: int) -> Matrix:
        matrix = packing.pack(weight, bias, self.dtype)
        self._buffers.reserve(Region.SQUARES, torch.float32, VECTOR_TOKENS, _squares(matrix.columns))
        self._inputs.expect(matrix, tokens)
        if matrix.activations:
            self._library.expect_fp8(matrix, tokens)
        self._products.expect(matrix)
        if matrix.packed and ProductKernel.MATRIX not in self.kernels:
            self._library.expect_unpacking(matrix)
        return matrix

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread makes CUDA calls meanwhile.
        graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
        work()
        graph.capture_end()
        self._graphs.append(graph)  # The pool would die with its last graph.
        return graph.replay

    @cached_property
    def _graph_pool(self) -> Any:
        """For the libraries' scratch. Graphs run one at a time, so they can share it."""
        return torch.cuda.graph_pool_handle()

    def begin_step(self, shape: StepShape) -> None:
        self._attention.begin_step(shape)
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
            tokens=self.state.tokens,
            out=out,
            first_row=first_row,
            width=out.shape[1],
            scale=scale,
        )

    def gather_rows(self, table: Tensor, indices: Tensor, out: Tensor) -> None:
        grid = (len(out), 1)
        self._launcher.launch("gather_rows", {}, grid, 512, indices=indices, table=table, out=out, width=out.shape[1])

    def add_norm(self, residual: Tensor, change: Change | None, norm: Norm | None, out: Tensor) -> Activations:
        tokens, hidden = residual.shape
        delta, delta_norm, scale, exchanged, partial = change or (None, None, 1.0, False, False)
        peers = self._peers if partial else None
        if exchanged:
            self._launcher.end_chain()
        places = norm.places if norm and tokens <= VECTOR_TOKENS else None  # Scattered writes are slow in bulk.
        split = delta is not None and delta.ndim == 3  # Then it is a product's partial sums.
        self._launcher.launch_small(
            "add_norm",
            tokens,
            512,
            tokens,
            {
                "PIECES": ceil_div(hidden, 512 * PIECE),
                "RANKS": len(peers.inboxes) if peers else 1,
                "NORMS_DELTA": int(delta_norm is not None),
            },
            peers=peers and peers.argument,
            residual=residual,
            **({"partials": delta, "splits": len(delta)} if delta is not None and split else {"delta": delta}),
            delta_gain=delta_norm and delta_norm.gain,
            gain=norm and norm.gain,
            places=places,
            out=out,
            tokens=tokens,
            hidden=hidden,
            delta_eps=delta_norm and delta_norm.eps,
            eps=norm and norm.eps,
            residual_scale=scale,
        )
        return Activations(residual) if norm is None else Activations(out, places is not None)

    def product(self, x: Activations, product: Product, out: Tensor) -> None:
        self._multiply(x, product, "STORE" if out.dtype == self.dtype else "STORE_FLOAT", out)

    def gated_product(self, x: Activations, product: Product, activation: Activation, out: Tensor) -> None:
        ours = product.kernel is ProductKernel.VECTOR or product.kernel.is_matrix
        if ours and (product.low_rank is None or len(out) <= VECTOR_TOKENS):
            self._multiply(x, product, "SILU" if activation == "silu" else "GELU", out)
            return
        both = self._buffers.view(Region.PROJECTED, self.dtype, len(out), product.matrix.rows)
        self.product(x, product, both)
        gate, up = both.unflatten(1, (-1, 2, PIECE)).unbind(2)
        self.activate(gate, up, activation, out)

    def product_add_norm(
        self, x: Activations, product: Product, residual: Tensor, norm: Norm, out: Tensor
    ) -> Activations:
        if len(out) > VECTOR_TOKENS:
            delta, partials = self._buffers.view(Region.DELTA, self.dtype, *out.shape), None
            if product.kernel.is_matrix and product.low_rank is None:
                operand = self._inputs.rounded(self._inputs.in_order(x, product.matrix), product)
                partials = self._products.matrix_or_partials(operand, product.matrix, "STORE", delta)
            else:
                self.product(x, product, delta)
            return self.add_norm(residual, Change(delta if partials is None else partials), norm, out)
        squares = self._buffers.view(Region.SQUARES, torch.float32, len(out), _squares(product.matrix.rows))
        gains = {"gain": norm.gain, "gain_peak": norm.peak, "places": norm.places}
        self._multiply(x, product, "ADD_NORM", out, residual=residual, next_squares=squares, **gains)
        return Activations(out, norm.places is not None, squares, norm)

    def _multiply(self, x: Activations, product: Product, epilogue: str, out: Tensor, **add_norm: Any) -> None:
        matrix, kernel, low_rank = product
        x = self._inputs.in_order(x, matrix)
        fused = self._adapters.shrink(x.values, low_rank) if low_rank and len(out) <= VECTOR_TOKENS else None
        if kernel is ProductKernel.VECTOR:
            self._products.vector(x, matrix, epilogue, out, low_rank=fused, **add_norm)
        elif kernel.is_matrix:
            self._products.matrix(self._inputs.rounded(x, product), matrix, epilogue, out)
        elif kernel is ProductKernel.FP8:
            self._library.fp8(self._inputs.rounded(x, product), matrix, out)
        else:
            self._library.elements(x.values, matrix, out)
        if low_rank and not fused:
            self._adapters.add(x.values, low_rank, out)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        tokens, pieces, _ = gate.shape
        self._launcher.launch_small(
            "activate",
            ceil_div(tokens * pieces, 256),
            256,
            tokens,
            gate=gate,
            up=up,
            out=out,
            tokens=tokens,
            pieces=pieces,
            piece_stride=gate.stride(1),
            gate_stride=gate.stride(0),
            up_stride=up.stride(0),
            gelu=activation != "silu",
        )
