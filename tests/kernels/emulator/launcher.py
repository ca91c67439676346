"""Runs the kernels' own source on the CPU, so that their logic can be tested without a GPU."""

import ctypes
import mmap
import struct
from collections.abc import Mapping
from ctypes import c_char_p, c_size_t, c_uint32, c_void_p
from weakref import WeakValueDictionary

import numpy as np
import torch

from oarlock.kernels.cuda.runtime.launcher import Launcher
from tests.kernels.emulator.compiler import HostCompiler


class KernelFault(AssertionError):
    """What a kernel did that is wrong on a GPU, even where it gives the right result."""


class Launch(ctypes.Structure):
    """As in runtime.h."""

    _fields_ = (
        ("args", c_void_p),
        ("storages", c_void_p),
        ("args_bytes", c_uint32),
        ("storage_count", c_uint32),
        ("grid", c_uint32 * 2),
        ("threads", c_uint32),
        ("shared_bytes", c_uint32),
        ("number", c_uint32),
        ("oldest_running", c_uint32),
        ("releases_early", c_uint32),
        ("fault", c_char_p),
        ("address", c_size_t),
        ("block", c_uint32 * 2),
        ("thread", c_uint32),
    )


def named_tensors(arguments, prefix=""):
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            yield from named_tensors(value, f"{prefix}{name}.")
        elif isinstance(value, torch.Tensor) and value.numel():
            yield prefix + name, value


class EmulatingLauncher(Launcher):
    """Knows which kernels could still be running on a GPU, and which bytes each of them wrote."""

    def __init__(self, gpu, dtype, cache):
        super().__init__(gpu, dtype, cache)
        self._compiler = HostCompiler()
        self.launched = set()
        self._launches = 0
        self._writers = {}  # By address: a storage, held so that no other takes its place, and its bytes' writers.
        self._seen = WeakValueDictionary()
        self.synchronize()

    def synchronize(self):
        """Every kernel so far has ended. The next one must wait all the same, as if for one that wrote nothing."""
        self._writers.clear()
        self._launches += 1
        self._oldest_running = self._launches

    def mark_written(self, tensor):
        """As by the previous kernel, so that the next may not read any of its storage before the wait."""
        self._writers_of(tensor.untyped_storage())[:] = self._launches

    def launch(self, kernel, *positional, **arguments):
        self._tensors = dict(named_tensors(arguments))
        super().launch(kernel, *positional, **arguments)

    def _reachable(self):
        """The arguments' storages, and those of earlier arguments that an int64 argument holds an address in."""
        storages = [tensor.untyped_storage() for tensor in self._tensors.values()]
        self._seen.update((storage.data_ptr(), storage) for storage in storages)
        for table in (tensor.numpy() for tensor in self._tensors.values() if tensor.dtype == torch.int64):
            storages += [
                each for at, each in self._seen.items() if ((at <= table) & (table < at + each.nbytes())).any()
            ]
        return storages

    def _writers_of(self, storage):
        if storage.data_ptr() not in self._writers:
            untouched_pages = mmap.mmap(-1, 4 * storage.nbytes() + 4, flags=mmap.MAP_PRIVATE)
            self._writers[storage.data_ptr()] = storage, np.frombuffer(untouched_pages, np.uint32)
        return self._writers[storage.data_ptr()][1]

    def _tensor_map(self, *description):
        return struct.pack("<5q", *description)

    def _run(self, variant, grid, threads, shared_bytes, overlap, packed):
        if variant not in self._functions:
            self._functions[variant] = ctypes.CDLL(self._compiler.cubin(variant)).emulate
        self.launched.add(variant.kernel)
        if not overlap:
            self.synchronize()
        number = self._launches = self._launches + bool(overlap)
        spans = [(each.data_ptr(), each.nbytes(), self._writers_of(each).ctypes.data) for each in self._reachable()]
        storages = np.array(spans, np.uint64)
        launch = Launch(ctypes.addressof(packed), storages.ctypes.data, len(packed), len(spans), tuple(grid), threads)
        launch.shared_bytes, launch.number, launch.oldest_running = shared_bytes, number, self._oldest_running
        self._functions[variant](ctypes.byref(launch))
        if launch.fault:
            where = f"block {tuple(launch.block)}, thread {launch.thread}{self._place_of(launch.address)}"
            raise KernelFault(f"{variant.kernel}: {launch.fault.decode()} ({where}) with {dict(variant.defines)}")
        if not launch.releases_early:
            self._oldest_running = number

    def _place_of(self, address):
        def distance(name):
            start = self._tensors[name].data_ptr()
            return max(start - address, address - start - self._tensors[name].nbytes + 1, 0)

        if not address:
            return ""
        name = min(self._tensors, key=distance)
        return f", byte {address - self._tensors[name].data_ptr()} of `{name}`, which has {self._tensors[name].nbytes}"
