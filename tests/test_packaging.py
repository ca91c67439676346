"""What `pip install` gets, from a checkout and from a source distribution."""

import subprocess
import sys
from importlib.metadata import Distribution
from pathlib import Path
from zipfile import ZipFile

import pytest

pytestmark = pytest.mark.full
ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module", params=[["--wheel"], []], ids=["from-the-checkout", "from-the-sdist"])
def unpacked(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "uv", "build", "--out-dir", folder, *request.param, ROOT], check=True)
    [wheel] = folder.glob("*.whl")
    with ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_every_kernel_source_and_module(unpacked):
    def kernels(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    def modules(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.py")}

    assert kernels(unpacked / "oarlock/kernels/csrc") == kernels(ROOT / "csrc")
    assert modules(unpacked) == modules(ROOT / "worker")


def test_the_base_package_neither_requires_nor_imports_torch_or_ray(unpacked):
    [metadata] = unpacked.glob("*.dist-info")
    required = [line.partition(">")[0] for line in Distribution.at(metadata).requires if "extra ==" not in line]
    assert sorted(required) == ["grpcio", "protobuf"]
    program = "import sys, oarlock; oarlock.Client().close(); print(oarlock.__file__, *sys.modules, sep='\\n')"
    path, *modules = subprocess.check_output([sys.executable, "-c", program], cwd=unpacked, text=True).splitlines()
    assert Path(path).is_relative_to(unpacked)
    assert not {"torch", "ray"} & set(modules)
