"""The examples of TensorFlow, XGBoost and JAX. Each prints what only all members' rows can give."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
EXAMPLES = Path(__file__).parents[2] / "examples"
# No lookup of a cloud's metadata service, and no proxy between gRPC's loopback ports.
LOCAL = {"NO_GCE_CHECK": "true", "no_grpc_proxy": "127.0.0.1", "JAX_PLATFORMS": "cpu"}


def run(folder, *arguments):
    """Returns the lines of the tasks' standard output."""
    command = [sys.executable, "-m", "gangline", "run", *arguments]
    ended = subprocess.run(
        command, cwd=folder, env=os.environ | LOCAL, capture_output=True, text=True, timeout=280
    )
    assert ended.returncode == 0, ended.stderr
    return set(ended.stdout.splitlines())


def test_tensorflows_workers_find_each_other_and_share_their_gradients():
    lines = run(EXAMPLES / "tf", "--job", "multi_worker.toml")
    assert lines >= {f"[worker-{rank}] weights: [2.0, -1.0]" for rank in range(2)}


def test_tensorflows_parameter_server_holds_the_weights_and_ends_with_the_chief():
    lines = run(EXAMPLES / "tf", "--job", "parameter_server.toml")
    assert "[chief-0] weights: [2.0, -1.0] on /job:ps/replica:0/task:0/device:CPU:0" in lines


def test_xgboost_learns_from_every_members_rows():
    lines = run(EXAMPLES, "-n", "2", "xgboost_train.py")
    assert lines >= {f"[{rank}] predictions: 0.5 1.5" for rank in range(2)}


def test_jax_gradients_are_averaged_as_a_pytree():
    lines = run(EXAMPLES, "-n", "2", "jax_average.py")
    assert lines >= {f"[{rank}] weights: [2.0, -1.0], bias: 0.50" for rank in range(2)}
