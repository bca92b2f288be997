"""The ways in which the ranks find each other, with no server of the user's."""

import os
import subprocess
import sys
from datetime import timedelta

import psutil
import pytest

import gangline
from tests.support import hosts
from tests.support.gang import hear, tell

pytestmark = pytest.mark.slow

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
SUMS = """
import os, torch, torch.distributed as dist, gangline.torch
dist.init_process_group("gangline", {arguments})
x = torch.tensor([dist.get_rank() + 1])
{before}
dist.all_reduce(x)
dist.all_reduce(x, group=dist.new_group())
print(f"sum {{x.item()}}")
"""


def output(*command, status=0):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == status, done.stdout
    return done.stdout


def test_the_example_trains_under_gangline_run():
    text = output(sys.executable, "-m", "gangline", "run", "-n", "2", "examples/ddp.py")
    losses = [float(line.split()[-1]) for line in text.splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 5
    assert "all 2 ranks have the same weights" in text


@pytest.mark.timeout(120)
def test_torchrun_restarts_a_job_whose_store_remembers_the_first_attempt(tmp_path):
    script = tmp_path / "sums.py"
    die = "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and x == 2: os._exit(1)"
    script.write_text(SUMS.format(arguments="", before=die))
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    assert output(*TORCHRUN, *flags, script).count("sum 6") == 2


def test_ranks_on_two_hosts_reach_rank_0s_coordinator():
    if reason := hosts.unavailable():
        pytest.skip(reason)
    with hosts.network(2) as net:
        members = []
        for rank, host in enumerate(net.hosts):
            arguments = f"'tcp://{net.hosts[0].address}:29500', rank={rank}, world_size=2"
            command = [sys.executable, "-c", SUMS.format(arguments=arguments, before="")]
            members.append(subprocess.Popen([*host.prefix, *command], stdout=subprocess.PIPE))
        assert [member.communicate()[0] for member in members] == [b"sum 6\n"] * 2


def test_the_coordinator_outlives_rank_0_and_ends_with_the_last_rank(ranks):
    def member(rank):
        import torch.distributed as dist

        rest = dist.new_group([1, 2])
        if rank == 0:
            return int(dist.group.WORLD._place["address"].rpartition(":")[2])
        hear()
        return dist.barrier(rest)

    first, *others = ranks(3, member, embedded=True)
    port = first.result()
    first.stop()
    (listener,) = (
        c for c in psutil.net_connections() if (c.status, c.laddr.port) == ("LISTEN", port)
    )
    assert listener.laddr.ip == "127.0.0.1"
    coordinator = psutil.Process(listener.pid)
    for other in others:
        other.tell()
    assert [other.result() for other in others] == [None, None]
    coordinator.wait(30)


def test_a_process_group_can_be_made_again_on_the_same_store(job, tmp_path):
    def member(rank):
        import torch
        import torch.distributed as dist

        store, x = dist.FileStore(str(tmp_path / "kept"), 2), torch.ones(1)
        for _ in range(5):
            dist.destroy_process_group()
            dist.init_process_group("gangline", store=store, rank=rank, world_size=2)
            dist.all_reduce(x)
        return x.item()

    assert job(2, member) == [32, 32]


def test_a_subgroup_of_a_gloo_job_needs_only_its_own_ranks(ranks):
    def member(rank):
        import torch
        import torch.distributed as dist

        if rank == 0:
            return hear()
        group = dist.new_group([1, 2], backend="gangline", use_local_synchronization=True)
        x = torch.tensor(rank)
        dist.all_reduce(x, group=group)
        tell((x.item(), dist.get_backend(group)))

    first, *others = ranks(3, member, backend="gloo", embedded=True)
    assert [other.hear() for other in others] == [(3, "gangline")] * 2
    first.tell()
    assert [member.result() for member in (first, *others)] == [None] * 3


def test_a_rank_that_never_comes_is_named(gang, warm_members, tmp_path):
    def alone(rank):
        import torch.distributed as dist

        store = f"file://{tmp_path}/{rank}"
        with pytest.raises(gangline.JoinError, match=f"rank {1 - rank} .* never came"):
            dist.init_process_group("gangline", store, timedelta(seconds=1), 2, rank)

    for member in [gang.spawn(alone, rank) for rank in (0, 1)]:
        member.result()


def test_a_function_of_gangline_run_has_a_process_group_beside_its_own_group(tmp_path):
    def member(group):
        import torch
        import torch.distributed as dist

        import gangline.torch  # noqa: F401

        store = f"file://{tmp_path}/store"
        dist.init_process_group("gangline", store, rank=group.rank, world_size=group.size)
        x = torch.tensor(group.rank + 1)
        dist.all_reduce(x)
        group.all_reduce(x)
        dist.destroy_process_group()
        return group.all_reduce(x).item()

    assert gangline.run(member, n=2) == [12, 12]


def test_gangline_run_reports_the_error_that_ended_a_functions_process_group():
    def member(group):
        import torch.distributed as dist

        import gangline.torch  # noqa: F401

        dist.init_process_group("gangline")
        if group.rank == 1:
            raise KeyError("the first cause")
        dist.barrier()

    with pytest.raises(gangline.GroupAborted, match=r"rank 1 .*raised KeyError.*the first cause"):
        gangline.run(member, n=2)


@pytest.mark.parametrize("join_first", [False, True])
def test_a_script_may_join_before_or_after_it_makes_a_process_group(
    gang, warm_members, tmp_path, join_first
):
    address, name = gang.address, gang.name()

    def member(rank):
        import torch
        import torch.distributed as dist

        os.environ.update(GANGLINE_ADDRESS=address, GANGLINE_GROUP=name)
        os.environ.update(GANGLINE_RANK=str(rank), GANGLINE_SIZE="2")
        group = gangline.join() if join_first else None
        dist.init_process_group("gangline", f"file://{tmp_path}/store", rank=rank, world_size=2)
        with group or gangline.join() as group:
            x = torch.tensor(rank + 1)
            dist.all_reduce(group.all_reduce(x))
            assert (name in repr(group)) == join_first
            assert (name in repr(dist.group.WORLD._group)) != join_first
        dist.all_reduce(x)
        dist.destroy_process_group()
        return x.item(), os.environ["GANGLINE_GROUP"]

    members = [gang.spawn(member, rank) for rank in range(2)]
    assert [member.result() for member in members] == [(12, name)] * 2


@pytest.mark.parametrize("backends", ["cpu:gangline,cuda:gloo", "cpu:gloo,cuda:gangline"])
def test_a_backend_for_each_device_is_refused(job, backends):
    def member(rank):
        import torch
        import torch.distributed as dist

        with pytest.raises(ValueError, match=r'cannot share .* new_group\(backend="gloo"\)'):
            dist.new_group(backend=backends)
        x = torch.ones(1)
        for backend in ("gloo", "cpu:gangline,cuda:gangline"):
            dist.all_reduce(x, group=dist.new_group(backend=backend))
        return x.item()

    assert job(2, member) == [4, 4]
