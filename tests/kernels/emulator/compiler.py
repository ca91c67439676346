"""Compiles kernels for the CPU. Libraries are kept under the hash of their own text, so checkouts share them."""

import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from oarlock.kernels.cuda.runtime.compiler import KERNELS, SOURCES

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "oarlock-emulator")
FLAGS = "-std=c++20 -w -pipe -shared -fPIC -march=native -fno-strict-aliasing -fno-exceptions -fcf-protection=none"
RUNTIME_FLAGS = "-O3 -fno-semantic-interposition -Wl,-Bsymbolic"
KERNEL_FLAGS = (
    "-O1 -ffp-contract=off -fno-math-errno -fno-gnu-unique -fno-plt -fno-asynchronous-unwind-tables -nostdlib "
    "-fsanitize=thread,alignment -fno-sanitize-recover=alignment --param=tsan-instrument-func-entry-exit=0"
)


def flattened(path):
    """A file's text with that of its includes. A header here stands in for one of the same name in csrc/."""

    def included(match):
        name = Path(match[1]).name
        header = next(each for each in (HERE / name, SOURCES / match[1], path.parent / match[1]) if each.exists())
        guard = "INCLUDED_" + re.sub(r"\W", "_", f"{header.parent.name}_{name}")
        line = text.count("\n", 0, match.end()) + 2
        return f'#ifndef {guard}\n#define {guard}\n{flattened(header)}\n#endif\n#line {line} "{path.name}"'

    text = path.read_text().replace("#pragma once", "")
    return f'#line 1 "{path.name}"\n' + re.sub(r'^#include "(.+)".*', included, text, flags=re.MULTILINE)


@cache
def source_of(kernel):
    return flattened(KERNELS[kernel]) + flattened(HERE / "main.cpp")


@cache
def _toolchain():
    """The compiler's version and this CPU's features."""
    return subprocess.check_output(["g++", "-march=native", "-dM", "-E", "-xc++", os.devnull])


def _build(name, source, options):
    options = [*FLAGS.split(), *map(str, options)]
    library = CACHE / f"{name}-{hashlib.sha256(repr((_toolchain(), source, options)).encode()).hexdigest()[:32]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            command = ["g++", "-xc++", "-", "-xnone", *options, "-o", Path(folder, name)]
            subprocess.run(command, input=source, text=True, check=True)
            Path(folder, name).replace(library)
    return library


@cache
def _runtime():
    return _build("runtime", flattened(HERE / "runtime.cpp"), RUNTIME_FLAGS.split())


class HostCompiler:
    def cubin(self, variant):
        defines = [f"-D{name}={value}" for name, value in (*variant.defines, ("ENTRY", variant.kernel))]
        return _build(variant.kernel, source_of(variant.kernel), [*KERNEL_FLAGS.split(), *defines, _runtime(), "-lgcc"])
