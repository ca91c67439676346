"""Launches an expert block: routing, gate and up, down, and their weighted sum."""

from typing import Any

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.matmul.epilogue import Epilogue, activation_kind
from oarlock.kernels.cuda.matmul.expert_tiling import (
    SmallTiling,
    choose_expert_kernel,
    expert_tiles,
    group_octets,
    small_tiling,
    token_tiling,
    wide_tiling,
)
from oarlock.kernels.cuda.matmul.launch import decoder_defines, launch_gemm, weight_maps, weights_argument
from oarlock.kernels.cuda.matmul.packing import TILE_ROWS
from oarlock.kernels.cuda.matmul.routes import Routes, table_words
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.limits import SMALL_GEMM_TOKENS
from oarlock.kernels.operands import DeferredNorm, ExpertCall, Experts, MatmulKernel, Matrix
from oarlock.kernels.state import DeviceState

_PREFETCH_BYTES = 7 << 20  # Of each of the shared experts' matrices: about what memory can give while routing runs.
_ROUTED_TOKENS = (1, 8, 16, SMALL_GEMM_TOKENS)  # The steps for which small_gemm is compiled to route.


class ExpertMatmuls:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState) -> None:
        self._launcher = launcher
        self._buffers = buffers
        self._state = state
        self.counts_reads = False  # Whether this step adds to state.expert_reads.

    def reserve(self, experts: Experts, hidden: int) -> None:
        tokens, dtype = self._state.limits.tokens, self._launcher.dtype
        pairs, widest = tokens * experts.slots, max(hidden, experts.gate_up.columns, experts.down.rows // experts.count)
        self._buffers.reserve(Region.ROUTES, torch.int32, sum(table_words(experts, tokens)))
        self._buffers.reserve(Region.EXPERT_MIDDLE, dtype, pairs, experts.width)
        self._buffers.reserve(Region.WORKSPACE, dtype, pairs, widest)  # The gathered x, and then the results.

    def run(self, call: ExpertCall, epilogue: Epilogue, out: Tensor) -> None:
        routes = Routes(self._launcher, self._buffers, self._state, call, self.counts_reads)
        _Block(self._launcher, self._buffers, call, routes).run(epilogue, out)


class _Block:
    """One call's launches."""

    def __init__(self, launcher: Launcher, buffers: Buffers, call: ExpertCall, routes: Routes) -> None:
        self._launcher, self._buffers, self._call, self._routes = launcher, buffers, call, routes
        self._experts = experts = call.experts
        self._tokens = tokens = len(call.logits)
        wide = choose_expert_kernel(experts, tokens, launcher.gpu.has_wgmma) is MatmulKernel.GEMM
        self._wide = wide_tiling(experts, tokens) if wide else None
        self._octets = group_octets(experts, tokens)
        self._gathered = wide or experts.orders is not None
        self._routes_itself = tokens <= SMALL_GEMM_TOKENS and not self._gathered

    def run(self, epilogue: Epilogue, out: Tensor) -> None:
        experts, x = self._experts, self._call.x
        norm, values = (x, x.undivided.values) if isinstance(x, DeferredNorm) else (None, x.values)
        if not self._routes_itself:
            self._routes.fill_table(64 * self._wide.token_groups if self._wide else 8 * self._octets)
        if self._gathered:
            rows = self._for_pairs(Region.WORKSPACE, experts.gate_up.columns)
            self._routes.gather(values, rows)
            values = rows
        middle = self._for_pairs(Region.EXPERT_MIDDLE, experts.width)
        gated = Epilogue("CLAMPED" if experts.clamp else activation_kind(experts.activation), input_norm=norm)
        self._multiply(values, experts.gate_up, gated, middle)
        if self._tokens == 1 and self._routes_itself and (tiling := token_tiling(self._launcher.gpu, experts)):
            self._small_gemm(middle, experts.down, epilogue, out, tiling, "TOKEN_ITEMS")
        else:
            results = self._for_pairs(Region.WORKSPACE, TILE_ROWS * expert_tiles(experts, experts.down))
            self._multiply(middle, experts.down, Epilogue("STORE"), results)
            self._combine(results, epilogue, out)

    def _for_pairs(self, region: Region, columns: int) -> Tensor:
        return self._buffers.view(region, self._launcher.dtype, self._tokens * self._experts.slots, columns)

    def _multiply(self, x: Tensor, matrix: Matrix, epilogue: Epilogue, out: Tensor) -> None:
        launcher, gpu = self._launcher, self._launcher.gpu
        if self._wide:
            launch_gemm(launcher, x, matrix, epilogue.kind, self._wide, gpu.sms, out, experts=self._argument(matrix))
        else:
            tiling = small_tiling(gpu, self._experts, matrix, self._tokens)
            self._small_gemm(x, matrix, epilogue, out, tiling, "EXPERT_ITEMS")

    def _argument(self, matrix: Matrix) -> dict[str, Any]:
        """An `ExpertMatmul`."""
        experts = self._experts
        limit, alpha = experts.clamp or (0, 0)
        tiles = expert_tiles(experts, matrix)
        argument = {"routes": self._routes.table, "tiles": tiles, "limit": limit, "alpha": alpha}
        for name, stack in (("shared_gate_up", experts.gate_up.data), ("shared_down", experts.down.data)):
            shared = stack[len(stack) // experts.count * len(experts.held) :]
            argument |= {name: shared, f"{name}_bytes": min(shared.nbytes, _PREFETCH_BYTES)}
        return argument

    def _small_gemm(
        self, x: Tensor, matrix: Matrix, epilogue: Epilogue, out: Tensor, tiling: SmallTiling, items: str
    ) -> None:
        launcher, gpu, experts, tokens = self._launcher, self._launcher.gpu, self._experts, self._tokens
        few = tokens <= SMALL_GEMM_TOKENS
        defines: dict[str, Any] = {
            "ITEMS": items,
            "OCTETS": tiling.octets,
            "WARPS": tiling.warps,
            "TILES": tiling.tiles,
            "CHAINS": 2 if few else 1,
            "SLOT_COUNT": experts.slots,
            "GATHERED": int(self._gathered),
            "ROUTED_TOKENS": 0,
        }
        if self._routes_itself:
            defines |= self._routes.defines | {"ROUTED_TOKENS": min(most for most in _ROUTED_TOKENS if tokens <= most)}
        launcher.launch(
            "small_gemm",
            decoder_defines(matrix) | epilogue.defines | defines,
            (gpu.sms * (2 if gpu.fits_two_kernels and not few else 1), 1),  # Outside a chain it takes both halves.
            32 * tiling.warps + 64,
            shared_bytes=gpu.chained_shared_bytes,
            x={"map": None, "values": x, "rows": len(x), "columns": x.shape[1]},
            maps=weight_maps(launcher, matrix, tiling.run_tiles),
            weights=weights_argument(matrix),
            outputs=epilogue.argument(out),
            experts=self._argument(matrix),
            router=self._routes.router | ({"reads": None} if matrix is experts.down else {}),
            addend=self._call.addend,
            runs=ceil_div(expert_tiles(experts, matrix), tiling.run_tiles),
        )

    def _combine(self, results: Tensor, epilogue: Epilogue, out: Tensor) -> None:
        (tokens, hidden), slots = out.shape, self._experts.slots
        rows = 4 if tokens <= SMALL_GEMM_TOKENS or slots > 9 else 8  # Of each thread, which holds every slot's.
        self._launcher.launch_small(
            "combine_experts",
            ceil_div(tokens * ceil_div(hidden, 32 * rows), 12),
            384,
            tokens,
            epilogue.defines | {"SLOT_COUNT": slots, "THREAD_ROWS": rows},
            outputs=epilogue.argument(out),
            results=results,
            addend=self._call.addend,
            weights=self._routes.weights,
            width=results.shape[1],
        )
