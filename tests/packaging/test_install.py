"""Gangline installs and runs away from its checkout. Each case compiles the engine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.background, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
SCRIPT = """
import gangline, numpy, sys
assert gangline.__file__.startswith(sys.prefix)
with gangline.join() as group:
    print("sum", group.all_reduce(numpy.array(group.rank + 1)))
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel from the sdist", "git"])
def test_an_installed_copy_runs_an_all_reduce(source, tmp_path):
    if source == "git":
        if not (ROOT / ".git").exists():
            pytest.skip("this is not a git checkout")
        package = f"git+{ROOT.as_uri()}"
    else:
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT, cwd=tmp_path)
        (package,) = (tmp_path / "dist").glob("*.whl")  # `build` makes the sdist, and this from it
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", "--no-compile", package, cwd=tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT)
    assert run("env/bin/gangline", "run", "-n", "3", "script.py", cwd=tmp_path).count("sum 6") == 3
