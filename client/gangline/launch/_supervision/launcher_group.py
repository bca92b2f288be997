"""The launchers of several machines, as a Gangline group of their own.

They first *muster* in an open group until their tasks add up to the job's size. Then, in a closed
group, they exchange their events several times a second, so that each sees all events in one order.
"""

import itertools
import os
import secrets
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import msgspec

from gangline._control.errors import GanglineError, GroupAborted
from gangline._control.settings import split_address
from gangline.launch._job.model import LaunchError
from gangline.launch._process.output import show
from gangline.launch._process.ports import free_ports
from gangline.launch._supervision.events import Broken, Event, Lost
from gangline_coord.protocol.access import is_loopback

if TYPE_CHECKING:
    from gangline._ops.group import Group

_TICK = 0.1  # seconds between exchanges
_FAREWELL = 2.0  # seconds to wait for the last exchange
_MUSTER_TIMEOUT = 300.0


class Offer(msgspec.Struct, frozen=True):
    """What one launcher brings. Machine 0's id and port become the job's."""

    members: int
    spares: int
    flags: dict[str, float | None]  # on which all must agree
    job_id: str = msgspec.field(default_factory=lambda: secrets.token_hex(4))
    master_port: int = msgspec.field(default_factory=lambda: free_ports(1)[0])


class _Post(msgspec.Struct, frozen=True):
    """One launcher's part in an exchange."""

    machine: int
    round: int
    events: list[Event]
    leaving: bool
    last_round: dict[int, list[Event]]  # for those who lost the coordinator before they got it


class Machines:
    machine: int
    offers: list[Offer]
    master_host: str

    def __init__(self, address: str, group: str, patience: float, elastic: bool) -> None:
        self._address, self._name = address, group
        self._patience, self._elastic = patience, elastic
        self._lock = threading.Lock()
        self._pending: list[Event] = []
        self._alone = False
        self._losses: list[str] = []  # one for each time that the launchers have met without some
        self._leaving = threading.Event()
        self._thread: threading.Thread | None = None
        # Under Slurm or Kubernetes, this process's environment may describe a task.
        os.environ.update(GANGLINE_RANK="")
        for setting in ("MIN_SIZE", "SPARE", "ROLE", "DEVICES", "GENERATION"):
            os.environ.pop(f"GANGLINE_{setting}", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._leaving.set()
        if self._thread:
            self._thread.join(_FAREWELL)

    def muster(self, offer: Offer, size: int) -> None:
        """Returns once the launchers' members add up to `size`."""
        try:
            self._gather(offer, size)
            self._present = list(range(len(self.offers)))
            self._group = self._close_ranks(size=len(self._present), rank=self.machine)
        except LaunchError:
            raise
        except (GanglineError, ValueError) as error:  # the latter for a bad GANGLINE_ variable
            raise LaunchError(
                f"the launchers of group {self._name!r} cannot meet: {error}"
            ) from None

    def _gather(self, offer: Offer, size: int) -> None:
        timeout = float(os.environ.get("GANGLINE_JOIN_TIMEOUT") or _MUSTER_TIMEOUT)
        deadline, reported = time.monotonic() + timeout, None
        group = self._join(f"{self._name}.muster", size=size, min_size=1)
        try:
            while True:
                try:
                    self.offers = _exchange(group, offer)
                    total = _count(self.offers, size)
                    if total == size:
                        self.machine, self.master_host = group.rank, self._first_host(group)
                        return
                    state = f"the launchers so far bring {total} of {size} tasks"
                    if time.monotonic() > deadline:
                        raise LaunchError(f"after {timeout:g} s, {state}; start the others too")
                    if state != reported:
                        show("stderr", f"gangline: {state}; waiting for more\n")
                        reported = state
                    if not group.spares:
                        time.sleep(_TICK)
                        continue
                except GroupAborted:
                    pass  # a launcher has come or gone
                group = group.rejoin()
        finally:
            group.close()

    def _first_host(self, group: "Group") -> str:
        """Machine 0's address. If it joined over loopback, it is where the coordinator is."""
        host = split_address(group.task_infos()[0].address, "address")[0]
        return split_address(self._address, "address")[0] if is_loopback(host) else host

    def _join(self, group: str, **settings: Any) -> "Group":
        from gangline._ops.group import join  # loads numpy, which a lone launcher never needs

        return join(self._address, group=group, role="launcher", transport="tcp", **settings)

    def _close_ranks(self, **settings: int) -> "Group":
        name = f"{self._name}.launchers{-len(self._losses) or ''}"
        return self._join(name, job=self.offers[0].job_id, join_timeout=self._patience, **settings)

    def start(self, deliver: Callable[[Event], None]) -> None:
        self._deliver = deliver
        self._thread = threading.Thread(target=self._run, name="gangline-machines", daemon=True)
        self._thread.start()

    def publish(self, event: Event) -> None:
        with self._lock:
            if self._alone:
                self._deliver(event)
            else:
                self._pending.append(event)

    def _run(self) -> None:
        message = "another launcher has ended"
        try:
            self._exchange_events()
        except GroupAborted as error:
            message = _lost_launcher(error)
        except GanglineError as error:
            message = (
                f"the launchers lost touch, and could not meet again at the coordinator "
                f"{self._address} within {self._patience:g} s: {error}"
            )
        finally:
            self._group.close()
            others = [machine for machine in self._present if machine != self.machine]
            with self._lock:
                self._alone = True
                for event in (Broken(message), Lost(others, message), *self._pending):
                    self._deliver(event)

    def _exchange_events(self) -> None:
        number = 0
        last_round: dict[int, list[Event]] = {}
        while True:
            leaving = self._leaving.wait(_TICK)
            with self._lock:
                ours = _Post(self.machine, number, self._pending.copy(), leaving, last_round)
            try:
                posts = _exchange(self._group, ours)
            except GroupAborted as error:
                self._regroup(error)
                continue
            self._call_roll([post.machine for post in posts])
            if (settled := _settle(posts, number)) is not None:
                number, last_round = number + 1, settled
                with self._lock:
                    del self._pending[: len(last_round[self.machine])]
                for event in itertools.chain(*last_round.values()):
                    self._deliver(event)
            if len({post.round for post in posts}) == 1 and any(post.leaving for post in posts):
                return

    def _regroup(self, error: GroupAborted) -> None:
        """Meets again after the coordinator's restart or, in an elastic job, a machine's loss."""
        if error.reason == "coordinator":
            show("stderr", f"gangline: {error.args[0]}; waiting {self._patience:g} s for it\n")
            terms = {"size": len(self._present), "rank": self._present.index(self.machine)}
        elif self._elastic and error.rank not in (None, self._group.rank):
            self._losses.append(_lost_launcher(error))
            # The verdict names one launcher, but more may have gone with it.
            terms = {"size": len(self._present) - 1, "min_size": 1}
        else:
            raise error
        self._group.close()
        self._group = self._close_ranks(**terms)
        if error.reason == "coordinator":
            show("stderr", "gangline: the launchers have met again\n")

    def _call_roll(self, present: list[int]) -> None:
        if lost := sorted(set(self._present) - set(present)):
            more = f"; {len(lost)} are gone in all" if len(lost) > 1 else ""
            self.publish(Lost(lost, self._losses[-1] + more))
            show("stderr", f"gangline: {self._losses[-1]}{more}\n")
            self._present = sorted(present)


def _settle(posts: list[_Post], number: int) -> dict[int, list[Event]] | None:
    """The events of round `number` by machine, or None if others must catch up first.

    An exchange that the coordinator's death cut short may have returned on only some launchers.
    """
    for post in posts:
        if post.round > number:
            return post.last_round
    if any(post.round < number for post in posts):
        return None
    return {post.machine: post.events for post in posts}


def _exchange(group: "Group", value: Any) -> list[Any]:
    values = group.exchange(msgspec.msgpack.encode(value))
    return [msgspec.msgpack.decode(other, type=type(value)) for other in values]


def _count(offers: list[Offer], size: int) -> int:
    """The members that these launchers bring, provided that they can make one job."""
    for flag in offers[0].flags:
        if len(values := {offer.flags.get(flag) for offer in offers}) > 1:
            listed = " and ".join(sorted("none" if v is None else f"{v:g}" for v in values))
            raise LaunchError(f"the launchers disagree on {flag}: {listed}. Give all the same")
    counts = [offer.members for offer in offers]
    if sum(counts) > size:
        brought = " + ".join(map(str, counts))
        raise LaunchError(f"the launchers bring {brought} tasks, which is more than --size {size}")
    return sum(counts)


def _lost_launcher(error: GroupAborted) -> str:
    return f"a launcher is lost: among the launchers, {error.args[0]}"
