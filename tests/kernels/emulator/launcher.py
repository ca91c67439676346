"""Runs the kernels' own source on the CPU, so that their logic can be tested without a GPU."""

import ctypes
import hashlib
import struct
import subprocess
import tempfile
from pathlib import Path
from shutil import copytree, move

from oarlock.kernels.cuda.runtime.compiler import KERNELS, SOURCES
from oarlock.kernels.cuda.runtime.launcher import Launcher

HERE = Path(__file__).parent
FLAGS = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-U_FORTIFY_SOURCE"]
TRAP_MISALIGNED = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]


class HostCompiler:
    def __init__(self, cache):
        self._cache = cache
        files = sorted([*SOURCES.rglob("*.cu*"), *HERE.glob("*.[ch]*")])
        self._sources = b"".join(path.read_bytes() for path in files)

    def cubin(self, variant):
        library = self._cache / f"{hashlib.sha256(self._sources + repr(variant).encode()).hexdigest()}.so"
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=self._cache) as folder:
                for source in (SOURCES, HERE):
                    copytree(source, folder, dirs_exist_ok=True)
                move(Path(folder, "ptx.cuh"), Path(folder, "common/ptx.cuh"))
                source = KERNELS[variant.kernel].relative_to(SOURCES)
                defines = [*variant.defines, ("SOURCE", f'"{source}"'), ("ENTRY", variant.kernel)]
                command = ["g++", *FLAGS, *TRAP_MISALIGNED, *(f"-D{name}={value}" for name, value in defines)]
                subprocess.run([*command, "-I.", "main.cpp", "-o", "kernel.so"], cwd=folder, check=True)
                move(Path(folder, "kernel.so"), library)
        return library


class EmulatingLauncher(Launcher):
    def __init__(self, gpu, dtype, cache):
        super().__init__(gpu, dtype, cache)
        self._compiler = HostCompiler(cache)

    def _tensor_map(self, *description):
        return struct.pack("<5q", *description)

    def _run(self, variant, grid, threads, shared_bytes, overlap, packed):
        if variant not in self._functions:
            self._functions[variant] = ctypes.CDLL(self._compiler.cubin(variant)).emulate
            self._functions[variant].restype = ctypes.c_char_p
        fault = self._functions[variant](packed, ctypes.c_size_t(len(packed)), *grid, threads)
        assert fault is None, f"{variant}: {fault.decode()}"
