"""Starts an elastic job of real processes with its own coordinator, and checks what they report."""

import contextlib
import logging
import multiprocessing
import os
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, get_args

import numpy as np

from gangline.launch._process.ports import reserve_port
from gangline_coord.protocol.messages import Reason
from tests.support import hosts
from tests.support.chaos import programs
from tests.support.chaos.programs import Aborted, Crashed, Done, Event, Stepped, Workload

SIZE = 4
HOSTS = 5
TIMEOUT = 45.0  # seconds; a longer wait counts as a hang

_context = multiprocessing.get_context("forkserver")  # so that a new member costs milliseconds
_context.set_forkserver_preload(
    [__name__, "psutil", "gangline._control.remote", "gangline.elastic"]
)


class BrokenPromise(AssertionError):
    """The job hung, or a member had a wrong value or an error that nobody injected."""


@dataclass(eq=False)
class MemberProcess:
    process: BaseProcess
    pipe: Connection
    host: hosts.Host | None
    must_exit: bool = False  # it has been killed, or told to raise
    first_step: Stepped | None = None  # its first step in its latest generation
    aborted: Aborted | None = None  # the latest abort that it reported
    done: Done | None = None

    def signal(self, number: int) -> None:
        if self.process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)


class ElasticGang:
    def __init__(
        self, net: hosts.Network | None, address: str, work: Workload, settings: dict[str, Any]
    ) -> None:
        self.net, self.work = net, work
        self.members: list[MemberProcess] = []  # the processes that are running, spares included
        self.latest: Stepped | None = None
        self.verdicts: list[str] = []  # the reason why each generation ended
        self.history: deque[str] = deque(maxlen=40)
        self._settings = settings | {
            "address": address,
            "token": secrets.token_hex(16),
            "job": "chaos",
            "size": SIZE,
        }
        self._reached: Counter[int] = Counter()  # the last step of each generation
        self.start_coordinator()

    def start_coordinator(self) -> None:
        self._log, theirs = _context.Pipe()
        with theirs:
            where = self._settings["address"], self._settings["token"]
            hub = self.net and self.net.hub
            self.coordinator = _start(programs.coordinator, hub, theirs, *where)

    def restart_coordinator(self) -> None:
        self.coordinator.kill()
        self.coordinator.join()
        self._log.close()
        self.verdicts.append("coordinator")
        self.start_coordinator()

    def add(self, host: hosts.Host | None = None, rank: int | None = None) -> MemberProcess:
        """Starts a member, by default on the host that has the fewest."""
        if self.net and not host:
            host = min(self.net.hosts, key=[member.host for member in self.members].count)
        ours, theirs = _context.Pipe()
        with theirs:
            settings = self._settings | {"host": host and host.name, "rank": rank}
            process = _start(programs.member, host, theirs, self.work, settings)
        self.members.append(MemberProcess(process, ours, host))
        self.note(f"pid {process.pid} starts on {host.name if host else 'this host'}")
        return self.members[-1]

    def active(self) -> list[MemberProcess]:
        """Returns the members that have reported a step in the latest generation, in rank order."""
        found = [
            member
            for member in self.members
            if (first := member.first_step) and first.generation == self.latest.generation
            if not member.must_exit
        ]
        return sorted(found, key=lambda member: member.first_step.rank)

    def is_running(self, size: int, since: float) -> bool:
        """Says whether `size` members work together, and have made a step after `since`."""
        latest = self.latest
        return bool(latest and latest.at > since and latest.size == size == len(self.active()))

    def wait_until(
        self, what: str, condition: Callable[[], bool], timeout: float = TIMEOUT
    ) -> None:
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline:
                raise self.broken(f"a hang: waited {timeout:g} s for {what}")
            self._listen(0.2)

    def observe(self, seconds: float) -> None:
        """Handles the reports of the members and the coordinator for so long."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._listen(left)

    def finish(self) -> int:
        """Ends the job, checks what every member ended with, and returns the number of steps."""
        everybody = list(self.members)
        for member in everybody:
            with contextlib.suppress(BrokenPipeError):  # one member's vote is enough to end it
                member.pipe.send("finish")
        self.wait_until("every member and spare to end", lambda: not self.members)
        results = [m.done for m in everybody if m.done and m.done.step is not None]
        steps = max(self._reached.values())
        expected = programs.ledger_after(steps, self.work)
        if not results or not all(np.array_equal(each.ledger, expected) for each in results):
            raise self.broken(f"the final state is not that of {steps} steps, each applied once")
        return steps

    def note(self, text: str) -> None:
        self.history.append(f"{time.monotonic():.3f} {text}")

    def broken(self, message: str) -> BrokenPromise:
        return BrokenPromise("\n  ".join([f"{message}\nWhat led to it:", *self.history]))

    def stop(self) -> None:
        for process in (*(member.process for member in self.members), self.coordinator):
            process.kill()
            process.join()

    def _listen(self, seconds: float) -> None:
        by_pipe = {member.pipe: member for member in self.members}
        for pipe in wait([self._log, *by_pipe], seconds):
            member = by_pipe.get(pipe)
            if member is None:
                self._read_log()
                continue
            try:
                self._handle_event(member, member.pipe.recv())
            except (EOFError, OSError):
                self._handle_exit(member)

    def _read_log(self) -> None:
        try:
            level, event, text = self._log.recv()
        except EOFError:
            raise self.broken("the coordinator died") from None
        self.note(f"coordinator: {text}")
        if level >= logging.ERROR:
            raise self.broken("the coordinator logged an error")
        if event in get_args(Reason):
            self.verdicts.append(event)

    def _handle_event(self, member: MemberProcess, event: Event) -> None:
        who = f"pid {member.process.pid}"
        match event:
            case Stepped():
                self._check_no_step_lost(event)
                if not member.first_step or member.first_step.generation != event.generation:
                    member.first_step = event
                    self.note(f"{who}: {event}")
                if not self.latest or _progress(event) > _progress(self.latest):
                    self.latest = event
            case Aborted(error=error):
                member.aborted = event
                self.note(f"{who}: generation {error.generation} ended ({error.reason})")
            case Done():
                member.done = event
            case Crashed():
                raise self.broken(f"{who} failed:\n{event.traceback}")

    def _check_no_step_lost(self, event: Stepped) -> None:
        """Checks that a new generation does not start before the last step that was reached.

        Once a step's sum has reached one member, all members have committed the step before it.
        """
        if event.generation not in self._reached:
            earlier = [step for number, step in self._reached.items() if number < event.generation]
            if event.step < max(earlier, default=0):
                raise self.broken(f"the job went back from step {max(earlier)}: {event}")
        self._reached[event.generation] = max(self._reached[event.generation], event.step)

    def _handle_exit(self, member: MemberProcess) -> None:
        member.process.join(TIMEOUT)
        status = member.process.exitcode
        if status is None or not (member.must_exit or (member.done and status == 0)):
            raise self.broken(f"pid {member.process.pid} ended with the status {status}")
        self.members.remove(member)
        member.pipe.close()


@contextlib.contextmanager
def start(work: Workload, *, namespaces: bool, **settings: Any) -> Iterator[ElasticGang]:
    """Yields a gang with no members yet. `settings` are for `elastic.run`."""
    with contextlib.ExitStack() as stack:
        net = stack.enter_context(hosts.network(HOSTS)) if namespaces else None
        port = stack.enter_context(reserve_port("127.0.0.1")).getsockname()[1]
        gang = ElasticGang(net, f"{net.hub.address if net else '127.0.0.1'}:{port}", work, settings)
        stack.callback(gang.stop)
        yield gang


def _start(target: Callable[..., None], *args: object) -> BaseProcess:
    process = _context.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def _progress(event: Stepped) -> tuple[int, int]:
    return event.generation, event.step
