"""Compiles variants of the kernels in csrc/ with NVRTC, and keeps the results on disk."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cuda.bindings import nvrtc

from oarlock.kernels.cuda.runtime.driver import call

SOURCES = Path(__file__).parents[2] / "csrc"
KERNELS = {path.stem: path for path in SOURCES.rglob("*.cu")}
HEADERS = sorted(SOURCES.rglob("*.cuh"))


class Variant(NamedTuple):
    kernel: str  # The function, and its file's stem.
    defines: tuple[tuple[str, int | str], ...]


class Compiler:
    def __init__(self, architecture: str, cache: Path) -> None:
        self._architecture = architecture
        self._cache = cache
        sources = b"".join(path.read_bytes() for path in sorted([*KERNELS.values(), *HEADERS]))
        self._toolchain = hashlib.sha256(sources + repr(nvrtc.nvrtcVersion()).encode()).hexdigest()

    def cubin(self, variant: Variant) -> bytes:
        digest = hashlib.sha256(repr((self._toolchain, self._architecture, variant)).encode()).hexdigest()
        path = self._cache / f"{variant.kernel}-{digest[:32]}.cubin"
        with suppress(OSError):
            return path.read_bytes()
        cubin = self._compile(variant)
        with suppress(OSError):  # A cache that is full or read-only costs only time.
            self._cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._cache) as partial, open(f"{partial}/cubin", "wb") as file:
                file.write(cubin)
                file.flush()
                os.fsync(file.fileno())
                os.replace(file.name, path)  # Other ranks see all of it or none.
        return cubin

    def _compile(self, variant: Variant) -> bytes:
        source = KERNELS[variant.kernel]
        options = [f"--gpu-architecture={self._architecture}", "--std=c++20", f"--include-path={SOURCES}"]
        options += [f"-D{name}={value}" for name, value in variant.defines]
        program = call(nvrtc.nvrtcCreateProgram, source.read_bytes(), source.name.encode(), 0, [], [])
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
            if status.value != 0:
                log = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
                call(nvrtc.nvrtcGetProgramLog, program, log)
                raise RuntimeError(f"{variant} does not compile for {self._architecture}:\n{log[:-1].decode()}")
            cubin = bytearray(call(nvrtc.nvrtcGetCUBINSize, program))
            call(nvrtc.nvrtcGetCUBIN, program, cubin)
            return bytes(cubin)
        finally:
            call(nvrtc.nvrtcDestroyProgram, program)
