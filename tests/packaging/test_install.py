"""Gangline installs and runs away from its checkout: from wheels, the sdist and a git URL."""

import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.background, pytest.mark.timeout(2400)]

ROOT = Path(__file__).parents[2]
NEWEST_PYTHON = "3.15"  # as in the Makefile
SCRIPT = """
import gangline, numpy, sys
assert gangline.__file__.startswith(sys.prefix)
with gangline.join(transport="tcp") as group:
    print("sum", group.all_reduce(numpy.array(group.rank + 1)))
"""


def run(*command, cwd, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_and_reduce(python, folder, *package, **variables):
    run(python, "-m", "venv", "env", cwd=folder)
    run("env/bin/pip", "install", "--no-compile", *package, cwd=folder, **variables)
    (folder / "script.py").write_text(SCRIPT)
    output = run(
        "env/bin/gangline", "run", "-n", "3", "--tls", "script.py", cwd=folder, **variables
    )
    assert output.count("sum 6") == 3


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """What `make wheels` builds. It builds the wheels from the sdist, and so tries that too."""
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    folder = tmp_path_factory.mktemp("dist")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    run("packaging/wheels.sh", folder, cwd=ROOT, PATH=path)
    return folder


def test_the_wheels_need_only_an_old_glibc_and_the_stable_abi(dist, tmp_path):
    policy = f"manylinux_2_28_{platform.machine()}"
    wheels = sorted(dist.glob("*.whl"))
    tags = [wheel.stem.split("-", 2)[2] for wheel in wheels]
    assert tags == [f"cp311-cp311-{policy}", f"cp312-abi3-{policy}"]
    run(sys.executable, "-m", "abi3audit", "--strict", wheels[1], cwd=tmp_path)
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            [module] = [name for name in archive.namelist() if ".so" in name]
            dynamic = run("readelf", "--dynamic", archive.extract(module, tmp_path), cwd=tmp_path)
        assert "libc.so" in dynamic and "PATH" not in dynamic and "libstdc++" not in dynamic


@pytest.mark.parametrize("version", ["3.11", NEWEST_PYTHON])
def test_a_wheel_runs_an_all_reduce_with_no_compiler(dist, tmp_path, version):
    conda = "--quiet", "--yes", "--prefix", tmp_path / "python", "--channel", "conda-forge"
    run("micromamba", "create", *conda, f"python={version}", cwd=tmp_path)
    [wheel] = dist.glob("*-cp311-*.whl" if version == "3.11" else "*-abi3-*.whl")
    install_and_reduce("python/bin/python", tmp_path, wheel, PATH=str(tmp_path / "env/bin"))


def test_a_git_url_installs_and_clang_builds_it(tmp_path):
    if not ((ROOT / ".git").exists() and shutil.which("clang++")):
        pytest.skip("needs a git checkout, and clang")
    quick = "--config-settings=cmake.build-type=None"  # with no optimization
    install_and_reduce(sys.executable, tmp_path, quick, f"git+{ROOT.as_uri()}", CXX="clang++")
