"""Builds the image with buildah, and runs a coordinator and two workers from it."""

import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

BASE = os.environ.get("BASE_IMAGE")
ROOT = Path(__file__).parents[2]
SANDBOX = ["--isolation=chroot", "--ulimit=nofile=4096:4096", "--ulimit=nproc=1024:1024"]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        not (BASE and shutil.which("buildah")), reason="needs buildah, and BASE_IMAGE to build on"
    ),
]


def buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True).strip()


@pytest.fixture
def container():
    recipe = ["--format=docker", f"--build-arg=BASE={BASE}", f"--file={ROOT}/docker/Dockerfile"]
    image = buildah("build", "--quiet", *SANDBOX, *recipe, ROOT).split()[-1]
    container = buildah("from", *SANDBOX, image)
    yield container
    buildah("rm", container)
    buildah("rmi", image)


def test_the_image_serves_and_runs_workers_without_root(container):
    config = json.loads(buildah("inspect", container))["Docker"]["config"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def start(command, **settings):
        env = [f"--env=GANGLINE_{name.upper()}={value}" for name, value in settings.items()]
        run = ["buildah", "run", "--isolation=chroot", *env, container, "--", *command]
        return subprocess.Popen(run, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def healthy():
        check = start(config["Healthcheck"]["Test"][1:], serve_port=port)
        check.communicate()
        return check.returncode == 0

    assert start(["id", "-u"]).communicate()[0].strip() == "10001"
    assert "needs a token" in start(config["Cmd"]).communicate()[0]
    assert not healthy()

    announce = ["sh", "-c", 'echo $$; exec "$@"', "sh"]
    server = start([*announce, *config["Cmd"]], serve_host="127.0.0.1", serve_port=port, token="t")
    pid = int(server.stdout.readline())
    try:
        assert server.stdout.readline() == f"listening on 127.0.0.1:{port}\n"
        assert healthy()
        settings = {"address": f"127.0.0.1:{port}", "size": 2, "token": "t"}
        workers = [start(["python", "/opt/gangline/worker.py"], **settings) for _ in range(2)]
        outputs = sorted(worker.communicate()[0] for worker in workers)
        assert outputs == [f"rank {rank} of 2: the sum is 3\n" for rank in range(2)]
    finally:
        os.kill(pid, signal.SIGTERM)
        server.communicate()
    assert server.returncode == 0
