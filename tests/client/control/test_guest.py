"""How a member shares its process: signals, forks, exit, and what it leaves behind."""

import asyncio
import gc
import itertools
import logging
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import gangline
from gangline import GroupAborted, JoinError
from gangline._control import connection
from tests.support.gang import hear, tell, verdict

WAITS = {
    "all_reduce": lambda group: group.all_reduce(np.ones(3)),
    "barrier": lambda group: group.barrier(),
    "queued": lambda group: (group.all_reduce_async(np.ones(3)), tell(), group.barrier()),
}


def segments():
    return Path("/proc/self/maps").read_text().count("memfd:gangline")


def footprint():
    """Everything in a process that a library could change."""
    root, own = logging.getLogger(), logging.getLogger("gangline")
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    status = Path("/proc/self/status").read_text().splitlines()
    return {
        "threads": [line for line in status if line.startswith("Threads")],
        "signals": (handlers, [line for line in status if line[:6] in ("SigBlk", "SigIgn")]),
        "descriptors": sorted(os.listdir("/proc/self/fd")),
        "segments": segments(),
        "children": psutil.Process().children(),
        "files": os.listdir(),
        "logging": (root.handlers[:], root.level, own.handlers[:], own.level),
        "policy": type(asyncio.get_event_loop_policy()),
        "environment": dict(os.environ),
    }


def test_a_member_leaves_nothing_behind(gang, tmp_path):
    def member(address, name):
        os.chdir(tmp_path)
        gc.disable()  # so that only close() can free things
        before = footprint()
        with gangline.join(address, group=name, size=2) as group:
            part = group.split(0)
            part.all_reduce_async(np.ones(1 << 18)).result()
            assert segments()
            group.barrier()
            group.abort()
            new = group.rejoin()
            new.all_reduce_async(np.ones(3), timeout=60).result()
            (new.send if new.rank else new.recv)(np.ones(3), 1 - new.rank)
        with pytest.raises(JoinError):
            gangline.join(address, group=f"{name}-{os.getpid()}", size=2, join_timeout=0.05)
        deadline = time.monotonic() + 5  # the kernel lists a thread a little past its join
        while footprint() != before and time.monotonic() < deadline:
            time.sleep(0.01)
        assert footprint() == before

    args = (gang.address.replace("127.0.0.1", "localhost"), gang.name())
    for each in [gang.spawn(member, *args) for _ in range(2)]:
        each.result()


def test_a_member_sleeps_while_it_waits(gang):
    def member(group):
        group.all_reduce(np.ones(3))
        start = time.process_time()
        if group.rank == 0:
            time.sleep(1)
        group.all_reduce(np.ones(3))
        return time.process_time() - start

    assert max(gang(2, member)) < 0.1


def test_shared_memory_that_cannot_be_had_gives_way_to_tcp(gang):
    def member(group):
        if group.rank == 0:  # the lower rank of a pair makes their segment
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        assert (group.all_reduce(np.ones(1 << 20)) == 3).all()
        return segments() > 0

    assert gang(3, member) == [False, True, True]


def test_shared_memory_has_no_name_to_outlive_a_killed_member(gang):
    def member(group):
        group.all_reduce(np.ones(1 << 20))
        tell()
        hear()

    for each in gang.start(2, member):
        each.hear()
        maps = Path(f"/proc/{each.pid}/maps").read_text().splitlines()
        shared = {line.split(maxsplit=5)[5] for line in maps if line.split()[1] == "rw-s"}
        assert shared == {"/memfd:gangline (deleted)"}


def start_waiting(gang, wait, prepare=lambda group: None):
    """Starts a member that waits for another, which makes its own call when it is told to."""

    def member(group):
        if group.rank == 1:
            hear()
            return group.recv(np.ones(1), 0)
        prepare(group)
        WAITS[wait](group)

    waiter, other = gang.start(2, member)
    if wait == "queued":
        waiter.hear()
    gang.await_state("in call", waiter)
    return waiter, other


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_stops_a_call_and_is_the_cause(gang, wait):
    def prepare(group):
        signal.signal(signal.SIGINT, signal.default_int_handler)

    waiter, other = start_waiting(gang, wait, prepare)
    waiter.signal(signal.SIGINT)
    assert isinstance(waiter.outcome(), KeyboardInterrupt)
    other.tell()
    assert "KeyboardInterrupt" in str(verdict([other], "raised", 0))


def test_ctrl_c_stops_a_join(gang):
    def member(address, name):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gangline.join(address, group=name, size=2)

    joiner = gang.spawn(member, gang.address, gang.name())
    gang.await_state("joining", joiner)
    joiner.signal(signal.SIGINT)
    assert isinstance(joiner.outcome(), KeyboardInterrupt)


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize(("method", "reason"), [("abort", "aborted"), ("close", "left")])
def test_a_signal_handler_may_abort_or_close(gang, wait, method, reason):
    def prepare(group):
        signal.signal(signal.SIGTERM, lambda *_: getattr(group, method)())

    waiter, other = start_waiting(gang, wait, prepare)
    waiter.signal(signal.SIGTERM)
    verdict([waiter], reason, 0)
    other.tell()
    verdict([other], reason, 0)


def interrupt_at(step):
    """Returns a profile function that raises as Ctrl-C would, at the given step."""
    steps = itertools.count()

    def profile(frame, event, argument):
        # Python runs signal handlers as a function starts, and as a built-in one returns.
        # Newer versions also report a lock's `__enter__`, which is theirs to make safe.
        entering = event == "c_return" and argument.__name__ == "__enter__"
        if event in ("call", "c_return") and not entering and next(steps) == step:
            raise KeyboardInterrupt

    return profile


def test_an_interrupt_at_any_step_of_a_call_never_strands_the_group():
    for step in itertools.count():
        with gangline.join() as group:
            try:
                sys.setprofile(interrupt_at(step))
                group.exchange(1)
                sys.setprofile(None)
                break
            except KeyboardInterrupt:
                pass
            try:
                assert group.exchange(2, timeout=5) == [2]
            except GroupAborted as error:
                assert error.reason == "raised" and "KeyboardInterrupt" in str(error), step
    assert step > 20


POSTS = {
    "array": lambda group: group.all_reduce_async(np.ones(3)),
    "container": lambda group: group.all_reduce_async({"n": 1}),
    "message": lambda group: group.sendrecv_async(np.ones(3), 0, np.ones(3), 0),
}


@pytest.mark.parametrize("post", POSTS)
def test_an_interrupt_at_any_step_of_posting_a_call_never_strands_the_group(gang, post):
    def member():
        gc.disable()  # CPython 3.11 crashes if a profile function raises in a collection's callback
        for step in itertools.count():
            with gangline.join() as group:
                try:
                    sys.setprofile(interrupt_at(step))
                    POSTS[post](group)
                    sys.setprofile(None)
                    return step
                except KeyboardInterrupt:
                    pass
                except RuntimeError as error:  # which Thread.start makes of an ill-timed interrupt
                    assert isinstance(error.__context__, KeyboardInterrupt), step
                try:
                    POSTS[post](group).result(5)
                    assert group.all_reduce(2, timeout=5) == 2
                except GroupAborted as error:
                    assert error.reason == "raised" and "KeyboardInterrupt" in str(error), step

    assert gang.spawn(member).result() > 20


def test_forked_helpers_are_harmless_and_hide_no_death(gang):
    def helper(group):
        for call in (*WAITS.values(), type(group).task_infos, lambda g: g.send(np.ones(1), 1)):
            with pytest.raises(RuntimeError, match="forked child"):
                call(group)
        group.abort()
        group.close()
        gc.collect()
        with gangline.join(address, group=f"{name}-own", size=1) as own:
            own.barrier()

    def member(group):
        group.all_reduce_async(np.ones(1 << 18)).result()
        if group.rank == 0:
            child = multiprocessing.get_context("fork").Process(target=helper, args=(group,))
            child.start()
            child.join()
            assert child.exitcode == 0
        assert group.all_reduce(np.array(1)) == 2
        group.barrier()
        if group.rank == 0:
            if os.fork() == 0:
                try:
                    hear()  # outlives its parent, until the test ends
                finally:
                    os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        group.all_reduce(np.ones(3))

    address, name = gang.address, gang.name()
    verdict(gang.start(2, member, group=name, liveness=600)[1:], "died", 0)


SCRIPT = """
import os, sys, threading, gangline, numpy as np
group = gangline.join(sys.argv[1], group=sys.argv[2], size=2, rank=0)
group.all_reduce_async(np.ones(3)).result()
if os.fork() == 0:
    sys.exit()
os.wait()
group.barrier()

def listen():
    try:
        group.recv(np.ones(1), 1)
    except gangline.GroupAborted:
        pass

threading.Thread(target=listen, daemon=True).start()
group.all_reduce_async(np.ones(3))
"""


@pytest.mark.parametrize(("ending", "reason"), [("", "left"), ("1 / 0", "raised")])
def test_a_script_that_never_closes_exits_quietly_and_in_good_order(gang, ending, reason):
    def member(address, name):
        with gangline.join(address, group=name, size=2, rank=1) as group:
            group.all_reduce(np.ones(3))
            group.barrier()
            group.recv(np.ones(1), 0)

    args = (gang.address.replace("127.0.0.1", "localhost"), gang.name())
    other = gang.spawn(member, *args)
    quiet_fork = "-Wignore:This process:DeprecationWarning"
    command = [sys.executable, quiet_fork, "-c", SCRIPT + ending, *args]
    script = subprocess.run(command, capture_output=True, text=True, timeout=50)
    error = verdict([other], reason, 0)
    assert (script.returncode, script.stdout, script.stderr) == (bool(ending), "", error.detail)


def test_a_coordinator_lost_between_the_two_connections_leaves_none_unclosed(
    gang, monkeypatch, caplog
):
    await_heartbeat = connection._await_heartbeat

    async def fail_once(endpoint):
        monkeypatch.setattr(connection, "_await_heartbeat", await_heartbeat)
        error = ConnectionRefusedError()  # a cycle with this frame, as asyncio's errors make
        raise error

    monkeypatch.setattr(connection, "_await_heartbeat", fail_once)
    with gangline.join(gang.address, group=gang.name(), size=1):
        gc.collect()
    assert not caplog.records
