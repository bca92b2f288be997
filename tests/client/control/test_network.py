"""Addresses, strangers and broken links. Several hosts are network namespaces."""

import ctypes
import os
import resource
import socket
import subprocess
from contextlib import suppress

import numpy as np
import psutil
import pytest

import gangline
from gangline import GroupAborted, JoinError
from tests.support import hosts
from tests.support.gang import coordinator, hear, reserved_port, tell, verdict
from tests.support.marks import slow

TOKEN = {"GANGLINE_TOKEN": "secret"}
CLONE_NEWNET, CLONE_NEWNS = 0x40000000, 0x20000


def listening():
    return [tuple(c.laddr) for c in psutil.Process().net_connections() if c.status == "LISTEN"]


def total(group):
    return group.all_reduce(np.ones(1 << 17))[-1]


def test_a_job_on_one_host_listens_only_on_loopback(gang):
    def member(group):
        ((host, port),) = listening()
        assert group.task_infos()[group.rank].address == f"{host}:{port}"
        return host

    assert gang(2, member) == ["127.0.0.1"] * 2


def test_strangers_at_a_port_are_dropped_and_the_job_goes_on(gang):
    def member(group):
        tell(listening()[0])
        hear()
        return total(group)

    members = gang.start(2, member, transport="tcp")
    host, port = gang.address.split(":")
    ports = [each.hear() for each in members]
    silent = [socket.create_connection(address) for address in [*ports, (host, int(port))]]
    for address in ports:
        socket.create_connection(address).close()
        for words in (b"GET / HTTP/1.1\r\n\r\n", b"ganglin\x01" + bytes(40)):
            with socket.create_connection(address) as stranger, suppress(ConnectionResetError):
                stranger.sendall(words)
                assert len(stranger.makefile("rb").read()) <= 8  # the challenge, and then the end
    for each in members:
        each.tell()
    assert [each.result() for each in members] == [2, 2]
    for each in silent:
        each.close()


def test_ports_and_interface_choose_where_a_member_listens(gang):
    def join(**settings):
        return gangline.join(gang.address, group=gang.name(), size=1, **settings)

    with reserved_port() as port, join(ports=port, interface="lo") as group:
        assert group.task_infos()[0].address == f"127.0.0.1:{port}"
        with pytest.raises(JoinError, match=f"from {port} to {port} is in use"):
            join(ports=port)
    with pytest.raises(JoinError, match=r"'ib9'.*lo \(127.0.0.1\)"):
        join(interface="ib9")


@pytest.fixture(scope="module")
def cluster():
    if reason := hosts.unavailable("cut"):
        pytest.skip(reason)
    with (
        hosts.network(3) as net,
        coordinator("--host", "0.0.0.0", prefix=net.hub.prefix, env=TOKEN) as server,
    ):
        yield net, server.address.rpartition(":")[2]


@pytest.fixture
def net(cluster):
    net, _ = cluster
    yield net
    for host in net.hosts:
        net.heal(host)


@pytest.fixture
def start_on(gang, cluster):
    """Starts a member on each of some hosts. `own` has more settings for some ranks."""
    net, port = cluster

    def member(host, fn, settings):
        with open(f"/run/netns/{host.namespace}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
        os.environ.update(TOKEN)
        with gangline.join(**settings) as group:
            return fn(group)

    def start(places, fn, own=None, **settings):
        settings |= {"address": f"{net.hub.address}:{port}", "group": gang.name()}
        settings |= {"size": len(places)}
        return [
            gang.spawn(member, host, fn, settings | {"rank": rank} | (own or {}).get(rank, {}))
            for rank, host in enumerate(places)
        ]

    return start


def test_three_hosts_need_no_interface_named_even_if_they_have_one_name(net, start_on):
    def member(group):
        return total(group), group.task_infos()[group.rank].address.partition(":")[0]

    places = [*net.hosts, net.hosts[0]]
    results = [each.result() for each in start_on(places, member)]
    assert results == [(4, host.address) for host in places]


def connections():
    return sum(each.status == "ESTABLISHED" for each in psutil.Process().net_connections())


@pytest.mark.parametrize("few_descriptors", [False, True])
def test_only_large_arrays_open_more_streams_and_each_sender_chooses_how_many(
    net, start_on, few_descriptors
):
    def member(group):
        if few_descriptors and group.rank == 1:
            resource.setrlimit(resource.RLIMIT_NOFILE, (30, 30))
        group.sync()
        before = connections()
        for _ in range(100):  # many stripes
            group.all_reduce(np.ones(2000))
        assert connections() == before
        group.barrier()
        for length in (3_000_001, 1, 700_003):
            x = np.arange(length) + group.rank
            assert (group.all_reduce(x) == 2 * np.arange(length) + 1).all()
        opened = connections() - before
        group.barrier()
        return opened

    members = start_on(net.hosts[:2], member, {0: {"streams": 3}, 1: {"streams": 5}})
    assert [each.result() for each in members] == [0 if few_descriptors else 2 + 4] * 2


@pytest.mark.parametrize("size", [8_000, 1 << 20])
def test_an_array_crosses_a_link_once_whatever_the_order_of_the_ranks(net, start_on, size):
    least = {"broadcast": 1, "all_gather": 6, "gather": 3, "all_reduce": 2}

    def member(group):
        for call in least:
            getattr(group, call)(np.ones(size // 8))  # opens the links
            tell(), hear()
            for _ in range(3):
                getattr(group, call)(np.ones(size // 8))
            tell(), hear()

    def traffic():
        for each in members:
            each.hear()
        counters = net.hosts[0].traffic()
        for each in members:
            each.tell()
        return counters.sent + counters.received

    members = start_on(net.hosts[:2] * 3, member)
    for call, arrays in least.items():
        before = traffic()
        assert 1 <= (traffic() - before) / (3 * arrays * size) < 1.4, call


@pytest.mark.parametrize("loopback", ["127.0.0.1", "127.0.1.1"])
def test_a_member_that_joined_over_loopback_is_reached_from_other_hosts(
    cluster, net, start_on, loopback
):
    own = {1: {"address": f"{loopback}:{cluster[1]}"}}
    members = start_on([net.hosts[0], net.hub, net.hosts[1]], total, own)
    assert [each.result() for each in members] == [3, 3, 3]


def test_a_member_behind_a_port_mapping_is_reached_where_it_advertises(net, start_on):
    a, b, _ = net.hosts
    mapping = """
        add table ip mapping
        add chain ip mapping inbound { type nat hook prerouting priority -100; }
        add rule ip mapping inbound tcp dport 7000 redirect to :8000
    """
    subprocess.run([*b.prefix, "nft", "-f-"], input=mapping, text=True, check=True)
    own = {1: {"ports": 8000, "advertise": f"{b.address}:7000"}}
    assert [each.result() for each in start_on([a, b], total, own)] == [2, 2]

    own = {1: {"ports": 8000, "advertise": f"{b.address}:7001"}}
    error = verdict(start_on([a, b], total, own), "link", 1)
    assert f"{b.address} port 7001" in str(error)


def test_each_address_of_an_advertised_name_is_tried(cluster, net, start_on, tmp_path):
    a, refuses, drops = net.hosts
    addresses = "::1", refuses.address, drops.address, net.hub.address
    (tmp_path / "hosts").write_text("".join(f"{each} peer\n" for each in addresses))
    net.cut(a, drops)

    def member(group):
        if group.rank == 0:  # which dials
            assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
            subprocess.run(["mount", "--make-rprivate", "/"], check=True)
            subprocess.run(["mount", "--bind", tmp_path / "hosts", "/etc/hosts"], check=True)
            found = socket.getaddrinfo("peer", 1, type=socket.SOCK_STREAM)
            assert (len(found), found[-1][4][0]) == (4, addresses[-1])
        return total(group)

    members = start_on([a, net.hub], member, {1: {"advertise": "peer"}}, streams=1)
    assert [each.result() for each in members] == [2, 2]


@pytest.mark.parametrize("length", [*slow(1), 1 << 20, None], ids=["small", "large", "unopened"])
def test_a_cut_between_two_members_that_reach_the_coordinator_is_named(net, start_on, length):
    def member(group):
        x = np.zeros(length or 1)
        if length:
            group.all_reduce(x)
        tell()
        if not length:
            hear()
        while True:
            group.all_reduce(x)

    members = start_on(net.hosts, member, liveness=1)
    for each in members:
        each.hear()
    net.cut(net.hosts[0], net.hosts[2])
    for each in members:
        each.tell()
    errors = [each.outcome() for each in members]
    assert all(isinstance(error, GroupAborted) for error in errors), errors
    assert {(error.reason, str(error)) for error in errors} == {("link", str(errors[0]))}
    assert "rank 0" in str(errors[0]) and "rank 2" in str(errors[0])


@pytest.mark.slow
def test_a_member_cut_off_from_everybody_is_named_and_gives_up_too(net, start_on):
    def member(group):
        total(group)
        tell()
        while True:
            total(group)

    a, b, c = members = start_on(net.hosts, member, liveness=1)
    for each in members:
        each.hear()
    net.cut(net.hosts[1])
    verdict([a, c], "unresponsive", 1)
    verdict([b], "coordinator", None)
