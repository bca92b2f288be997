"""Carries out the policy's orders on this machine's processes, and reports what happens to them.

One thread owns the processes. Other threads, and signal handlers, put work on its queue with
`call`. That thread must stay free to act on a signal, so whatever can block runs elsewhere: asking
the coordinator why a task exited, and writing to the console.

Orders say what should be running, and not what has changed. So a launcher that has missed events
needs only the latest orders to catch up.
"""

import contextlib
import functools
import os
import queue
import sched
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from gangline.launch._coordinator.group_view import (
    LABEL_VARIABLE,
    GroupView,
    follow_job,
    read_group,
)
from gangline.launch._job.environment import (
    LATE_VARIABLE,
    LaunchContext,
    inherited_liveness,
    task_environment,
)
from gangline.launch._process import pause
from gangline.launch._supervision.agreement import Agreement
from gangline.launch._supervision.events import (
    Broken,
    Exited,
    Interrupted,
    Leaving,
    Orders,
    Seen,
    Start,
    Stop,
)
from gangline.launch._supervision.notice import NOTICE_VARIABLE, Notice
from gangline.launch._supervision.silence import SilenceWatch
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
    """Runs this machine's tasks, on the thread that calls `run`.

    `context_of` gives the tasks' surroundings, which change as machines come and go. With
    `may_leave`, SIGTERM takes only this machine out of the job, and `notice` tells its tasks.
    """

    def __init__(
        self,
        agreement: Agreement,
        context_of: Callable[[Orders], LaunchContext],
        task_options: TaskOptions,
        may_leave: bool = False,
        notice: Notice | None = None,
    ) -> None:
        self._agreement, self._context_of, self._task_options = agreement, context_of, task_options
        self._may_leave, self._notice = may_leave, notice
        self._orders = agreement.orders()
        self._context = context_of(self._orders)
        self._elastic = self._orders.job.min_size is not None
        self._silence: SilenceWatch[str] = SilenceWatch(inherited_liveness())
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._timers = sched.scheduler(pause.clock)
        # Processes are given by their labels.
        self._accepted: set[str] = set()  # the order to start has been carried out or scheduled
        self._delayed: dict[str, sched.Event] = {}
        self._children: dict[str, TaskProcess] = {}
        # These have exited. Orders may still list them until the policy has heard of that.
        self._ended: set[str] = set()
        self._stop_requested: set[str] = set()
        self._signalled: set[str] = set()
        self._draining: list[TaskProcess] = []  # ended, but their output may still be coming
        self._exits: queue.SimpleQueue[_PendingExit] = queue.SimpleQueue()
        self._unreported: set[str] = set()  # exits that a leaving launcher still waits to report
        self._interrupted = False  # by a signal, so no more tasks start here
        self._leaving = False

    def call(self, function: Callable[..., None], *args: object) -> None:
        """Queues a call for the supervisor's thread. Safe in any thread or signal handler."""
        self._work.put(functools.partial(function, *args))

    def run(self) -> None:
        """Returns once this machine's part has ended, no process is left, and all is written."""
        threading.Thread(target=self._explain_exits, name="gangline-exits", daemon=True).start()
        try:
            with _handling_signals(lambda number: self.call(self._interrupt, number)):
                self._agreement.follow(functools.partial(self.call, self._follow))
                while True:
                    timeout = self._timers.run(blocking=False)
                    if self._over():
                        break
                    with contextlib.suppress(queue.Empty):
                        self._work.get(timeout=timeout)()
        finally:
            self._kill_all()
        for child in self._draining:
            child.join()

    def _over(self) -> bool:
        if self._children or (self._leaving and self._unreported):
            return False
        return self._interrupted or self._orders.over

    def _follow(self, orders: Orders) -> None:
        withdrawn = self._accepted - orders.starts.keys()
        if (orders.job, orders.master, orders.index) != (
            self._orders.job,
            self._orders.master,
            self._orders.index,
        ):
            self._context = self._context_of(orders)
        self._orders = orders
        for label in withdrawn:
            if label in self._delayed:
                self._timers.cancel(self._delayed.pop(label))
            elif (child := self._children.get(label)) and not self._interrupted:
                self._announce(f"killing {child.task}: the job took this machine for lost")
                child.process.kill()
        for label, start in orders.starts.items():
            if not (label in self._accepted or label in self._ended or self._interrupted):
                self._delayed[label] = self._timers.enter(start.delay, 0, self._start, (label,))
        self._accepted = set(orders.starts)
        for label, stop in orders.stops.items():
            self._request_stop(label, stop)
        if orders.formed:  # the members have their ranks, so those that stand by may start
            for label in [each for each in self._delayed if orders.starts[each].standby]:
                self._timers.cancel(self._delayed[label])
                self._start(label)

    def _announce(self, message: str) -> None:
        self._agreement.announce(message)

    def _start(self, label: str) -> None:
        del self._delayed[label]
        start, job = self._orders.starts[label], self._orders.job
        task, log_dir, shown = start.task, self._task_options.log_dir, self._task_options.shown
        try:
            self._children[label] = TaskProcess(
                task,
                job.roles[task.role].command,
                self._environment(label, start),
                lambda child: self.call(self._exited, label, start),
                cpus=self._context.devices[task].get("cpu", ()),
                shown=shown is None or bool({task.name, task.role} & shown),
                log=log_dir / f"{task.name}.log" if log_dir else None,
            )
        except (OSError, RuntimeError) as error:  # out of descriptors, memory or threads
            self._agreement.publish(Broken(f"cannot start {task}: {error}"))
            self._agreement.publish(Exited(label, 1, stopped=True))

    def _environment(self, label: str, start: Start) -> dict[str, str]:
        inherited = {**os.environ, LABEL_VARIABLE: label}
        inherited.pop(NOTICE_VARIABLE, None)
        if self._notice:
            inherited[NOTICE_VARIABLE] = self._notice.path
        if self._orders.formed:
            inherited[LATE_VARIABLE] = self._context.attempt_id(start.attempt)
        job, context = self._orders.job, self._context
        return task_environment(
            inherited, job, context, start.task, start.attempt, start.replacement
        )

    def _request_stop(self, label: str, stop: Stop) -> None:
        if label in self._delayed:
            self._timers.cancel(self._delayed.pop(label))
            self._agreement.publish(Exited(label, -stop.signal, stopped=True))
        elif label in self._children and label not in self._stop_requested:
            self._stop_requested.add(label)
            self._timers.enter(stop.delay, 0, self._stop, (label, stop))

    def _stop(self, label: str, stop: Stop) -> None:
        if (child := self._children.get(label)) and child.process.poll() is None:
            self._signalled.add(label)
            child.process.ask_to_stop(stop.signal)
            self._timers.enter(self._task_options.grace, 0, self._kill_late, (child,))

    def _kill_late(self, child: TaskProcess) -> None:
        if child.process.poll() is None:
            self._announce(
                f"killing {child.task}: it did not stop in {self._task_options.grace:g} s"
            )
            child.process.kill()

    def _kill_all(self) -> None:
        for child in self._children.values():
            child.process.kill()

    def _interrupt(self, number: int) -> None:
        if self._interrupted:
            if number == signal.SIGINT:
                self._kill_all()
            return
        self._interrupted = True
        if number == signal.SIGTERM and self._may_leave:
            self._leave()
        else:
            self._stop_job(number)
        for label in list(self._delayed):
            self._request_stop(label, Stop())

    def _stop_job(self, number: int) -> None:
        # This machine's tasks stop at once, because the other launchers may be out of reach.
        self._agreement.publish(Interrupted(number))
        for label in self._children:
            self._request_stop(label, Stop(number if number == signal.SIGINT else signal.SIGTERM))
        self._announce(
            f"got {signal.Signals(number).name}; "
            f"the tasks have {self._task_options.grace:g} s to stop (Ctrl-C kills them now)"
        )

    def _leave(self) -> None:
        """Takes this machine out of the job."""
        self._leaving, grace = True, self._task_options.grace
        self._agreement.publish(Leaving(self._agreement.machine))
        if self._notice:
            self._notice.give()
        for label, child in self._children.items():
            self._timers.enter(grace, 0, self._kill_late, (child,))
            if not self._notice:
                # The policy should stop the whole gang first, or tasks would fail without these.
                self._timers.enter(min(1.0, grace / 2), 0, self._request_stop, (label, Stop()))
        self._timers.enter(grace, 0, self._unreported.clear)
        self._announce(f"got SIGTERM; this machine's tasks have {grace:g} s to leave the job")

    def _exited(self, label: str, start: Start) -> None:
        child = self._children.pop(label)
        if label in self._accepted:
            self._ended.add(label)
        self._draining = [other for other in self._draining if not other.done] + [child]
        ran, at = time.monotonic() - child.began, time.time() - self._orders.began
        event = Exited(label, child.process.wait(), label in self._signalled, ran, at)
        self._unreported.add(label)
        self._exits.put(_PendingExit(child, event, start.attempt, label in self._stop_requested))
        self._signalled.discard(label)
        self._stop_requested.discard(label)

    def _explain_exits(self) -> None:
        """Adds the cause to each exit, and publishes them in order. Runs on a thread of its own."""
        while True:
            batch = [self._exits.get()]
            batch += [self._exits.get() for _ in range(self._exits.qsize())]
            read = functools.cache(self._read_group)  # one request serves the whole batch
            for ended in batch:
                self.call(self._report, self._explain(ended, read))

    def _report(self, event: Exited) -> None:
        self._agreement.publish(event)
        self._unreported.discard(event.label)

    def _explain(self, ended: _PendingExit, read: Callable[[str, int], GroupView]) -> Exited:
        event, elastic = ended.event, self._elastic
        failed = event.status != 0 and not event.stopped
        if (failed or elastic) and not ended.expected:
            view = read(ended.child.task.group, ended.attempt)
            event = replace(event, verdict=view.verdict, job_finished=view.finished)
        if failed:
            event = replace(event, stderr=ended.child.stderr_tail())
        return replace(event, status=0) if elastic and _ended_as_spare(event.stderr) else event

    def _read_group(self, group: str, attempt: int) -> GroupView:
        try:
            return self.look(group, attempt)
        except OSError:  # the thread that watches the coordinator reports its loss
            return GroupView()

    def look(self, group: str, attempt: int) -> GroupView:
        """Asks the coordinator about a gang, and acts on the answer. It blocks, and may raise."""
        context = self._context
        read = follow_job if self._elastic else read_group
        view = read(context.address, context.token, group, context.attempt_id(attempt))
        if self._elastic:
            self.call(self._observe, view)
        return view

    def _observe(self, view: GroupView) -> None:
        """Publishes which tasks of an elastic gang are members, and kills any that has frozen."""
        self._agreement.publish(Seen(view.generation, view.members, view.spares, view.finishers))
        for label in self._children.keys() & {*view.frozen, *self._silence.frozen(view.silences)}:
            self._announce(f"killing {self._children[label].task}: it has stopped responding")
            self._children[label].process.kill()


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
