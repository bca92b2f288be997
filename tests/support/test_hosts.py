import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import hosts

# Echoes datagrams for as long as its input is open.
ECHO = """
import select, socket, sys
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind((sys.argv[1], 7))
print(socket.gethostname(), flush=True)
while sys.stdin not in select.select([s, sys.stdin], [], [])[0]:
    s.sendto(*s.recvfrom(16))
"""
# Prints the round trip in seconds, or nothing if no answer comes.
PING = """
import select, socket, sys, time
s = socket.socket(type=socket.SOCK_DGRAM)
start = time.monotonic()
s.sendto(b"?", (sys.argv[1], 7))
if select.select([s], [], [], float(sys.argv[2]))[0]:
    print(time.monotonic() - start)
"""


def need(*features):
    if reason := hosts.unavailable(*features):
        pytest.skip(reason)


@contextlib.contextmanager
def echo(host):
    command = [*host.prefix, sys.executable, "-Sc", ECHO, host.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline().decode().strip() == host.name
        yield server


def ping(source, target, timeout=20):
    command = [*source.prefix, sys.executable, "-Sc", PING, target.address, str(timeout)]
    answer = subprocess.check_output(command)
    return float(answer) if answer else None


def namespaces():
    return subprocess.check_output(["ip", "netns", "list"], text=True)


def test_a_cut_parts_only_the_hosts_named_until_it_is_healed():
    need("cut")
    with hosts.network(3) as net, echo(net.hosts[0]):
        a, b, c = net.hosts
        net.cut(a, b)
        assert ping(c, a)
        assert not ping(b, a, timeout=0.1)
        net.heal(a, b)
        assert ping(b, a)
        net.cut(a)
        assert not ping(net.hub, a, timeout=0.1)
        net.heal(a)
        assert ping(net.hub, a)


def test_a_round_trip_between_hosts_is_delayed_four_times():
    need("delay")
    with hosts.network(2) as net, echo(net.hosts[0]):
        net.delay(10)
        assert ping(net.hosts[1], net.hosts[0])  # this one waits for ARP as well
        assert ping(net.hosts[1], net.hosts[0]) > 0.039


def test_leaving_by_an_error_removes_the_namespaces_and_their_processes():
    need()
    with contextlib.ExitStack() as outer:
        with pytest.raises(KeyError), hosts.network(1) as net:
            server = outer.enter_context(echo(net.hosts[0]))
            assert net.hub.namespace in namespaces()
            raise KeyError
        assert server.wait() == -signal.SIGKILL
    assert net.hub.namespace not in namespaces()
    assert net.hosts[0].namespace not in namespaces()


def test_a_killed_owner_leaves_no_namespace():
    need()
    script = """
import os
from tests.support import hosts
with hosts.network(1) as net:
    print(net.hub.namespace, flush=True)
    os.kill(os.getpid(), 9)
"""
    root = Path(hosts.__file__).parents[2]
    owner = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert owner.returncode == -signal.SIGKILL
    while owner.stdout.strip() in namespaces():
        time.sleep(0.02)


def test_a_missing_tool_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "iproute2" in hosts.unavailable()
