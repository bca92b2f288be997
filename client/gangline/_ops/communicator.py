"""Runs calls in a lane: on the caller's thread, or behind each other in the background."""

import hashlib
import numbers
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gangline import _native
from gangline._control.membership import Membership
from gangline._ops.memory import HOST, Space
from gangline_coord.protocol.messages import WORLD

T = TypeVar("T")
R = TypeVar("R")
_Jobs = queue.SimpleQueue[Callable[[], None] | None]


@dataclass(slots=True)
class Call(Generic[T]):
    """A call whose arguments have been checked. Its `body` gets the call's number and timeout."""

    body: Callable[[int, float], T]
    signature: _native.Signature | None = None  # None for one through the coordinator
    space: Space = HOST


Plan = Callable[..., Call[T]]  # takes the lane and the caller's arguments; sends nothing


class Communicator:
    """A sequence of numbered calls among fixed members, who are named by their seat in it."""

    def __init__(self, membership: Membership, lane_id: int, members: Sequence[int]) -> None:
        self.membership = membership
        self.engine = membership.engine.lane(lane_id, members)
        self.members = members  # their ranks in the whole group
        self.seat = members.index(membership.formed.rank)
        self.size = len(members)
        self.named_members = None if lane_id == WORLD else list(members)
        self.barriers = 0
        self.spares = membership.formed.spares  # at this lane's last barrier or exchange
        self._pairs: dict[tuple[int, int], Communicator] = {}
        self._lock = threading.RLock()
        self._jobs: _Jobs = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def child(self, key: object, seats: Sequence[int]) -> "Communicator":
        """The lane that every member gets for the same `key`."""
        digest = hashlib.blake2b(repr((self.engine.id, key)).encode(), digest_size=8).digest()
        lane_id = int.from_bytes(digest) >> 1 | 1
        child = Communicator(self.membership, lane_id, [self.members[seat] for seat in seats])
        child.spares = self.spares
        return child

    def pair(self, sender: int, receiver: int) -> "Communicator":
        seats = (sender, receiver)
        self.membership.check_process()
        with self._lock:
            if seats not in self._pairs:
                self._pairs[seats] = self.child(seats, seats)
            return self._pairs[seats]

    def call(self, timeout: float | None, plan: Plan[T], *args: Any) -> T:
        return self._issue(self._run, timeout, plan, args)

    def submit(self, timeout: float | None, plan: Plan[T], *args: Any) -> Future[T]:
        def start(number: int, call: Call[T], timeout: float) -> Future[T]:
            return self._queue(lambda: self._run(number, call, timeout, blocking=False))

        self.membership.check_process()
        with self._lock:  # so that the queue is in the order of the numbers
            return self._issue(start, timeout, plan, args)

    def post_plainly(self, x: T, op: str) -> Future[T] | None:
        """Starts an all-reduce that needs the GIL only to settle its future, if this is one."""
        self.membership.check_process()
        with self._lock:
            posted = self.engine.post_plainly(x, op)
            if posted is None:
                return None

            def wait() -> T:
                try:
                    posted.wait()
                except BaseException as error:
                    raise self.explain(error) from None
                return x

            return self._queue(wait)

    def explain(self, error: BaseException) -> BaseException:
        return self.membership.explain(error, self.engine, self.named_members)

    def _issue(
        self,
        start: Callable[[int, Call[T], float], R],
        timeout: float | None,
        plan: Plan[T],
        args: tuple[Any, ...],
    ) -> R:
        """Numbers a call and starts it. Any error but a bad argument ends the generation."""
        refused = False
        try:
            number = self.engine.take_number()
            try:
                seconds, call = self._seconds(timeout), plan(self, *args)
            except (TypeError, ValueError):
                # The number stays used. If the others made this call well, our next is a mismatch.
                self.engine.skip(number)
                refused = True
                raise
            return start(number, call, seconds)
        except BaseException as error:
            if not refused:  # Ctrl-C can strike between any two steps, and strand the number
                self.membership.raised(error)
            raise

    def _seconds(self, timeout: float | None) -> float:
        if timeout is None:
            return self.membership.settings.call_timeout
        if not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
        if not timeout > 0:
            raise ValueError(f"timeout must be more than 0 seconds, not {timeout!r}")
        return float(timeout)

    def _run(self, number: int, call: Call[T], timeout: float, blocking: bool = True) -> T:
        entered = False
        try:
            self.engine.enter(number, call.signature or _native.Signature(), timeout, blocking)
            entered = True
            if call.signature:
                self.membership.connect()
            with call.space.entered(self):
                result = call.body(number, timeout)
        except BaseException as error:
            if entered:
                self.engine.leave(False)
            if isinstance(error, _native.Fault):
                raise self.explain(error) from None
            self.explain(error)
            raise
        self.engine.leave(True)
        return result

    def _queue(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # it has its number, so it cannot be taken back

        def settle() -> None:
            try:
                result = job()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

        self._jobs.put(settle)
        if self._thread is None:
            self._start()
        return future

    def _start(self) -> None:
        try:
            self._thread = threading.Thread(
                target=_work, args=(self._jobs,), name="gangline-calls", daemon=True
            )
            self._thread.start()
            self.membership.on_close(self._stop)
        except BaseException as error:  # after Ctrl-C, the thread may or may not be running
            self.membership.raised(error)
            self._stop()
            raise

    def _stop(self) -> None:
        with self._lock:
            self._jobs.put(None)
            thread, self._thread, self._jobs = self._thread, None, queue.SimpleQueue()
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join()


def _work(jobs: _Jobs) -> None:
    while job := jobs.get():
        job()
        del job  # it holds the caller's arrays
