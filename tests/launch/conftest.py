import re
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest

TIMEOUT = 40


class Program:
    """A process whose output can be awaited while it runs."""

    def __init__(self, command, **options):
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
        )
        self._lines = {"out": [], "err": []}
        self._open = 2
        self._changed = threading.Condition()
        self._readers = [
            threading.Thread(target=self._read, args=(pipe, self._lines[name]), daemon=True)
            for name, pipe in (("out", self.process.stdout), ("err", self.process.stderr))
        ]
        for reader in self._readers:
            reader.start()

    def _read(self, pipe, lines):
        with pipe:
            for line in pipe:
                with self._changed:
                    lines.append(line.decode())
                    self._changed.notify_all()
        with self._changed:
            self._open -= 1
            self._changed.notify_all()

    @property
    def out(self):
        return "".join(self._lines["out"])

    @property
    def err(self):
        return "".join(self._lines["err"])

    def expect(self, pattern, count=1):
        """Waits for `count` matches, on either stream, and returns them."""

        def found():
            matches = re.findall(pattern, self.out + self.err, re.MULTILINE)
            return matches if len(matches) >= count else None

        with self._changed:
            self._changed.wait_for(lambda: found() or not self._open, TIMEOUT)
            matches = found()
        assert matches, f"expected {count} of {pattern!r} in:\n{self.out}{self.err}"
        return matches

    def wait(self):
        try:
            self.process.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            pytest.fail(f"still running, after:\n{self.out[-4000:]}{self.err[-4000:]}")
        for reader in self._readers:
            reader.join()
        return self.process.returncode

    def ends_with(self, status):
        assert self.wait() == status, self.out[-4000:] + self.err[-4000:]
        return self

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def embedded_coordinator(self):
        """Waits for the coordinator's process, which may start later than the tasks."""
        while True:
            for process in self.descendants():
                if process.cmdline()[1:2] == ["-P"]:
                    return process
            time.sleep(0.01)


@pytest.fixture
def start(tmp_path):
    """Starts a command in the test's directory, and ends it with the test."""
    programs = []

    def start(*command, **options):
        programs.append(Program([str(word) for word in command], cwd=tmp_path, **options))
        return programs[-1]

    yield start
    for program in programs:
        program.process.kill()
        program.process.wait()


@pytest.fixture
def launch(start):
    """`launch("-n 2", "script.py")`: the first argument is split at spaces."""

    def launch(flags, *command, prefix=(), **options):
        words = [*prefix, sys.executable, "-m", "gangline", "run", *flags.split(), *command]
        return start(*words, **options)

    return launch


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.write_text(textwrap.dedent(text))
        return path

    return write


@pytest.fixture
def serve(start, monkeypatch):
    """Starts a coordinator of its own, with a token that launchers inherit."""
    monkeypatch.setenv("GANGLINE_TOKEN", "launch-test-token")

    def serve(port=0):
        server = start(sys.executable, "-m", "gangline_coord", "--port", port)
        [server.address] = server.expect(r"listening on (\S+)")
        return server

    return serve


@pytest.fixture
def assert_gone():
    def assert_gone(processes):
        def running():
            return [p for p in processes if p.is_running() and _status(p) != psutil.STATUS_ZOMBIE]

        for _ in range(TIMEOUT * 10):  # an orphan stays a zombie where init does not reap
            if not running():
                return
            psutil.wait_procs(running(), timeout=0.1)
        pytest.fail(f"still running: {running()}")

    return assert_gone


def _status(process):
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE
