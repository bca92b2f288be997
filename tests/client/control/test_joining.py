"""What `join` gives, and whom it turns away."""

import os
import socket
import threading

import numpy as np
import pytest

import gangline
from gangline import GroupAborted, JoinError
from tests.support.gang import coordinator, hear, reserved_port, tell


def test_members_learn_their_places_and_what_the_others_said(gang):
    def member(address, name, host, index):
        said = {"role": "worker", "info": {index: np.arange(2)}, "devices": {"gpu": [str(index)]}}
        with gangline.join(address, group=name, size=4, host=host, generation=5, **said) as group:
            me = group.task_infos()[group.rank]
            assert (me.pid, me.host, me.role) == (os.getpid(), host, "worker")
            assert me.devices == group.devices == said["devices"]
            assert me.info[index].tolist() == [0, 1]
            assert (group.size, group.local_size, group.generation) == (4, 2, 5)
            assert group.exchange((group.rank, me.address)) == [
                (task.rank, task.address) for task in group.task_infos()
            ]
            return group.rank, host, group.local_rank

    name = gang.name()
    members = [gang.spawn(member, gang.address, name, host, i) for i, host in enumerate("abab")]
    _, hosts, local_ranks = zip(*sorted(each.result() for each in members), strict=True)
    assert "".join(hosts) in ("aabb", "bbaa") and local_ranks == (0, 1, 0, 1)


def test_a_script_with_no_settings_is_a_group_of_one():
    threads = threading.active_count()
    with gangline.join() as group:
        assert (group.rank, group.size, group.local_rank, group.generation) == (0, 1, 0, 0)
        assert group.all_reduce(np.array([3.0]), "mean") == 3
        assert group.all_reduce_async(np.array([3])).result() == 3
        assert group.split(7).exchange((1, "a")) == [(1, "a")]
        assert group.all_gather(np.arange(2)).tolist() == [0, 1]
        assert group.task_infos()[0].pid == os.getpid()
        group.barrier()
        assert group.epoch == 1
        group.abort("enough")
        with pytest.raises(GroupAborted, match="rank 0 aborted the group: enough"):
            group.all_reduce(np.ones(1))
        group = group.rejoin()
        assert (group.generation, group.exchange(None)) == (1, [None])
    with pytest.raises(GroupAborted, match="closed"):
        group.barrier()
    assert threading.active_count() == threads


def test_a_join_that_times_out_says_who_had_come(gang):
    with pytest.raises(JoinError, match=rf"1 of 3 .*pid {os.getpid()}.*rank 0 and rank 2"):
        gangline.join(gang.address, group=gang.name(), size=3, rank=1, join_timeout=0.1)


@pytest.mark.parametrize(
    ("intruder", "complaint"),
    [
        ({"size": 3}, "size=3.*size=2"),
        ({"rank": 0}, "rank 0 .* claimed twice"),
        ({"job": "second"}, "in use by job 'first'"),
    ],
)
def test_a_joiner_that_does_not_fit_is_refused_and_disturbs_nobody(gang, intruder, complaint):
    def member(settings):
        with gangline.join(**settings) as group:
            hear()
            return group.all_reduce(np.array(1)).item()

    settings = {"address": gang.address, "group": gang.name(), "size": 2, "job": "first"}
    members = [gang.spawn(member, settings | {"rank": 0, "join_timeout": float("inf")})]
    gang.await_state("joining", *members)
    with pytest.raises(JoinError, match=complaint):
        gangline.join(**settings | intruder)
    members.append(gang.spawn(member, settings))
    gang.await_state("working", *members)
    with pytest.raises(JoinError, match=f"{complaint}|is full"):
        gangline.join(**settings | intruder)
    for each in members:
        each.tell()
    assert [each.result() for each in members] == [2, 2]


def test_a_wrong_token_is_refused_at_once(monkeypatch):
    with coordinator(env={"GANGLINE_TOKEN": "right\n"}) as server:
        for token, complaint in [(None, "needs a token"), ("wrong", "token is wrong")]:
            with pytest.raises(JoinError, match=complaint):
                gangline.join(server.address, size=1, token=token)
        monkeypatch.setenv("GANGLINE_TOKEN", "right\n")  # as read from a file
        with gangline.join(server.address, size=1) as group:
            group.barrier()


def test_another_protocol_version_is_refused(gang, monkeypatch):
    monkeypatch.setattr("gangline_coord.protocol.messages.VERSION", 999)
    with pytest.raises(JoinError, match="version 999"):
        gangline.join(gang.address, size=1)


def test_a_server_that_is_no_coordinator_is_named(gang):
    def serve():
        with socket.create_server(("127.0.0.1", 0)) as server:
            tell(server.getsockname()[1])
            caller, _ = server.accept()
            caller.recv(4096)
            caller.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            hear()

    with pytest.raises(JoinError, match="not a Gangline coordinator"):
        gangline.join(f"127.0.0.1:{gang.spawn(serve).hear()}", size=1)


def test_a_member_retries_until_the_coordinators_name_resolves(gang):
    def member(address, name):
        look_up, failures = socket.getaddrinfo, iter(range(3))

        def late_name_service(host, *args, **options):
            if next(failures, None) is not None:
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
            return look_up("127.0.0.1", *args, **options)

        socket.getaddrinfo = late_name_service
        with gangline.join(address, group=name, size=1) as group:
            return group.size, list(failures)

    address = gang.address.replace("127.0.0.1", "coordinator.test")
    assert gang.spawn(member, address, gang.name()).result() == (1, [])


def test_a_coordinator_that_never_comes_is_named_after_join_timeout():
    with reserved_port() as port, pytest.raises(JoinError, match=f"127.0.0.1:{port}.* 0.1 s"):
        gangline.join(f"127.0.0.1:{port}", size=2, join_timeout=0.1)
