"""The coordinator's state. The other modules of `core` are the rules that change it.

A *member* is one pair of connections. It holds a *ticket* while it waits for a place, and a *seat*
in each generation that it is part of.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..protocol.messages import Arrive, Contacts, Flow, Join, Position, Roster, Task
from .world import NO_TIMER, Timer

HISTORY = 20  # ended generations that a group remembers
REMINDER = 60.0  # seconds between messages that say whom a wait is for

Process = tuple[str, int]  # host and pid


@dataclass(slots=True, eq=False)
class Member:
    id: int
    liveness: float
    heard: float
    silent: bool = False
    beats: int = 0
    group: Group | None = None
    join: Join | None = None  # the last that was accepted
    ticket: Ticket | None = None
    seat: Seat | None = None  # the last, kept after its generation ends
    gpus: dict[str, float] = field(default_factory=dict)
    silence_timer: Timer = NO_TIMER
    drop_timer: Timer = NO_TIMER

    @property
    def live_seat(self) -> Seat | None:
        return self.seat if self.seat and self.seat.generation.live else None


@dataclass(slots=True, eq=False)
class Ticket:
    member: Member
    join: Join
    since: float
    spare: bool  # has no deadline while a generation lives
    least_number: int  # of the generation that it may enter
    previous_rank: int | None  # in the generation that has just ended
    stood_by: bool = False  # has waited beside a live generation of its job
    deadline_timer: Timer = NO_TIMER
    reminder_timer: Timer = NO_TIMER

    @property
    def stand_in(self) -> bool:
        return self.join.spare and self.join.rank is None


@dataclass(slots=True)
class Progress:
    """A member's last word on one lane."""

    position: Position
    flows: dict[int, Flow]  # by peer
    moved: float  # when the call, its state or its byte counts last changed
    starved: dict[int, float]  # by peer: since when its bytes have been wanted and on their way

    @property
    def wanted(self) -> list[int]:
        if self.position.state != "running":
            return []
        return [flow.peer for flow in self.position.flows if flow.wants]


@dataclass(slots=True, eq=False)
class Seat:
    generation: Generation
    rank: int
    member: Member
    task: Task
    newcomer: bool  # it was not in the generation before
    lanes: dict[int, Progress] = field(default_factory=dict)
    finished: dict[int, int] | None = None  # once it has left: its last call in each lane
    final_flows: dict[tuple[int, int], Flow] = field(default_factory=dict)  # by mailbox and peer
    # The rank and mailbox of each position that has had a flow to it, to check when it leaves.
    correspondents: set[tuple[int, int]] = field(default_factory=set)
    accusers: dict[int, tuple[int, str]] = field(default_factory=dict)  # rank: (beats then, error)
    reminded: float = 0.0


@dataclass(slots=True, eq=False)
class Barrier:
    """A barrier or an exchange that some members have reached."""

    call: Arrive  # as the first to arrive made it
    ranks: Sequence[int]
    missing: set[int]
    arrived: dict[int, float] = field(default_factory=dict)  # rank: when, in order of arrival
    values: dict[int, bytes] = field(default_factory=dict)
    value_bytes: int = 0
    deadline: float = float("inf")
    deadline_timer: Timer = NO_TIMER
    reminder_timer: Timer = NO_TIMER


@dataclass(slots=True, eq=False)
class Generation:
    group: Group
    id: int
    number: int
    formed: float
    beat: float
    tasks: list[Task]  # by rank; unlike the seats, they are kept after it ends
    seats: list[Seat] = field(default_factory=list)
    live: bool = True
    finished: bool = False  # has passed the job's final barrier
    epoch: int = 0
    barriers: dict[int, Barrier] = field(default_factory=dict)  # by lane
    leaders: dict[int, Seat] = field(default_factory=dict)  # by lane: in the latest collective
    leavers: list[Seat] = field(default_factory=list)
    first_out: dict[int, Seat] = field(default_factory=dict)  # by lane: left after fewest calls
    roster: Roster | None = None
    contacts: Contacts | None = None
    review_timer: Timer = NO_TIMER
    verdict_timer: Timer = NO_TIMER

    def present(self) -> Iterator[Seat]:
        return (seat for seat in self.seats if seat.finished is None)


@dataclass(slots=True)
class Terms:
    """What a group's members have said so far, and each joiner must fit."""

    size: int | None = None
    min_size: int | None = None
    kernels: set[str] = field(default_factory=set)
    loopback: bool = False  # somebody can be reached only from its own machine
    claims: dict[int, Member] = field(default_factory=dict)  # by rank; the member may have gone

    @property
    def least(self) -> int | None:
        return self.min_size or self.size


@dataclass(slots=True, frozen=True)
class Record:
    """An ended generation."""

    generation: int
    job: str | None
    size: int
    epoch: int
    formed: float
    ended: float
    reason: str
    rank: int | None
    culprit: Process | None
    message: str
    detail: str


@dataclass(slots=True, eq=False)
class Group:
    name: str
    job: str | None = None
    terms: Terms = field(default_factory=Terms)
    generation: Generation | None = None  # the live one
    data_version: int = 0  # of its members; means nothing while the group is idle
    next_number: int = 0
    last_size: int | None = None  # of this job's last generation

    waiting: dict[Member, Ticket] = field(default_factory=dict)
    ready: dict[Member, Ticket] = field(default_factory=dict)  # waiting, and not silent
    regulars: set[Member] = field(default_factory=set)  # ready, and no mere stand-in
    returning: set[Member] = field(default_factory=set)  # ready, with a previous rank
    survivors: set[Member] = field(default_factory=set)  # ready, and had been awaited
    awaited: dict[Member, Seat] = field(default_factory=dict)  # survivors on their way
    benched: Member | None = None  # blamed for the link that ended the last generation
    last_arrival: float = 0.0
    reconnecting: bool = False  # its members lost the coordinator, which cannot tell who is left
    settle_timer: Timer = NO_TIMER

    job_finished: bool = False
    departed: set[Process] = field(default_factory=set)  # left the last generation in good order
    last_refusal: str | None = None
    explanation: tuple[float, str] | None = None  # why it has not formed, and when that was so
    history: deque[Record] = field(default_factory=lambda: deque(maxlen=HISTORY))
    forget_timer: Timer = NO_TIMER

    @property
    def idle(self) -> bool:
        return not (self.generation or self.waiting or self.awaited)

    @property
    def candidates(self) -> int:
        """How many are ready to be seated, without the one that is kept out."""
        return len(self.ready) - (self.benched in self.ready)


def process(task: Task) -> Process:
    return task.host, task.pid
