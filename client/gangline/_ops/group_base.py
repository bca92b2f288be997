"""What the blocking and the asyncio `Group` have in common: everything that does not wait."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from gangline._control import codec
from gangline._control.errors import JoinError
from gangline._control.membership import Membership
from gangline._control.session import Session
from gangline._ops import collectives
from gangline._ops.communicator import Communicator
from gangline_coord.protocol.messages import WORLD

T = TypeVar("T")


@dataclass(frozen=True)
class TaskInfo:
    """One member of a group. `address` is the HOST:PORT of its data port."""

    rank: int
    host: str
    address: str
    pid: int
    role: str | None
    devices: dict[str, list[str]]
    info: Any


class GroupBase:
    def __init__(
        self, session: Session, lane: Communicator, local_rank: int, local_size: int
    ) -> None:
        """Not for users: call `join`."""
        self._session = session
        self._lane = lane
        self._membership = lane.membership
        self._local = (local_rank, local_size)
        self._reduce_plainly = lane.engine.reduce_plainly

    @classmethod
    def _whole(cls, session: Session, membership: Membership) -> Self:
        session.release_previous()
        formed = membership.formed
        lane = Communicator(membership, WORLD, range(formed.size))
        return cls(session, lane, formed.local_rank, formed.local_size)

    def _part(self, found: tuple[Communicator, list[str]] | None) -> Self | None:
        if found is None:
            return None
        lane, hosts = found
        here = hosts[lane.seat]
        return type(self)(self._session, lane, hosts[: lane.seat].count(here), hosts.count(here))

    @property
    def rank(self) -> int:
        return self._lane.seat

    @property
    def size(self) -> int:
        return self._lane.size

    @property
    def local_rank(self) -> int:
        """This member's index among those on its host."""
        return self._local[0]

    @property
    def local_size(self) -> int:
        return self._local[1]

    @property
    def generation(self) -> int:
        return self._membership.formed.generation

    @property
    def epoch(self) -> int:
        """How many barriers this group has passed."""
        return self._lane.barriers

    @property
    def devices(self) -> dict[str, list[str]]:
        """What this member was given, by kind, such as {"gpu": ["0"]}."""
        return {kind: list(names) for kind, names in self._membership.settings.devices.items()}

    @property
    def spares(self) -> int:
        """How many members waited for a place at the last barrier, exchange or split."""
        return self._lane.spares

    def abort(self, message: str = "no reason given") -> None:
        """Ends the generation. Every member's current or next call raises `GroupAborted`."""
        self._membership.abort(str(message))

    def all_reduce_async(
        self,
        x: T,
        op: str = "sum",
        *,
        out: Any = None,
        compress: str | None = None,
        timeout: float | None = None,
    ) -> Future[T]:
        """Starts `all_reduce` in the background. Leave the arrays alone until it is done."""
        plain = out is None and compress is None and timeout is None
        return (plain and self._lane.post_plainly(x, op)) or self._lane.submit(
            timeout, collectives.all_reduce, x, op, out, compress
        )

    def __repr__(self) -> str:
        name = self._membership.settings.group
        return f"<Group {name!r}: rank {self.rank} of {self.size}, generation {self.generation}>"

    def _task_infos(self) -> list[TaskInfo]:
        tasks = self._membership.tasks()
        infos = []
        for rank, task in enumerate(tasks[member] for member in self._lane.members):
            host, port = task.contact.address, task.contact.port
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            info = codec.decode(task.info)
            infos.append(
                TaskInfo(rank, task.host, address, task.pid, task.role, task.devices, info)
            )
        return infos

    def _pair(self, peer: int, *, sending: bool) -> Communicator:
        peer = collectives.check_rank(self._lane, peer, "dst" if sending else "src")
        if peer == self.rank:
            raise ValueError(f"rank {peer} cannot send to itself")
        return self._lane.pair(self.rank, peer) if sending else self._lane.pair(peer, self.rank)

    @property
    def _owns_session(self) -> bool:
        return self._lane.engine.id == WORLD

    def _ask_to_rejoin(self) -> Future[Membership]:
        if not self._owns_session:
            raise JoinError("a subgroup cannot rejoin; rejoin its parent and split that again")
        if self._session.membership is not self._membership:
            raise JoinError("this group has already rejoined; use the one that rejoin() returned")
        return self._session.join()

    def _close(self, error: BaseException | None = None) -> None:
        """Leaves, as the cause of the generation's end if `error` is a failure."""
        exits_well = isinstance(error, SystemExit) and not error.code
        if error is not None and not exits_well and not isinstance(error, GeneratorExit):
            # After `rejoin`, the `with` block of the first group stands for the latest.
            latest = self._session.membership if self._owns_session else None
            (latest or self._membership).raised(error)
        if self._owns_session:
            self._session.close()
