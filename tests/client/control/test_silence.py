"""Connections that go silent or slow, outages, and proxies."""

import ctypes
import itertools
import random
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import gangline
from gangline import GroupAborted, JoinError
from tests.support import hosts
from tests.support.certificates import Authority
from tests.support.folder_job import enter_host
from tests.support.forwarder import DOWN, UP, Forwarder, throttling
from tests.support.gang import coordinator, hear, reserved_port, tell, verdict
from tests.support.marks import slow

LIVENESS = 1
# The times of docs/failures.md, and what a busy test machine may add to them.
COORDINATOR_TIMEOUT, TWO_BEATS, SLACK = 2 * LIVENESS + 3.5, 0.4, 2

CALLS = [
    lambda group: group.barrier(timeout=20),
    lambda group: group.all_reduce(np.ones(3)),
    lambda group: group.exchange(bytes(1000)),
    lambda group: group.all_reduce(np.ones(50_000)),
]

# For a connection and a direction: the reasons that rank 0 and rank 1 raise, and within how long.
SILENCES = {
    ("control", UP): ("died", "coordinator", COORDINATOR_TIMEOUT),
    ("control", DOWN): ("died", "coordinator", COORDINATOR_TIMEOUT),
    ("first heartbeat", UP): (None, None, 0),
    ("first heartbeat", DOWN): (None, None, 0),
    ("every heartbeat", UP): ("unresponsive", "unresponsive", LIVENESS),
    ("every heartbeat", DOWN): ("died", "coordinator", COORDINATOR_TIMEOUT),
    ("link", UP): ("link", "link", LIVENESS + TWO_BEATS),
    ("link", DOWN): ("link", "link", LIVENESS + TWO_BEATS),
}
NUMBERS = {
    "control": range(1),
    "first heartbeat": range(1, 2),
    "every heartbeat": range(1, 1000),
    "link": range(1000),
}


def make_calls(**settings):
    """Returns the reason why the calls ended, and the longest that one of them took."""
    with gangline.join(**settings, size=2, liveness=LIVENESS, transport="tcp") as group:
        tell()
        stop, longest = time.monotonic() + COORDINATOR_TIMEOUT + 1, 0
        for call in itertools.cycle(CALLS):
            began = time.monotonic()
            try:
                call(group)
                if group.all_reduce(began > stop, "or"):
                    return None, 0
            except GroupAborted as error:
                return error.reason, max(longest, time.monotonic() - began)
            longest = max(longest, time.monotonic() - began)
            time.sleep(0.01)


@pytest.mark.parametrize(("seed", "tls"), [(0, False), *slow((1, True), (2, False))])
def test_every_call_ends_in_the_stated_time_whichever_connection_goes_silent(
    gang, tmp_path, seed, tls
):
    draw, jobs, onsets, common = random.Random(seed), {}, {}, {}

    def silencer(case):
        def edit(flow, data):
            hit = flow.number in NUMBERS[case[0]] and flow.direction == case[1]
            return None if hit and time.monotonic() > onsets.get(case, np.inf) else data

        return edit

    with ExitStack() as stack:
        address, scheme = gang.address, "https://" * tls
        if tls:
            authority = Authority(tmp_path)
            address = stack.enter_context(coordinator(*authority.flags("127.0.0.1"))).address
            common["tls_ca"] = authority.file
        for case in SILENCES:
            common["group"] = gang.name()
            if case[0] == "link":
                port = stack.enter_context(reserved_port())
                forwarder = stack.enter_context(Forwarder(port, silencer(case)))
                own = {"address": address, "ports": port, "advertise": forwarder.address}
            else:
                own = {
                    "address": scheme
                    + stack.enter_context(Forwarder(address, silencer(case))).address
                }
            jobs[case] = [
                gang.spawn(lambda settings: make_calls(**settings), common | each)
                for each in ({"address": address, "rank": 0}, own | {"rank": 1})
            ]
        for case, members in jobs.items():
            for member in members:
                member.hear()
            onsets[case] = time.monotonic() + draw.uniform(0, 0.5)
        for case, members in jobs.items():
            reasons, seconds = zip(*(member.result() for member in members), strict=True)
            assert reasons == SILENCES[case][:2], case
            assert max(seconds) <= SILENCES[case][2] + SLACK, case


def test_a_heartbeat_connection_that_is_closed_is_replaced(gang):
    def member(group):
        tell()
        hear()
        return group.all_reduce(1)

    with Forwarder(gang.address) as forwarder:
        [first] = gang.start(1, member, address=forwarder.address, liveness=1)
        first.hear()
        forwarder.flows[2].source.shutdown(socket.SHUT_RDWR)
        while len(forwarder.flows) < 6 or len(forwarder.flows[4].seen) < 1000:
            time.sleep(0.01)
        first.tell()
        assert first.result() == 1


def test_a_join_says_so_if_only_the_heartbeat_connection_is_refused(gang):
    def refuse(flow, data):
        return data.replace(b"/v1/pulse", b"/v1/other")

    with Forwarder(gang.address, refuse) as forwarder, pytest.raises(JoinError) as caught:
        gangline.join(forwarder.address, group=gang.name(), size=1, join_timeout=0.3)
    assert "heartbeat connection has failed" in str(caught.value) and "404" in str(caught.value)


def test_a_proxy_that_pings_both_ends_gets_its_answers(gang):
    ping = {DOWN: b"\x89\x02?\x00", UP: b"\x89\x82\x00\x00\x00\x00?\x00"}
    pong = {UP: b"\x8a\x82", DOWN: b"\x8a\x02?\x00"}

    def add_ping(flow, data):
        # Small messages arrive whole, so what follows one is the start of a frame.
        return data + ping[flow.direction] if data[:1] == b"\x82" else data

    def member(group):
        for _ in range(10):
            group.barrier()
            time.sleep(0.05)
        return group.all_reduce(1)

    with Forwarder(gang.address, add_ping) as forwarder:
        assert gang(2, member, address=forwarder.address) == [2, 2]
    assert [pong[flow.direction] in flow.seen for flow in forwarder.flows] == [True] * 8


@pytest.mark.slow
def test_an_exchange_that_takes_longer_than_the_coordinator_may_be_silent_is_no_failure(gang):
    def member(group):
        return len(group.exchange(bytes(3 << 20))[0])

    with Forwarder(gang.address, throttling(600_000)) as forwarder:  # 5 s each way
        assert gang(1, member, address=forwarder.address, liveness=0.5) == [3 << 20]


@pytest.mark.slow
def test_an_outage_of_a_second_less_than_liveness_is_no_failure(gang):
    """One host loses everything, two lose each other, and two have not linked yet."""

    def member(host, address, name, rank, linked):
        enter_host(host)
        with gangline.join(address, token="t", group=name, rank=rank, size=2) as group:
            x = np.zeros(1 << 14)
            if linked:
                group.all_reduce(x)
            tell()
            if not linked:
                hear()
            stop = time.monotonic() + 12
            while not group.all_reduce(time.monotonic() > stop, "or"):
                group.all_reduce(x)
                time.sleep(0.002)
            group.barrier()
            return "well"

    if reason := hosts.unavailable("cut"):
        pytest.skip(reason)
    with ExitStack() as stack:
        net = stack.enter_context(hosts.network(6))
        on_hub = {"prefix": net.hub.prefix, "env": {"GANGLINE_TOKEN": "t"}}
        address = stack.enter_context(coordinator("--host", net.hub.address, **on_hub)).address
        # Older kernels cannot be told to resend sooner, which only the second pair relies on.
        cuts = [net.hosts[:1], net.hosts[2:4], net.hosts[4:]]
        if not can_limit_backoff():
            del cuts[1]
        members = [
            gang.spawn(member, host, address, f"pair-{index // 2}", index % 2, index < 4)
            for index, host in enumerate(net.hosts)
        ]
        for each in members:
            each.hear()
        healing = []
        for cut in cuts:
            healing.append(time.monotonic() + 8.8)
            net.cut(*cut)
        for each in members[4:]:
            each.tell()
        for cut, due in zip(cuts, healing, strict=True):
            time.sleep(max(0, due - time.monotonic()))
            net.heal(*cut)
        assert [each.outcome() for each in members] == ["well"] * 6


def can_limit_backoff():
    with socket.socket() as probe:
        try:
            return probe.getsockopt(socket.IPPROTO_TCP, 44) > 0  # TCP_RTO_MAX_MS
        except OSError:
            return False


NGINX = """
daemon off;
master_process off;
pid {folder}/pid;
events {{}}
http {{
    access_log off;
    server {{
        listen 127.0.0.1:{plain};
        listen 127.0.0.1:{secure} ssl;
        ssl_certificate {cert};
        ssl_certificate_key {key};
        location / {{
            proxy_pass http://{coordinator};
            proxy_http_version 1.1;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection upgrade;
            proxy_set_header Host $http_host;
            proxy_read_timeout 5s;
            proxy_send_timeout 5s;
        }}
    }}
}}
"""


@contextmanager
def nginx(folder, coordinator):
    """Yields the settings for joining through it in the clear, and with TLS that it ends."""
    if not shutil.which("nginx"):
        pytest.skip("needs Debian's package nginx-light")
    authority = Authority(folder)
    cert, key = authority.issue("localhost")
    with reserved_port() as plain, reserved_port() as secure:
        (folder / "nginx.conf").write_text(NGINX.format_map(locals()))
        with subprocess.Popen(["nginx", "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
            try:
                yield (
                    {"address": f"127.0.0.1:{plain}"},
                    {"address": f"https://localhost:{secure}", "tls_ca": authority.file},
                )
            finally:
                process.kill()


@pytest.mark.slow
@pytest.mark.timeout(150)
def test_a_job_idles_for_a_minute_behind_a_proxy_that_closes_idle_connections(gang, tmp_path):
    def member(group):
        group.all_reduce(1)
        tell()
        ctypes.PyDLL(None).sleep(60) if group.rank else time.sleep(60)  # the first holds the GIL
        return group.exchange(group.all_reduce(1))

    def waiter(group):
        tell()
        hear()
        return group.exchange(group.all_reduce(1))

    with nginx(tmp_path, gang.address) as (plain, secure):
        idle = [
            each
            for settings in (plain, secure, plain | {"liveness": 600})
            for each in gang.start(2, member, transport="tcp", **settings)
        ]
        stopped, killed = gang.start(2, waiter, **secure), gang.start(2, waiter, **secure)
        for each in (*idle, *stopped, *killed):
            each.hear()
        for each in stopped:
            each.signal(signal.SIGSTOP)

        name = gang.name()
        with gangline.join(**secure, group=name, size=1), pytest.raises(JoinError) as caught:
            gangline.join(**plain, group=name, size=1, spare=True)
        assert "connected without TLS, and the others" in str(caught.value)
        with pytest.raises(JoinError, match="speaks TLS"):
            gangline.join(secure["address"].removeprefix("https://"), size=1)
        killed[1].signal(signal.SIGKILL)
        killed[0].tell()
        verdict(killed[:1], "died", 1)

        assert [each.result() for each in idle] == [[2, 2]] * 6
        for each in stopped:
            each.signal(signal.SIGCONT)
            each.tell()
        assert [each.result() for each in stopped] == [[2, 2]] * 2
