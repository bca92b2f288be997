"""Keeps the launchers of several machines in step, by making them members of groups of their own.

The launchers do not know how many they are. So they first rendezvous in the group GROUP.muster,
which admits each newcomer, until their tasks add up to the job's size. A launcher's rank there
becomes its machine's index.

They then join GROUP.launchers, which admits nobody else, and exchange their new events several
times a second. Each exchange is a *round*. Every launcher delivers a round's events in the same
order, so every launcher's policy comes to the same decisions.

If the coordinator dies during an exchange, that round may have completed on only some launchers. So
each message also repeats the events of the round before, from which the others catch up.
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
_EXIT_TIMEOUT = 2.0  # seconds to wait for the last exchange
_RENDEZVOUS_TIMEOUT = 300.0


class Contribution(msgspec.Struct, frozen=True):
    """What one launcher adds to the job. Machine 0's id and port become the job's."""

    members: int
    spares: int
    flags: dict[str, float | None]  # the flags on which all launchers must agree
    job_id: str = msgspec.field(default_factory=lambda: secrets.token_hex(4))
    master_port: int = msgspec.field(default_factory=lambda: free_ports(1)[0])


class _RoundMessage(msgspec.Struct, frozen=True):
    """What one launcher sends in a round."""

    machine: int
    round: int
    events: list[Event]
    leaving: bool
    last_round: dict[int, list[Event]]  # by machine, for launchers that missed that round


class LauncherGroup:
    """This launcher's link to the others. Call `rendezvous`, then `start`, then `publish` events.

    `timeout` is how long the launchers wait to meet again after losing the coordinator or each
    other.
    """

    machine: int
    contributions: list[Contribution]
    master_host: str

    def __init__(self, address: str, group: str, timeout: float, elastic: bool) -> None:
        self._address, self._name = address, group
        self._timeout, self._elastic = timeout, elastic
        self._lock = threading.Lock()
        self._pending: list[Event] = []
        self._alone = False  # the exchanges have ended, so events are delivered directly
        self._losses: list[str] = []  # the cause of each regrouping that lost launchers
        self._leaving = threading.Event()
        self._thread: threading.Thread | None = None
        # Under Slurm or Kubernetes, the environment may give this process a rank or other settings.
        # Those are not meant for the launchers' own groups, so `join` must not find them.
        os.environ.update(GANGLINE_RANK="")
        for setting in ("MIN_SIZE", "SPARE", "ROLE", "DEVICES", "GENERATION"):
            os.environ.pop(f"GANGLINE_{setting}", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._leaving.set()
        if self._thread:
            self._thread.join(_EXIT_TIMEOUT)

    def rendezvous(self, contribution: Contribution, size: int) -> None:
        """Returns once the launchers' members add up to `size`."""
        try:
            self._wait_for_launchers(contribution, size)
            self._present = list(range(len(self.contributions)))
            self._group = self._join_event_group(size=len(self._present), rank=self.machine)
        except LaunchError:
            raise
        except (GanglineError, ValueError) as error:  # the latter for a bad GANGLINE_ variable
            raise LaunchError(
                f"the launchers of group {self._name!r} cannot meet: {error}"
            ) from None

    def _wait_for_launchers(self, contribution: Contribution, size: int) -> None:
        timeout = float(os.environ.get("GANGLINE_JOIN_TIMEOUT") or _RENDEZVOUS_TIMEOUT)
        deadline, reported = time.monotonic() + timeout, None
        group = self._join(f"{self._name}.muster", size=size, min_size=1)
        try:
            while True:
                try:
                    self.contributions = _exchange(group, contribution)
                    total = _count(self.contributions, size)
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
        """Returns machine 0's host, which is the coordinator's if it joined over loopback."""
        host = split_address(group.task_infos()[0].address, "address")[0]
        return split_address(self._address, "address")[0] if is_loopback(host) else host

    def _join(self, group: str, **settings: Any) -> "Group":
        from gangline._ops.group import join  # loads numpy, which a lone launcher never needs

        return join(self._address, group=group, role="launcher", transport="tcp", **settings)

    def _join_event_group(self, **settings: int) -> "Group":
        # The name gains -1, -2 and so on after each loss, which keeps a lost launcher out.
        name = f"{self._name}.launchers{-len(self._losses) or ''}"
        return self._join(
            name, job=self.contributions[0].job_id, join_timeout=self._timeout, **settings
        )

    def start(self, deliver: Callable[[Event], None]) -> None:
        self._deliver = deliver
        self._thread = threading.Thread(target=self._run, name="gangline-machines", daemon=True)
        self._thread.start()

    def publish(self, event: Event) -> None:
        """Queues an event for the next round, in which every launcher will deliver it."""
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
                f"{self._address} within {self._timeout:g} s: {error}"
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
                ours = _RoundMessage(
                    self.machine, number, self._pending.copy(), leaving, last_round
                )
            try:
                messages = _exchange(self._group, ours)
            except GroupAborted as error:
                self._reconnect(error)
                continue
            self._report_missing([message.machine for message in messages])
            if (settled := _settle(messages, number)) is not None:
                number, last_round = number + 1, settled
                with self._lock:
                    del self._pending[: len(last_round[self.machine])]
                for event in itertools.chain(*last_round.values()):
                    self._deliver(event)
            in_step = len({message.round for message in messages}) == 1
            if in_step and any(message.leaving for message in messages):
                return

    def _reconnect(self, error: GroupAborted) -> None:
        """Joins anew after the coordinator's restart or, in an elastic job, a machine's loss."""
        if error.reason == "coordinator":
            show("stderr", f"gangline: {error.args[0]}; waiting {self._timeout:g} s for it\n")
            settings = {"size": len(self._present), "rank": self._present.index(self.machine)}
        elif self._elastic and error.rank not in (None, self._group.rank):
            self._losses.append(_lost_launcher(error))
            # The verdict names one launcher, but more may have gone with it.
            settings = {"size": len(self._present) - 1, "min_size": 1}
        else:
            raise error
        self._group.close()
        self._group = self._join_event_group(**settings)
        if error.reason == "coordinator":
            show("stderr", "gangline: the launchers have met again\n")

    def _report_missing(self, present: list[int]) -> None:
        if lost := sorted(set(self._present) - set(present)):
            more = f"; {len(lost)} are gone in all" if len(lost) > 1 else ""
            self.publish(Lost(lost, self._losses[-1] + more))
            show("stderr", f"gangline: {self._losses[-1]}{more}\n")
            self._present = sorted(present)


def _settle(messages: list[_RoundMessage], number: int) -> dict[int, list[Event]] | None:
    """Returns the events of round `number` by machine, or None if others must catch up first."""
    for message in messages:
        if message.round > number:
            return message.last_round
    if any(message.round < number for message in messages):
        return None
    return {message.machine: message.events for message in messages}


def _exchange(group: "Group", value: Any) -> list[Any]:
    values = group.exchange(msgspec.msgpack.encode(value))
    return [msgspec.msgpack.decode(other, type=type(value)) for other in values]


def _count(contributions: list[Contribution], size: int) -> int:
    """Adds up the launchers' members, or raises `LaunchError` if they cannot make one job."""
    for flag in contributions[0].flags:
        if len(values := {contribution.flags.get(flag) for contribution in contributions}) > 1:
            listed = " and ".join(sorted("none" if v is None else f"{v:g}" for v in values))
            raise LaunchError(f"the launchers disagree on {flag}: {listed}. Give all the same")
    counts = [contribution.members for contribution in contributions]
    if sum(counts) > size:
        brought = " + ".join(map(str, counts))
        raise LaunchError(f"the launchers bring {brought} tasks, which is more than --size {size}")
    return sum(counts)


def _lost_launcher(error: GroupAborted) -> str:
    return f"a launcher is lost: among the launchers, {error.args[0]}"
