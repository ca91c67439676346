"""Loads kernel variants and launches them on torch's current stream."""

import ctypes
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from oarlock.kernels.cuda.runtime.arguments import args_packer
from oarlock.kernels.cuda.runtime.compiler import Compiler, Variant
from oarlock.kernels.cuda.runtime.driver import call
from oarlock.kernels.cuda.runtime.gpu import Gpu
from oarlock.kernels.limits import CHAIN_TOKENS

TMA_COLUMNS = 64
_STATIC_SHARED_BYTES = 1024  # More than any small kernel declares.


class Launcher:
    def __init__(self, gpu: Gpu, dtype: torch.dtype, cache: Path) -> None:
        self.gpu = gpu
        self.dtype = dtype
        self._compiler = Compiler(gpu.architecture, cache)
        self._common_defines = (("HALF", int(dtype == torch.float16)), *gpu.defines.items())
        self._functions: dict[Variant, Any] = {}
        self._tensor_maps: dict[tuple[int, ...], bytes] = {}
        self._chain_runs = False  # The last kernel holds a part of every SM, and lets the next one start.
        self._wanted: set[Variant] | None = None

    def launch(
        self,
        kernel: str,
        defines: Mapping[str, int | str],
        grid: tuple[int, int],
        threads: int,
        *,
        shared_bytes: int = 0,
        overlap: bool = True,
        **arguments: Any,
    ) -> None:
        """With `overlap`, the kernel may start before the previous one ends, and must wait for it itself."""
        variant = Variant(kernel, (*self._common_defines, ("SHARED_BYTES", shared_bytes), *defines.items()))
        self._chain_runs = shared_bytes > 0
        packer = args_packer(kernel)
        packed = ctypes.create_string_buffer(packer.size)
        packer.pack_into(packed, 0, arguments)
        if self._wanted is None:
            self._run(variant, grid, threads, shared_bytes, overlap and self.gpu.dependent_launch, packed)
        else:
            self._wanted.add(variant)

    def launch_small(
        self,
        kernel: str,
        blocks: int,
        threads: int,
        step_tokens: int,
        defines: Mapping[str, int] = {},
        **arguments: Any,
    ) -> None:
        """For a kernel whose blocks take their work in turn, of which `blocks` would have one share each."""
        gpu, few = self.gpu, step_tokens <= CHAIN_TOKENS
        if gpu.dependent_launch and few and self._chain_runs:
            # It takes half of every SM like its neighbours, or two blocks of the next kernel could land on one.
            shared_bytes = gpu.chained_shared_bytes - _STATIC_SHARED_BYTES
            self.launch(
                kernel, {**defines, "RELEASES": 1}, (gpu.sms, 1), threads, shared_bytes=shared_bytes, **arguments
            )
        else:
            # So could they if a chain began while this ran, and then every later kernel's would too.
            self.launch(kernel, {**defines, "RELEASES": int(not few)}, (blocks, 1), threads, **arguments)

    def end_chain(self) -> None:
        """Says that something else has run since the last launch."""
        self._chain_runs = False

    def compile_for(self, work: Callable[[], None]) -> None:
        """Calls `work` with launches turned off, then compiles side by side all that it asked for."""
        wanted = self._wanted = set()
        try:
            work()
        finally:
            self._wanted = None
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(self._compiler.cubin, wanted))

    def tma_matrix(self, matrix: Tensor, tile_rows: int) -> dict[str, Any]:
        """A `TmaMatrix` argument, for a contiguous tensor whose last dimension is the columns. Two bytes make one."""
        return self._tma_matrix(matrix, matrix.numel() // matrix.shape[-1], tile_rows, 0)

    def tma_strips(self, tiles: Tensor, tile_rows: int) -> dict[str, Any]:
        """The same for [tiles, k-blocks, bytes]: a TMA tile is one k-block of `tile_rows` tiles, unswizzled."""
        return self._tma_matrix(tiles, len(tiles), tile_rows, tiles.shape[2])

    def _tma_matrix(self, tensor: Tensor, rows: int, tile_rows: int, strip_bytes: int) -> dict[str, Any]:
        columns = tensor.nbytes // rows // 2
        key = (tensor.data_ptr(), rows, columns, tile_rows, strip_bytes)
        if self.gpu.tma and key not in self._tensor_maps:
            self._tensor_maps[key] = self._tensor_map(*key)
        return {"map": self._tensor_maps.get(key), "values": tensor, "rows": rows, "columns": columns}

    def _tensor_map(self, address: int, rows: int, columns: int, tile_rows: int, strip_bytes: int) -> bytes:
        wide, narrow = driver.cuuint64_t, driver.cuuint32_t
        types, swizzles = driver.CUtensorMapDataType, driver.CUtensorMapSwizzle
        tensor_map = call(
            driver.cuTensorMapEncodeTiled,
            types.CU_TENSOR_MAP_DATA_TYPE_UINT64 if strip_bytes else types.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            2,
            address,
            [wide(columns // 4 if strip_bytes else columns), wide(rows)],
            [wide(2 * columns)],
            [narrow(strip_bytes // 8 or TMA_COLUMNS), narrow(tile_rows)],
            [narrow(1), narrow(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzles.CU_TENSOR_MAP_SWIZZLE_NONE if strip_bytes else swizzles.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(tensor_map.getPtr(), 128)

    def _run(
        self, variant: Variant, grid: tuple[int, int], threads: int, shared_bytes: int, overlap: bool, packed: Any
    ) -> None:
        if variant not in self._functions:
            self._functions[variant] = self._load(variant, shared_bytes)
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        config.hStream = torch.cuda.current_stream().cuda_stream
        if overlap:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        parameters = ctypes.c_void_p(ctypes.addressof(packed))
        call(driver.cuLaunchKernelEx, config, self._functions[variant], ctypes.addressof(parameters), 0)

    def _load(self, variant: Variant, shared_bytes: int) -> Any:
        module = call(driver.cuModuleLoadData, self._compiler.cubin(variant))
        function = call(driver.cuModuleGetFunction, module, variant.kernel.encode())
        names = driver.CUfunction_attribute
        call(driver.cuFuncSetAttribute, function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        # An SM must drain before it changes this setting, so every kernel asks for the same.
        call(driver.cuFuncSetAttribute, function, names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
        return function
