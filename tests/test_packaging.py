"""What `pip install` gets, from a checkout, a source distribution and a git URL."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import Distribution
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


def build_wheel(folder, *flags):
    uv("build", "--out-dir", folder, *flags, ROOT)
    [wheel] = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module", params=[["--wheel"], []], ids=["from-the-checkout", "from-the-sdist"])
def unpacked(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    with ZipFile(build_wheel(folder, *request.param)) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def test_every_dependency_has_an_upper_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"].values()
    lines = [
        *project["build-system"]["requires"],
        *project["project"]["dependencies"],
        *(line for extra in extras for line in extra),
    ]
    unbounded = {
        each.name for each in map(Requirement, lines) if not {"<", "=="} & {bound.operator for bound in each.specifier}
    }
    assert unbounded == {"oarlock"}  # One extra includes another.


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_first_command_answers_after_a_plain_install(source, tmp_path):
    """The development tools hold some dependencies back, so only a fresh environment shows what users get."""
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    url = build_wheel(tmp_path, "--wheel").as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
    extra = re.search(r"^pip install '\.(\[\w+])'", README, re.MULTILINE)[1]
    arguments = shlex.split(re.search(r"^(?:scripts/)?oarlock (.*)", README, re.MULTILINE)[1])
    uv("venv", "--python", sys.executable, tmp_path / "env")
    uv("pip", "install", "--python", tmp_path / "env/bin/python", f"oarlock{extra} @ {url}")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "RAY_"))}
    answer = subprocess.check_output(
        [tmp_path / "env/bin/oarlock", *arguments], cwd=tmp_path, env=environment, text=True
    )
    assert "Paris" in answer


def test_the_wheel_holds_every_kernel_source_and_module(unpacked):
    def kernels(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.cu*")}

    def modules(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.py")}

    assert kernels(unpacked / "oarlock/kernels/csrc") == kernels(ROOT / "csrc")
    assert modules(unpacked) == modules(ROOT / "worker")


def test_the_base_package_neither_requires_nor_imports_torch_or_ray(unpacked):
    [metadata] = unpacked.glob("*.dist-info")
    required = [Requirement(line).name for line in Distribution.at(metadata).requires if "extra ==" not in line]
    assert sorted(required) == ["grpcio", "protobuf"]
    program = "import sys, oarlock; oarlock.Client().close(); print(oarlock.__file__, *sys.modules, sep='\\n')"
    path, *modules = subprocess.check_output([sys.executable, "-c", program], cwd=unpacked, text=True).splitlines()
    assert Path(path).is_relative_to(unpacked)
    assert not {"torch", "ray"} & set(modules)
