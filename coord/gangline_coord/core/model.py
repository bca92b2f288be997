"""The coordinator's state. The other modules of `core` are the rules that change it.

    Member        one connected process, for as long as its connections last
    Joiner        a member's claim to a place in its group's next generation
    Participant   a member's place in one generation: its rank, and how far its calls have come
    Generation    one fixed membership, with ranks from 0
    Group         a name, with the live generation (if any) and the joiners for the next

A communicator is known only by its id, which is called `comm` here and `lane` on the wire.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from ..protocol.messages import (
    Arrive,
    Contacts,
    Flow,
    Join,
    MemberInfo,
    Position,
    RecentCall,
    Roster,
    Thread,
    Totals,
)
from ..protocol.status import JobFailure, Slowdown
from .context import NO_TIMER, Timer
from .timeline import TracedGeneration

HISTORY = 20  # ended generations that a group remembers
REMINDER_INTERVAL = 60.0  # seconds between messages that tell a waiting member who is missing
SAMPLES = 15  # of its members' totals that a generation keeps

Sample = list[Totals]  # by rank
ProcessId = tuple[str, int]  # host and pid


def process_id(info: MemberInfo) -> ProcessId:
    return info.host, info.pid


@dataclass(slots=True, eq=False)
class Member:
    """One process that is connected to the coordinator."""

    id: int
    liveness: float
    heard: float  # the time of its last heartbeat or Join
    silent: bool = False  # it has not been heard for `liveness`
    back_at: float = 0.0  # when it was last heard after a silence of half that
    beats: int = 0  # how many heartbeats it has sent, not counting extra ones
    inspectable: bool = False  # as its Hello said
    inspected: bool = False  # it has been sent an Inspect, and has not answered
    inquiries: list[Inquiry] = field(default_factory=list)  # that wait for that answer
    group: Group | None = None
    join: Join | None = None  # the last that was accepted
    participant: Participant | None = None  # in its last generation, which may have ended
    gpus: dict[str, float] = field(default_factory=dict)
    silence_timer: Timer = NO_TIMER
    drop_timer: Timer = NO_TIMER

    @property
    def live_participant(self) -> Participant | None:
        participant = self.participant
        return participant if participant and participant.generation.live else None

    @property
    def joiner(self) -> Joiner | None:
        return self.group.joiners.get(self) if self.group else None


@dataclass(slots=True, eq=False)
class Inquiry:
    """A question to some members about their stacks and their recent calls."""

    members: list[Member]
    then: Callable[[Inquiry], None]
    pending: set[Member] = field(default_factory=set)  # were asked, and have not answered
    heard: set[Member] = field(default_factory=set)  # have sent a heartbeat since they were asked
    threads: defaultdict[Thread, list[Member]] = field(default_factory=lambda: defaultdict(list))
    calls: dict[Member, list[RecentCall]] = field(default_factory=dict)  # of all that answered
    expired: bool = False
    timer: Timer = NO_TIMER


class JoinState(Enum):
    """Where a joiner stands.

        from                to         when
        (no joiner)         AWAITED    its generation ends, and it is fit to go on
        (no joiner)         READY      its Join is accepted
        AWAITED             SURVIVOR   its Join is accepted
        READY, SURVIVOR     SILENT     it has not been heard for `liveness`
        SILENT              READY      it is heard again
        SURVIVOR            READY      a generation forms without it

    A joiner is removed when it gets a place, when its Join is answered with `Refused` or
    `Finished`, or when it disconnects. An AWAITED one is also removed when it goes silent, when a
    generation forms without it, or when another job takes the group's name.
    """

    AWAITED = auto()  # has not asked to rejoin yet; the next generation waits for it
    SURVIVOR = auto()  # was awaited and has asked; it gets a place ahead of all others
    READY = auto()  # has asked, and can be given a place
    SILENT = auto()  # has asked, but may be frozen, so it is passed over


@dataclass(slots=True, eq=False)
class Joiner:
    """A member that is to be in the next generation. Only `JoinQueue` changes its state."""

    member: Member
    state: JoinState
    join: Join  # while it is AWAITED, the one with which it entered the last generation
    since: float
    previous_rank: int | None  # in the generation that has just ended
    spare: bool = False  # it may wait, with no deadline, while a generation lives
    min_generation: int = 0  # the lowest number of a generation that it may enter
    stood_by: bool = False  # its job has run without it, and it has been sent `StandBy`
    deadline: float = float("inf")
    deadline_timer: Timer = NO_TIMER
    reminder_timer: Timer = NO_TIMER

    @property
    def has_asked(self) -> bool:
        """Whether it has sent a Join that is still to be answered."""
        return self.state is not JoinState.AWAITED

    @property
    def ready(self) -> bool:
        return self.state is JoinState.READY or self.state is JoinState.SURVIVOR

    @property
    def only_spare(self) -> bool:
        """Whether it is a spare with no rank of its own, which should not displace a member."""
        return self.join.spare and self.join.rank is None


class JoinQueue:
    """A group's joiners, in the order in which they last became ready.

    Every event asks whether a generation can form, and a group may have thousands of joiners. The
    queue therefore keeps the counts that answer this, and updates them with each change.
    """

    def __init__(self) -> None:
        self._joiners: dict[Member, Joiner] = {}
        self._by_state = Counter[JoinState]()
        self.ready = 0  # joiners that can be given a place now
        self.ready_with_rank = 0  # those of them that have a previous rank
        self.ready_non_spares = 0  # those of them that are not `only_spare`

    def __len__(self) -> int:
        return len(self._joiners)

    def __iter__(self) -> Iterator[Joiner]:
        """Iterates over a copy, so that the loop may change the queue."""
        return iter(list(self._joiners.values()))

    def get(self, member: Member) -> Joiner | None:
        return self._joiners.get(member)

    def count(self, state: JoinState) -> int:
        return self._by_state[state]

    @property
    def asking(self) -> int:
        """How many have sent a Join that is still to be answered."""
        return len(self) - self.count(JoinState.AWAITED)

    def add(self, joiner: Joiner) -> None:
        assert joiner.member not in self._joiners
        self._joiners[joiner.member] = joiner
        self._tally(joiner, 1)

    def remove(self, joiner: Joiner) -> None:
        del self._joiners[joiner.member]
        self._tally(joiner, -1)

    def move(self, joiner: Joiner, state: JoinState) -> None:
        """Changes a joiner's state. One that becomes ready goes to the back of the queue."""
        was_ready = joiner.ready
        self._tally(joiner, -1)
        joiner.state = state
        self._tally(joiner, 1)
        if joiner.ready and not was_ready:
            self._joiners[joiner.member] = self._joiners.pop(joiner.member)

    def remove_awaited(self) -> None:
        for joiner in self:
            if joiner.state is JoinState.AWAITED:
                self.remove(joiner)

    def forget_previous_ranks(self) -> None:
        for joiner in self:
            joiner.previous_rank = None
        self.ready_with_rank = 0

    def _tally(self, joiner: Joiner, change: int) -> None:
        self._by_state[joiner.state] += change
        if joiner.ready:
            self.ready += change
            self.ready_with_rank += change * (joiner.previous_rank is not None)
            self.ready_non_spares += change * (not joiner.only_spare)


@dataclass(slots=True)
class Progress:
    """What a member's last heartbeat said about one communicator, and since when it holds."""

    position: Position
    flows: dict[int, Flow]  # by peer
    moved: float  # when the call, its state or its byte counts last changed
    starved: dict[int, float]  # by peer: since when it has waited for bytes that the peer has sent
    began: float  # when a heartbeat first showed the call. Its own `elapsed_ms` includes pauses

    @property
    def wanted(self) -> list[int]:
        """The peers that the running call waits for."""
        if self.position.state != "running":
            return []
        return [flow.peer for flow in self.position.flows if flow.wants]


@dataclass(slots=True, eq=False)
class Participant:
    """A member's place in one generation."""

    generation: Generation
    rank: int
    member: Member
    info: MemberInfo
    newcomer: bool  # it was not in the generation before
    latecomer: bool  # it came after the job had begun, and passed no barrier before this generation
    progress: dict[int, Progress] = field(default_factory=dict)  # by communicator
    reminded: float = 0.0  # when it was last told who is missing from a long wait
    totals: Totals = field(default_factory=Totals)  # from its last heartbeat

    # Peers that have reported a broken link to it. By rank: its `beats` then, and the error.
    link_reports: dict[int, tuple[int, str]] = field(default_factory=dict)
    # The rank and mailbox of each position that has had a flow to it, to check when it leaves.
    correspondents: set[tuple[int, int]] = field(default_factory=set)

    # From its `Leave`. `finished` is None for as long as it is present.
    finished: dict[int, int] | None = None  # by communicator: its last call
    left_at: float = 0.0
    final_flows: dict[tuple[int, int], Flow] = field(default_factory=dict)  # by mailbox and peer

    @property
    def may_lack_state(self) -> bool:
        """Whether it may still have to get the job's state. A barrier shows that all have it."""
        return self.latecomer and self.generation.epoch == 0


@dataclass(slots=True, eq=False)
class Barrier:
    """A barrier or an exchange that some members have reached."""

    call: Arrive  # as the first to arrive made it
    ranks: Sequence[int]
    missing: set[int]
    arrived: dict[int, float] = field(default_factory=dict)  # rank: when, in order of arrival
    values: dict[int, bytes] = field(default_factory=dict)
    value_bytes: int = 0
    deadline: float = float("inf")  # the earliest of those that have arrived
    deadline_timer: Timer = NO_TIMER
    reminder_timer: Timer = NO_TIMER


@dataclass(slots=True, eq=False)
class Generation:
    """One fixed membership of a group."""

    group: Group
    id: int
    number: int
    formed: float
    beat: float  # seconds between the heartbeats of a member that is in a call
    infos: list[MemberInfo]  # by rank; unlike the participants, they are kept after it ends
    participants: list[Participant] = field(default_factory=list)  # by rank
    leavers: list[Participant] = field(default_factory=list)
    live: bool = True
    finished: bool = False  # it has passed the job's final barrier
    epoch: int = 0  # how many barriers of the whole group it has passed

    # By communicator. The last two let a heartbeat be checked against one member, not against all.
    barriers: dict[int, Barrier] = field(default_factory=dict)
    furthest: dict[int, Participant] = field(default_factory=dict)  # is in the latest collective
    earliest_leaver: dict[int, Participant] = field(default_factory=dict)  # made the fewest calls

    # A verdict that is decided, and is held back for a moment while members are asked for details.
    held_verdict: Inquiry | None = None

    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=SAMPLES))
    sampled: float = 0.0  # when the last was taken
    throughput: deque[float] = field(default_factory=lambda: deque(maxlen=60))  # at each sample
    # By subject, with the sample from which its cost is counted.
    slowdowns: dict[str, tuple[Slowdown, Sample]] = field(default_factory=dict)
    trace: TracedGeneration | None = None

    roster: Roster | None = None  # this and `contacts` are made when a member first fetches them
    contacts: Contacts | None = None
    review_timer: Timer = NO_TIMER
    verdict_timer: Timer = NO_TIMER

    @property
    def undecided(self) -> bool:
        """Whether it lives, and no verdict on it is being held back."""
        return self.live and not self.held_verdict

    def present(self) -> Iterator[Participant]:
        """The participants that have not left."""
        return (each for each in self.participants if each.finished is None)


@dataclass(slots=True)
class GroupSettings:
    """What a group's members have asked for so far. Each further joiner must agree with it."""

    size: int | None = None
    min_size: int | None = None
    kernels: set[str] = field(default_factory=set)  # of up to two of its machines
    loopback: bool = False  # some member can be reached only from its own machine
    claims: dict[int, Member] = field(default_factory=dict)  # by rank; the member may have gone

    @property
    def needed(self) -> int | None:
        """The fewest members with which a generation can form."""
        return self.min_size or self.size


@dataclass(slots=True, frozen=True)
class EndedGeneration:
    """What the status shows of a generation that has ended."""

    generation: int
    job: str | None
    size: int
    epoch: int
    formed: float
    ended: float
    reason: str
    rank: int | None
    culprit: ProcessId | None
    label: str | None  # the culprit's
    message: str
    detail: str


@dataclass(slots=True, eq=False)
class Group:
    """A name under which one job at a time forms its generations."""

    name: str
    job: str | None = None
    settings: GroupSettings = field(default_factory=GroupSettings)
    data_version: int = 0  # of its members; means nothing while the group is idle
    tls: bool = False  # likewise
    generation: Generation | None = None  # the live one
    next_number: int = 0  # the lowest that the next generation may have

    joiners: JoinQueue = field(default_factory=JoinQueue)
    last_arrival: float = 0.0  # when a joiner last became ready
    reconnecting: bool = False  # its members lost the coordinator, which cannot tell who is left
    held: str | None = None  # why no generation may form, whoever has joined
    settle_timer: Timer = NO_TIMER

    heard: float = 0.0  # when any of its members last was
    suspended_from: float | None = None  # when it counts as suspended, unless one is heard again

    # How the last generation ended.
    last_size: int | None = None  # None if this job has had no generation
    last_begun: int | None = None  # the id of the last generation to pass a barrier or an exchange
    excluded: Member | None = None  # blamed for a link; left out of the next one if enough remain
    departed: set[ProcessId] = field(default_factory=set)  # left it in good order
    job_finished: bool = False

    # For messages and the status.
    labels: list[str] = field(default_factory=list)  # of the latest generation's members
    last_refusal: str | None = None
    explanation: tuple[float, str] | None = None  # when it was worked out why it has not formed
    history: deque[EndedGeneration] = field(default_factory=lambda: deque(maxlen=HISTORY))
    slowdowns: deque[Slowdown] = field(default_factory=lambda: deque(maxlen=HISTORY))
    failure: tuple[float, JobFailure] | None = None  # with the time at which it was reported
    forget_timer: Timer = NO_TIMER

    @property
    def idle(self) -> bool:
        return not (self.generation or self.joiners)

    @property
    def awaits_survivors(self) -> bool:
        return self.joiners.count(JoinState.AWAITED) > 0

    @property
    def spares(self) -> int:
        """How many joiners are ready for a place, not counting the excluded member."""
        excluded = self.joiners.get(self.excluded) if self.excluded else None
        return self.joiners.ready - (excluded is not None and excluded.ready)

    def reset(self, job: str | None) -> None:
        """Forgets earlier generations, so that the next is the first of `job`."""
        self.job = job
        self.job_finished = self.reconnecting = False
        self.next_number = 0
        self.last_size = self.last_begun = self.excluded = self.last_refusal = None
        self.joiners.remove_awaited()
