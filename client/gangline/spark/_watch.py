"""Follows a stage from a thread of the driver, and cancels it when it cannot succeed.

Spark would wait for ever for a task that has frozen, and for slots that are gone. In an ordinary
stage it would also go on retrying a failed task while the others wait.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from gangline import GroupAborted
from gangline.launch._runners.driver import Attempt
from gangline.spark import _gate, _output
from gangline.spark._cluster import Cluster
from gangline.spark._slots import Slots, Stopwatch

_POLL = 0.1  # seconds between reads of the tasks' notes
_CHECK = 1.0  # seconds between checks on the group and on the slots
_REPLACED = 30.0  # seconds that a copy of a task waits, with that task not in the group
# Spark reports why a task was lost only after its own retries, and we cancel the stage before that.
_WHERE_TO_LOOK = "Spark's reason is in the executor's log, and among the failed tasks in its UI."


class Watch:
    """Watches the stage named `stage`, which has `size` tasks."""

    def __init__(
        self,
        cluster: Cluster,
        slots: Slots,
        attempt: Attempt,
        stage: str,
        size: int,
        barrier: bool,
        on_output: Callable[[int, str], object] | None,
    ) -> None:
        self._cluster, self._slots, self._attempt = cluster, slots, attempt
        self._stage, self._size = stage, size
        access = attempt.own_address, attempt.settings["token"], stage
        self.gate = None if barrier else _gate.DriverSide(*access, size)
        self._output = _output.Receiver(*access, on_output) if on_output else None
        self._stopwatch = Stopwatch()
        self._copies: dict[int, float] = {}  # by rank: since when its copy has been alone
        self._over = threading.Event()
        # The reasons to cancel. At most one is set.
        self.failure: GroupAborted | None = None
        self.too_few = False  # tasks came, and the round is over
        self._error: BaseException | None = None  # such as one from `on_output`

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Watches the Spark jobs that this thread submits in the block."""
        watcher = threading.Thread(target=self._run, name="gangline-watch", daemon=True)
        with self._cluster.tagged(self._stage):
            watcher.start()
            try:
                yield
            except KeyboardInterrupt:
                self._cluster.cancel(self._stage)
                raise
            finally:
                self._over.set()
                watcher.join()
                if self.gate and not self._coordinator_is_lost:
                    self.gate.close()
                if self._error:
                    raise self._error from None
                self._deliver_last_output()

    @property
    def _coordinator_is_lost(self) -> bool:
        return self.failure is not None and self.failure.reason == "coordinator"

    def _deliver_last_output(self) -> None:
        if self._output and not self._coordinator_is_lost:
            notes = []
            with contextlib.suppress(OSError):
                notes = self._output.read()
            self._output.deliver(notes)

    def _run(self) -> None:
        try:
            self._follow()
        except BaseException as error:
            self._error = error
        # The driver's thread may be between two jobs, so one cancel is not enough.
        while not self._over.is_set():
            with contextlib.suppress(Exception):  # a Connect server may be briefly out of reach
                self._cluster.cancel(self._stage)
            self._over.wait(_CHECK)

    def _follow(self) -> None:
        checked = time.monotonic()
        while not (self.failure or self.too_few or self._over.wait(_POLL)):
            self._read_notes()
            # The user may have cancelled the job while `on_output` ran. That kills its tasks, which
            # a check would take for a failure.
            if not (self.failure or self._over.is_set()) and time.monotonic() - checked >= _CHECK:
                self._check()
                checked = time.monotonic()

    def _read_notes(self) -> None:
        try:
            if self.gate:
                self.gate.poll()
                self.failure = self.gate.failure
            notes = self._output.read() if self._output else []
        except OSError as error:
            self._fail(str(error), reason="coordinator")
            return
        if self._output:
            self._output.deliver(notes)

    def _check(self) -> None:
        if frozen := self._attempt.frozen():
            self.failure = frozen
        elif self.gate is None:
            if self._slots.are_gone(self._size, self._stopwatch):
                detail = f"its executors no longer have slots for {self._size} tasks"
                self._fail("Spark lost a task", detail=detail)
        elif self.gate.chosen:
            self._check_chosen(self.gate.waiting)
        else:
            self.too_few = self._slots.round_is_over(self._size, self.gate.came, self._stopwatch)

    def _check_chosen(self, copies: set[int]) -> None:
        """Looks for a chosen task that has died. `copies` are the ranks whose copies wait."""
        try:
            view = self._attempt.view()
        except OSError:
            return  # `_read_notes` decides when the coordinator is lost
        if view.verdict and view.verdict.reason == "died":
            self.failure = view.verdict.error()
            self.failure.detail = self.failure.detail or _WHERE_TO_LOOK
            return
        # The coordinator cannot see a death before a task's join, or after it has left. Spark's
        # retry shows it, by waiting for longer than the chosen task could need to start or finish.
        now, alone = time.monotonic(), copies - view.silences_by_rank.keys()
        self._copies = {rank: self._copies.get(rank, now) for rank in alone}
        for rank, since in self._copies.items():
            if now - since >= _REPLACED:
                message = f"Spark lost rank {rank} while it was not in the group"
                self._fail(message, rank=rank, detail=_WHERE_TO_LOOK)

    def _fail(
        self, message: str, *, reason: str = "died", rank: int | None = None, detail: str = ""
    ) -> None:
        generation = self._attempt.settings["generation"]
        self.failure = GroupAborted(
            message, generation=generation, rank=rank, reason=reason, detail=detail
        )
