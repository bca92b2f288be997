"""Carries out the policy's actions on this machine's processes, and tells it what happens."""

import contextlib
import functools
import os
import queue
import sched
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from gangline.launch._coordinator.group_view import GroupView, read_group
from gangline.launch._job.environment import Site, task_environment
from gangline.launch._job.model import Task
from gangline.launch._process.output import show
from gangline.launch._supervision.events import (
    Action,
    Broken,
    Event,
    Exited,
    Interrupted,
    Seen,
    Start,
    Stop,
)
from gangline.launch._supervision.policy import Policy
from gangline.launch._supervision.summary import describe_failure
from gangline.launch._supervision.task_process import GRACE, Child


@dataclass(frozen=True)
class Handling:
    """How the user wants the tasks treated."""

    grace: float = GRACE
    log_dir: Path | None = None
    shown: frozenset[str] | None = None  # names of tasks or roles; None for all


@dataclass(frozen=True)
class _Exit:
    """A task's end, before the coordinator has been asked about it."""

    child: Child
    event: Exited
    attempt: int
    expected: bool


class Supervisor:
    """Everything happens on the thread that calls `run`. Other threads hand it work by `call`."""

    def __init__(self, policy: Policy, site: Site, handling: Handling) -> None:
        self._policy, self._job, self._site, self._handling = policy, policy.job, site, handling
        self.publish: Callable[[Event], None] = self.deliver  # on several machines, to them all
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._timers = sched.scheduler()
        self._began = time.monotonic()
        self._delayed: dict[Task, sched.Event] = {}
        self._children: dict[Task, Child] = {}
        self._draining: list[Child] = []
        self._doomed: set[Child] = set()  # the policy has asked for these to stop
        self._signalled: set[Child] = set()
        self._exits: queue.SimpleQueue[_Exit] = queue.SimpleQueue()
        self._interrupted = False
        self._announcer = ThreadPoolExecutor(1)  # a blocked console must not hold up a stop

    def call(self, function: Callable[..., None], *args: object) -> None:
        """Safe from any thread, and from a signal handler."""
        self._work.put(functools.partial(function, *args))

    def deliver(self, event: Event) -> None:
        self.call(self._handle, event)

    def run(self) -> None:
        """Returns once the job has ended, no process is left, and all output is out."""
        threading.Thread(target=self._explain_exits, name="gangline-exits", daemon=True).start()
        try:
            with _handling_signals(lambda number: self.call(self._interrupt, number)):
                self._perform(self._policy.begin())
                while not self._over():
                    timeout = self._timers.run(blocking=False)
                    with contextlib.suppress(queue.Empty):
                        self._work.get(timeout=timeout)()
        finally:
            for child in self._children.values():
                child.process.kill()
        for child in self._draining:
            child.join()
        self._announcer.shutdown()

    def _over(self) -> bool:
        if isinstance(self._policy.ending, Interrupted | Broken):  # no other machine's news matters
            return not self._children
        return self._policy.over

    def _handle(self, event: Event) -> None:
        known = self._policy.failure_count
        self._perform(self._policy.handle(event))
        if self._policy.failure_count > known and not self._policy.ending:
            self._announce(describe_failure(self._job, self._policy.failures[-1]))

    def _announce(self, message: str) -> None:
        self._announcer.submit(show, "stderr", f"gangline: {message}\n")

    def _perform(self, actions: Iterable[Action]) -> None:
        for action in actions:
            task = action.task
            if task not in self._site.devices:
                continue  # another machine's
            if isinstance(action, Start):
                self._delayed[task] = self._timers.enter(action.delay, 0, self._start, (action,))
            elif task in self._delayed:
                self._timers.cancel(self._delayed.pop(task))
                self.publish(Exited(self._job.tasks.index(task), -action.signal, stopped=True))
            elif child := self._children.get(task):
                self._doomed.add(child)
                self._timers.enter(action.delay, 0, self._stop, (child, action))

    def _start(self, start: Start) -> None:
        task, log_dir, shown = start.task, self._handling.log_dir, self._handling.shown
        del self._delayed[task]
        try:
            self._children[task] = Child(
                task,
                self._job.roles[task.role].command,
                task_environment(
                    os.environ, self._job, self._site, task, start.attempt, start.replacement
                ),
                lambda child: self.call(self._exited, child),
                cpus=self._site.devices[task].get("cpu", ()),
                shown=shown is None or bool({task.name, task.role} & shown),
                log=log_dir / f"{task.name}.log" if log_dir else None,
            )
        except (OSError, RuntimeError) as error:  # out of descriptors, memory or threads
            self.publish(Broken(f"cannot start {task}: {error}"))

    def _stop(self, child: Child, stop: Stop) -> None:
        if child.process.poll() is None:
            self._signalled.add(child)
            child.process.ask_to_stop(stop.signal)
            self._timers.enter(self._handling.grace, 0, self._kill_late, (child,))

    def _kill_late(self, child: Child) -> None:
        if child.process.poll() is None:
            self._announce(f"killing {child.task}: it did not stop in {self._handling.grace:g} s")
            child.process.kill()

    def _interrupt(self, number: int) -> None:
        if not self._interrupted:
            self._interrupted = True
            self._handle(
                Interrupted(number)
            )  # at once, even if the other launchers are out of reach
            self.publish(Interrupted(number))
            self._announce(
                f"got {signal.Signals(number).name}; "
                f"the tasks have {self._handling.grace:g} s to stop (Ctrl-C kills them now)"
            )
        elif number == signal.SIGINT:
            for child in self._children.values():
                child.process.kill()

    def _exited(self, child: Child) -> None:
        task, status, now = child.task, child.process.wait(), time.monotonic()
        del self._children[task]
        self._draining = [other for other in self._draining if not other.done] + [child]
        position, stopped = self._job.tasks.index(task), child in self._signalled
        event = Exited(position, status, stopped, ran=now - child.began, at=now - self._began)
        attempt = self._policy.attempt(task.group)
        self._exits.put(_Exit(child, event, attempt, expected=child in self._doomed))
        self._signalled.discard(child)
        self._doomed.discard(child)

    def _explain_exits(self) -> None:
        """Publishes exits in their order, from a thread that may wait for a silent coordinator."""
        while True:
            batch = [self._exits.get()]
            batch += [self._exits.get() for _ in range(self._exits.qsize())]
            look = functools.cache(self._look)  # one answer serves all that came before it
            for ended in batch:
                self.call(self.publish, self._explain(ended, look))

    def _explain(self, ended: _Exit, look: Callable[[str, int], GroupView]) -> Exited:
        event, elastic = ended.event, self._job.min_size is not None
        failed = event.status != 0 and not event.stopped
        if (failed or elastic) and not ended.expected:
            view = look(ended.child.task.group, ended.attempt)
            event = replace(event, verdict=view.verdict, job_finished=view.finished)
        if failed:
            event = replace(event, stderr=ended.child.last_words())
        return replace(event, status=0) if elastic and _ended_as_spare(event.stderr) else event

    def _look(self, group: str, attempt: int) -> GroupView:
        job_id = self._site.attempt_id(attempt)
        try:
            view = read_group(self._site.address, self._site.token, group, job_id)
        except OSError:  # whoever watches the coordinator reports that
            return GroupView()
        self.call(self.observe, attempt, view)
        return view

    def observe(self, attempt: int, view: GroupView) -> None:
        """Notes which processes of an elastic gang are members, and ends one that has frozen."""
        if self._job.min_size is None:
            return
        members, spares = self._owners(view.members), self._owners(view.spares)
        self.publish(Seen(attempt, *(self._positions(c) for c in (members, spares))))
        for child in self._owners(view.frozen):
            self._announce(f"killing {child.task}: it has stopped responding")
            child.process.kill()
        if members:
            self._start_spares(attempt)

    def _start_spares(self, attempt: int) -> None:
        """Ends the members' head start, now that they have their places."""
        for timer in list(self._delayed.values()):
            [start] = timer.argument
            if start.attempt == attempt and start.task.rank is None and not start.replacement:
                self._timers.cancel(timer)
                self._start(start)

    def _positions(self, children: Iterable[Child]) -> list[int]:
        return [self._job.tasks.index(child.task) for child in children]

    def _owners(self, pids: Iterable[int]) -> list[Child]:
        """The tasks that these processes belong to; a member may run under a wrapper script."""
        sessions = set()
        for pid in pids:
            with contextlib.suppress(OSError):
                sessions.add(os.getsid(pid))
        return [child for child in self._children.values() if child.process.pid in sessions]


def _ended_as_spare(stderr: str) -> bool:
    """Whether Python's last words were an uncaught `GroupFinished`."""
    return stderr.rpartition("\n")[2].partition(":")[0].endswith(".GroupFinished")


@contextlib.contextmanager
def _handling_signals(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    previous = {n: signal.signal(n, lambda number, _: handler(number)) for n in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
