"""The back end's operations, as launches of our kernels, cuBLAS and FlashAttention."""

from collections.abc import Callable

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.core.errors import CheckpointError
from oarlock.core.requests import MAX_LOGIT_BIAS, MAX_TOP_LOGPROBS
from oarlock.core.spec import Activation, ModelSpec
from oarlock.formats.weight import Weight
from oarlock.kernels.backend import PIECE, Activations, Heads, KvPages, Matrix, Norm, ProductKernel, Qkv
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda import packing
from oarlock.kernels.cuda.attention import PagedAttention
from oarlock.kernels.cuda.launcher import Launcher
from oarlock.kernels.cuda.products import Products
from oarlock.kernels.state import DenseBatch, DeviceState, StepShape

BAND = 512  # Logits that the sampler sums up together, in BAND_WORDS.
BAND_WORDS = 8
_MAX_BANDS = 1024
_MAX_HEAD_DIM = 256


def check_supported(spec: ModelSpec) -> None:
    if spec.hidden % PIECE:
        raise CheckpointError(f"hidden_size {spec.hidden} must be a multiple of {PIECE} on a GPU")
    if spec.vocab_size > BAND * _MAX_BANDS:
        raise CheckpointError(f"vocab_size {spec.vocab_size} must be at most {BAND * _MAX_BANDS} on a GPU")
    for layer in spec.layers:
        if (dim := layer.attention.key_dim) % PIECE or dim > _MAX_HEAD_DIM:
            raise CheckpointError(f"head_dim {dim} must be a multiple of {PIECE}, at most {_MAX_HEAD_DIM}, on a GPU")


class CudaBackend:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState, kv_heads: int) -> None:
        self.dtype = launcher.dtype
        self.has_matrix_kernel = launcher.gpu.has_warpgroup_products
        self.state = state
        self._launcher = launcher
        self._launch = launcher.launch
        self._buffers = buffers
        self._products = Products(launcher, buffers)
        self._attention = PagedAttention(launcher, buffers, state, kv_heads)

    def pack(self, weight: Weight, bias: Tensor | None) -> Matrix:
        return packing.pack(weight, bias, self.dtype)

    def compile_for(self, work: Callable[[], None]) -> None:
        self._launcher.compile_for(work)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")  # NCCL's watchdog thread makes CUDA calls meanwhile.
        work()
        graph.capture_end()
        return graph.replay

    def begin_step(self, shape: StepShape) -> None:
        self._attention.begin_step(shape)

    def gather_rows(self, table: Tensor, indices: Tensor, first_row: int, out: Tensor) -> None:
        self._launch(
            "gather_rows",
            {},
            (len(out), 1),
            512,
            overlap=False,
            indices=indices,
            table=table,
            out=out,
            index_stride=indices.stride(0),
            first_row=first_row,
            rows=len(table),
            table_stride=table.stride(0),
            width=out.shape[1],
        )

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
        tokens, hidden = residual.shape
        self._launch(
            "add_norm",
            {},
            (tokens, 1),
            512,
            residual=residual,
            delta=delta,
            gain=norm.gain,
            out=out,
            hidden=hidden,
            eps=norm.eps,
        )

    def product(self, x: Activations, matrix: Matrix, kernel: ProductKernel, out: Tensor) -> None:
        self._multiply(x, matrix, kernel, "STORE" if out.dtype == self.dtype else "STORE_FLOAT", out)

    def gated_product(
        self, x: Activations, matrix: Matrix, kernel: ProductKernel, activation: Activation, out: Tensor
    ) -> None:
        if kernel is ProductKernel.LIBRARY:
            both = self._buffers.view(Region.PROJECTED, self.dtype, len(out), matrix.rows)
            self.product(x, matrix, kernel, both)
            gate, up = both.unflatten(1, (-1, 2, PIECE)).unbind(2)
            self.activate(gate, up, activation, out)
        else:
            self._multiply(x, matrix, kernel, "SILU" if activation == "silu" else "GELU", out)

    def _multiply(self, x: Activations, matrix: Matrix, kernel: ProductKernel, epilogue: str, out: Tensor) -> None:
        if kernel is ProductKernel.VECTOR:
            self._products.vector(x, matrix, epilogue, out)
        elif kernel is ProductKernel.MATRIX:
            self._products.matrix(x.values, matrix, epilogue, out)
        else:
            self._products.library(x.values, matrix, out)

    def product_add_norm(self, x: Tensor, matrix: Matrix, residual: Tensor, norm: Norm, out: Tensor) -> Activations:
        squares = self._buffers.view(Region.SQUARES, torch.float32, len(x), ceil_div(matrix.rows, packing.TILE_ROWS))
        self._products.vector(
            Activations(x),
            matrix,
            "ADD_NORM",
            out,
            residual=residual,
            gain=norm.gain,
            gain_peak=norm.peak,
            next_squares=squares,
        )
        return Activations(out, squares, norm)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        tokens, pieces, _ = gate.shape
        self._launch(
            "activate",
            {},
            (ceil_div(pieces, 256), tokens),
            256,
            gate=gate,
            up=up,
            out=out,
            pieces=pieces,
            piece_stride=gate.stride(1),
            token_stride=gate.stride(0),
            gelu=activation != "silu",
        )

    def prepare_qkv(self, qkv: Qkv, heads: Heads, pages: KvPages) -> None:
        self._attention.prepare(qkv, heads, pages)

    def paged_attention(self, qkv: Qkv, heads: Heads, pages: KvPages, prepare: bool, out: Tensor) -> None:
        self._attention.attend(qkv, heads, pages, prepare, out)

    def dense_attention(self, queries: Tensor, kv: KvPages, batch: DenseBatch, scale: float, out: Tensor) -> None:
        # torch's public wrapper takes no key lengths, which are what lets rows lie anywhere in the pool.
        attended, *_ = torch.ops.aten._flash_attention_forward(
            queries,
            kv.keys.transpose(0, 1),
            kv.values.transpose(0, 1),
            batch.query_starts,
            batch.key_starts,
            batch.longest_query,
            batch.longest_key,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=scale,
            seqused_k=batch.key_lengths,
        )
        out.copy_(attended)

    def sample(self, logits: Tensor, token_limit: int) -> None:
        state, (rows, vocab_size) = self.state, logits.shape
        bands = self._buffers.view(Region.MIXED, torch.float32, rows, ceil_div(vocab_size, BAND), BAND_WORDS)
        shared = {
            "raw": logits,
            "adjusted": self._buffers.view(Region.WORKSPACE, torch.float32, rows, logits.stride(0)),
            "logit_tokens": state.logit_tokens,
            "tokens": state.tokens,
            "sampling": state.sampling,
            "history": state.history,
            "history_stride": state.history.stride(0),
            "stride": logits.stride(0),
            "vocab_size": vocab_size,
            "token_limit": token_limit,
        }
        grid = (ceil_div(vocab_size, 8 * BAND), rows)
        self._launch(
            "scan_logits", {}, grid, 256, logits=shared, bands=bands, biases=state.biases, bias_stride=MAX_LOGIT_BIAS
        )
        defines = {"MAX_TOP_LOGPROBS": MAX_TOP_LOGPROBS}
        self._launch("pick_token", defines, (rows, 1), 1024, logits=shared, bands=bands, results=state.results)
