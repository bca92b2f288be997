"""Carries out the policy's actions on this machine's processes, and tells it what happens.

One thread owns the policy and the processes. Other threads, and signal handlers, put work on its
queue with `call`. That thread must stay free to act on a signal, so whatever can block runs
elsewhere: asking the coordinator why a task exited, and writing to the console.

An event is first *published* and then *delivered* to the policy. On one machine these are the same.
On several, `publish` is replaced with that of the `LauncherGroup`, which delivers every launcher's
events to all of them in one order.
"""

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
from gangline.launch._job.environment import LaunchContext, task_environment
from gangline.launch._job.model import TaskSpec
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
from gangline.launch._supervision.task_process import GRACE, TaskProcess


@dataclass(frozen=True)
class TaskOptions:
    """The flags that say how tasks are stopped, and where their output goes."""

    grace: float = GRACE
    log_dir: Path | None = None
    shown: frozenset[str] | None = None  # names of tasks or roles; None for all


@dataclass(frozen=True)
class _PendingExit:
    """A task's exit, before the coordinator has been asked for its cause."""

    child: TaskProcess
    event: Exited
    attempt: int
    expected: bool


class Supervisor:
    """Runs this machine's tasks, on the thread that calls `run`."""

    def __init__(self, policy: Policy, context: LaunchContext, task_options: TaskOptions) -> None:
        self._policy, self._job, self._context, self._task_options = (
            policy,
            policy.job,
            context,
            task_options,
        )
        self.publish: Callable[[Event], None] = self.deliver
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._timers = sched.scheduler()
        self._began = time.monotonic()
        self._delayed: dict[TaskSpec, sched.Event] = {}
        self._children: dict[TaskSpec, TaskProcess] = {}
        self._draining: list[TaskProcess] = []  # ended, but their output may still be coming
        self._stop_requested: set[TaskProcess] = set()
        self._signalled: set[TaskProcess] = set()
        self._exits: queue.SimpleQueue[_PendingExit] = queue.SimpleQueue()
        self._interrupted = False
        self._announcer = ThreadPoolExecutor(1)  # a blocked console must not hold up a stop

    def call(self, function: Callable[..., None], *args: object) -> None:
        """Queues a call for the supervisor's thread. Safe in any thread or signal handler."""
        self._work.put(functools.partial(function, *args))

    def deliver(self, event: Event) -> None:
        self.call(self._handle, event)

    def run(self) -> None:
        """Returns once the job has ended, no process is left, and all output is written."""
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
        # After these endings, the launcher does not wait to hear of other machines' tasks.
        if isinstance(self._policy.ending, Interrupted | Broken):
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
            if task not in self._context.devices:
                continue  # another machine runs this task
            if isinstance(action, Start):
                self._delayed[task] = self._timers.enter(action.delay, 0, self._start, (action,))
            elif task in self._delayed:
                self._timers.cancel(self._delayed.pop(task))
                self.publish(Exited(self._job.tasks.index(task), -action.signal, stopped=True))
            elif child := self._children.get(task):
                self._stop_requested.add(child)
                self._timers.enter(action.delay, 0, self._stop, (child, action))

    def _start(self, start: Start) -> None:
        task, log_dir, shown = start.task, self._task_options.log_dir, self._task_options.shown
        del self._delayed[task]
        try:
            self._children[task] = TaskProcess(
                task,
                self._job.roles[task.role].command,
                task_environment(
                    os.environ, self._job, self._context, task, start.attempt, start.replacement
                ),
                lambda child: self.call(self._exited, child),
                cpus=self._context.devices[task].get("cpu", ()),
                shown=shown is None or bool({task.name, task.role} & shown),
                log=log_dir / f"{task.name}.log" if log_dir else None,
            )
        except (OSError, RuntimeError) as error:  # out of descriptors, memory or threads
            self.publish(Broken(f"cannot start {task}: {error}"))

    def _stop(self, child: TaskProcess, stop: Stop) -> None:
        if child.process.poll() is None:
            self._signalled.add(child)
            child.process.ask_to_stop(stop.signal)
            self._timers.enter(self._task_options.grace, 0, self._kill_late, (child,))

    def _kill_late(self, child: TaskProcess) -> None:
        if child.process.poll() is None:
            self._announce(
                f"killing {child.task}: it did not stop in {self._task_options.grace:g} s"
            )
            child.process.kill()

    def _interrupt(self, number: int) -> None:
        if not self._interrupted:
            self._interrupted = True
            # Handled here at once, because the other launchers may be out of reach.
            self._handle(Interrupted(number))
            self.publish(Interrupted(number))
            self._announce(
                f"got {signal.Signals(number).name}; "
                f"the tasks have {self._task_options.grace:g} s to stop (Ctrl-C kills them now)"
            )
        elif number == signal.SIGINT:
            for child in self._children.values():
                child.process.kill()

    def _exited(self, child: TaskProcess) -> None:
        task, status, now = child.task, child.process.wait(), time.monotonic()
        del self._children[task]
        self._draining = [other for other in self._draining if not other.done] + [child]
        position, stopped = self._job.tasks.index(task), child in self._signalled
        event = Exited(position, status, stopped, ran=now - child.began, at=now - self._began)
        attempt = self._policy.attempt(task.group)
        self._exits.put(_PendingExit(child, event, attempt, expected=child in self._stop_requested))
        self._signalled.discard(child)
        self._stop_requested.discard(child)

    def _explain_exits(self) -> None:
        """Adds the cause to each exit, and publishes them in order. Runs on a thread of its own."""
        while True:
            batch = [self._exits.get()]
            batch += [self._exits.get() for _ in range(self._exits.qsize())]
            read = functools.cache(self._read_group)  # one request serves the whole batch
            for ended in batch:
                self.call(self.publish, self._explain(ended, read))

    def _explain(self, ended: _PendingExit, read: Callable[[str, int], GroupView]) -> Exited:
        event, elastic = ended.event, self._job.min_size is not None
        failed = event.status != 0 and not event.stopped
        if (failed or elastic) and not ended.expected:
            view = read(ended.child.task.group, ended.attempt)
            event = replace(event, verdict=view.verdict, job_finished=view.finished)
        if failed:
            event = replace(event, stderr=ended.child.stderr_tail())
        return replace(event, status=0) if elastic and _ended_as_spare(event.stderr) else event

    def _read_group(self, group: str, attempt: int) -> GroupView:
        job_id = self._context.attempt_id(attempt)
        try:
            view = read_group(self._context.address, self._context.token, group, job_id)
        except OSError:  # the thread that watches the coordinator reports its loss
            return GroupView()
        self.call(self.observe, attempt, view)
        return view

    def observe(self, attempt: int, view: GroupView) -> None:
        """Publishes which tasks of an elastic gang are members, and kills any that has frozen."""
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
        """Starts the delayed spares at once, now that the members have their ranks."""
        for timer in list(self._delayed.values()):
            [start] = timer.argument
            if start.attempt == attempt and start.task.rank is None and not start.replacement:
                self._timers.cancel(timer)
                self._start(start)

    def _positions(self, children: Iterable[TaskProcess]) -> list[int]:
        return [self._job.tasks.index(child.task) for child in children]

    def _owners(self, pids: Iterable[int]) -> list[TaskProcess]:
        """Finds the tasks of these pids. It goes by session, as a member may run under a script."""
        sessions = set()
        for pid in pids:
            with contextlib.suppress(OSError):
                sessions.add(os.getsid(pid))
        return [child for child in self._children.values() if child.process.pid in sessions]


def _ended_as_spare(stderr: str) -> bool:
    """Whether a process ended with an uncaught `GroupFinished`, as an unused spare does."""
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
