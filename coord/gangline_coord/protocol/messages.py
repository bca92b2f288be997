"""Every message between a member and the coordinator.

A member holds two WebSocket connections. Each message is one msgpack value in a binary frame:

    control     Hello -> Welcome, then for each generation Join -> Formed ... Ended
    heartbeat   Beat -> `probing.ACK`. A native thread sends these, so the GIL cannot delay them
                `PROBE` -> Beat
                an empty message: the member has lost its control connection

Each communicator (the whole group, or a subgroup) numbers its collectives and barriers from 1. Its
point-to-point messages are reported apart from those, as its *mailbox*. Communicators and mailboxes
have ids, which are `WORLD` for the whole group and otherwise chosen by the members. On the wire the
field for such an id is called `lane`.

Ranks are always those of the whole group. `generation_id` is a random number that names one
generation, and a message about any other generation is ignored.

Released members depend on the names and the order of these fields. A new field goes last, and has a
default.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from . import limits

VERSION = 1  # of this protocol
DATA_VERSION = 4  # of the protocol between members, which the coordinator only compares
DEFAULT_PORT = 29470
CONTROL_PATH = "/v1/member"
HEARTBEAT_PATH = "/v1/pulse"
HEARTBEAT_HEADER = "Gangline-Member"
PROBE = b"?"  # on the heartbeat connection, asks for a Beat at once
WORLD = 0  # the id of the communicator that has every member
WORLD_MAILBOX = 1  # the id of its mailbox

# The bits of `Flow.wants`: what a sleeping call waits for on one link.
WANTS_BYTES = 1  # bytes from this peer
WANTS_ROOM = 2  # room to send to this peer
WANTS_ANY = 4  # bytes from this peer or from another, as `recv_any` does

Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0)]
Line = Annotated[str, Meta(max_length=limits.MAX_LINE)]
Reason = Literal[
    "died",
    "unresponsive",
    "raised",
    "left",
    "aborted",
    "mismatch",
    "timeout",
    "link",
    "resize",
    "coordinator",
]


class Message(Struct, tag=True, frozen=True, omit_defaults=True):
    """A msgpack map whose `type` is the name of the class."""


class Contact(Struct, frozen=True, array_like=True):
    """How peers reach a member's data port."""

    address: str
    port: Count
    machine: str  # equal for members that share a kernel, a network namespace and a `host`
    socket: str  # the abstract Unix socket that takes shared memory; empty for TCP alone
    # From these two, members of one machine work out whether each has a core to spin on.
    cores: bytes = b""  # its CPU affinity, as a mask that begins with core 0
    quotas: tuple[int, ...] = ()  # the inodes of the cgroups whose CPU quotas it is under


class MemberInfo(Struct, frozen=True):
    """What a member tells the others about itself."""

    host: str
    pid: Count
    contact: Contact
    role: str | None = None
    devices: dict[str, list[str]] = {}
    info: bytes = b"\xc0"  # an encoded value, opaque to the coordinator
    label: str | None = None  # what its launcher calls this start of its task
    pid_namespace: Count = 0  # in which `pid` is valid, since containers may share a network


class Flow(Struct, frozen=True, array_like=True):
    """The bytes that have crossed one link. Its handshake counts as one byte each way."""

    peer: Count
    sent: Count
    received: Count
    wants: Count  # the `WANTS_` bits of a sleeping call, any one of which would wake it


# From a member, on the control connection.


class Hello(Message, frozen=True):
    """The first message of a connection. The answer is `Welcome` or `Refused`."""

    version: int
    liveness: Seconds
    inspectable: bool = False  # it answers `Inspect` and `PROBE`
    probing: bool = False  # it follows `probing`, and may replace its heartbeat connection


class Join(Message, frozen=True):
    """Asks for a place in the next generation. If the sender is in a live one, that one ends."""

    group: str
    task: MemberInfo
    timeout: Seconds
    job: str | None = None
    size: Count | None = None  # None: as the other members say, or no upper limit
    min_size: Count | None = None  # None: `size`
    rank: Count | None = None  # binding, unless the group shrinks
    spare: bool = False  # wait, and do not be refused, while the group is full
    generation: Count = 0  # the lowest number that the next generation may have
    previous_rank: Count | None = None  # set by a survivor, for a coordinator that has restarted
    previous_size: Count | None = None  # likewise: how many survivors to expect
    waited: bool = False  # it was waiting for a place when it lost the coordinator
    stood_by: bool = False  # and it had been sent `StandBy`
    data_version: int = 1  # members can link only if theirs are equal
    trace: bool = False  # the coordinator is to keep a timeline of the generation
    tls: bool = False  # it has come by TLS, perhaps through a proxy, and will encrypt its links


class Arrive(Message, frozen=True):
    """Enters a barrier (`value` is None) or an exchange."""

    generation_id: int
    lane: int
    call: Count
    signature: str  # such as "barrier('loaded')"; equal calls have equal signatures
    timeout: Seconds
    value: bytes | None = None
    members: list[Count] | None = None  # a subgroup's ranks, in its own order
    final: bool = False  # the release finishes the job


class Fetch(Message, frozen=True):
    """Asks for `Roster` or `Contacts`, which are answered even after the generation has ended."""

    generation_id: int
    what: Literal["roster", "contacts"]


class Report(Message, frozen=True):
    """Says what went wrong, as this member saw it. The answer is the verdict, `Ended`."""

    generation_id: int
    reason: Literal["raised", "aborted", "mismatch", "timeout", "link"]
    message: str
    detail: str = ""
    peer: Count | None = None  # the other end of a broken link, or of a mismatch
    lane: int = WORLD
    call: Count = 0
    members: list[Count] | None = None  # the communicator's ranks, unless it is `WORLD`
    awaited: list[Count] | None = None  # on a timeout of a message call: whom it waited for


class Leave(Message, frozen=True):
    """Closes in good order. The generation ends only when somebody needs this member again."""

    generation_id: int
    finished: dict[int, Count]  # for each communicator of this member, its last call
    flows: dict[int, list[Flow]] = {}  # for each mailbox, its final byte counts; absent means 0


class Usage(Message, frozen=True):
    """The busy share, 0 to 1, of each of this member's GPUs. Only shown, never acted on."""

    gpus: dict[str, float]


class Thread(Struct, frozen=True, array_like=True):
    """Where one Python thread is. It holds no values of variables."""

    name: Line
    frames: Annotated[tuple[Line, ...], Meta(max_length=limits.MAX_FRAMES)]  # innermost last


class RecentCall(Struct, frozen=True, array_like=True):
    lane: int
    call: Count  # 0 for a message, whose number means nothing to other members
    signature: Line
    site: Line  # the line of the program that made it; may be empty


class Snapshot(Message, frozen=True):
    """Answers an Inspect."""

    threads: Annotated[list[Thread], Meta(max_length=limits.MAX_THREADS)]
    calls: Annotated[list[RecentCall], Meta(max_length=limits.MAX_RECENT_CALLS)]  # oldest first


# From the coordinator.


class Welcome(Message, frozen=True):
    """Answers a Hello."""

    key: str  # goes in `HEARTBEAT_HEADER`, to tie the heartbeat connection to this one
    public: bool = False  # the coordinator listens beyond loopback, so the job may span hosts
    traces_all: bool = False  # it was started with a file for its timeline
    probing: bool = False  # it has understood `Hello.probing`


class Formed(Message, frozen=True):
    """Answers a Join with a place in a new generation."""

    generation_id: int  # 1 to 2**63 - 1
    generation: Count
    secret: bytes  # 16 bytes, by which members know each other when they open a link
    rank: Count
    size: Count
    local_rank: Count
    local_size: Count
    spares: Count
    beat: Seconds  # how often to send a Beat that differs from the last
    resumed: bool  # whether this job has had an earlier generation
    contacts: list[Contact] | None = None  # by rank; members of a large group `Fetch` them
    # The id of the last generation to pass a barrier or an exchange, if this coordinator saw one.
    last_begun: int | None = None
    trace: Seconds = 0  # how often to send the calls that have finished; 0 for never


class Refused(Message, frozen=True):
    """Answers a Hello or Join that cannot succeed, or a message that breaks the protocol."""

    message: str


class StandBy(Message, frozen=True):
    """Tells a joiner that its job is running without it. The Join stays open."""


class Finished(Message, frozen=True):
    """Answers a Join: the job has ended without this member."""


class Release(Message, frozen=True):
    """Answers an Arrive, once every member of the barrier or exchange has sent one."""

    generation_id: int
    lane: int
    call: Count
    spares: Count
    values: list[bytes] | None = None


class Roster(Message, frozen=True):
    """Answers a Fetch with what each member has said about itself, by rank."""

    generation_id: int
    tasks: list[MemberInfo]


class Contacts(Message, frozen=True):
    """Answers a Fetch with each member's data port, by rank."""

    generation_id: int
    contacts: list[Contact]


class Waiting(Message, frozen=True):
    """Says who is missing from a wait that has lasted a minute."""

    message: str


class Inspect(Message, frozen=True):
    """Asks for a `Snapshot`. Only a member that is `inspectable` gets it."""


class Ended(Message, frozen=True):
    """The verdict: why a generation has ended. Every member gets the same."""

    generation_id: int
    reason: Reason
    rank: Count | None
    message: str  # a whole sentence that names the member at fault
    detail: str = ""


# From a member, on the heartbeat connection. These are msgpack arrays, written by native code.


class Position(Struct, frozen=True, array_like=True):
    """How far a member has come in one communicator or mailbox."""

    lane: int
    call: Count  # the last call that it entered
    digest: int  # equal for collectives that agree; 0 for a barrier, an exchange or no call yet
    signature: str  # such as "all_reduce(float32[1000], op=sum)"; may differ where digests agree
    state: Literal["done", "running", "device"]  # "device": in the call, waiting for its GPU
    blocking: bool  # the call holds up the only thread that has made calls on this member
    elapsed_ms: Count  # since it entered the call; 0 when done
    flows: list[Flow]
    messages: bool = False  # a mailbox, whose `call` and `digest` are never compared


class LinkTotals(Struct, frozen=True, array_like=True, gc=False):
    """What the network has delivered to one peer, as the sender's kernel has measured it."""

    peer: Count
    carried: Count  # bytes
    busy_us: Count  # in which bytes were on their way, and the peer had room for more


class Totals(Struct, frozen=True, array_like=True, gc=False):
    """How a member has spent its generation so far. Time in which it was stopped is left out."""

    elapsed_us: Count = 0
    in_calls_us: Count = 0
    waiting_us: Count = 0  # the part of its time in calls that it spent waiting for peers
    calls: Count = 0
    sent: Count = 0  # bytes
    links: Annotated[tuple[LinkTotals, ...], Meta(max_length=limits.MAX_MEASURED_LINKS)] = ()


class TracedCall(Struct, frozen=True, array_like=True, gc=False):
    """A call that has finished. Times are by the monotonic clock of the member's machine."""

    lane: int
    call: Count
    signature: Line
    site: Line
    began_us: Count
    ended_us: Count
    waited_from_us: Count  # with the next: its longest wait for peers
    waited_us: Count
    failed: bool


class Trace(Struct, frozen=True, array_like=True):
    """The calls that have finished since the last heartbeat."""

    calls: list[TracedCall]
    dropped: Count  # how many more there were, which came too fast to be sent
    sent_us: Count  # when this was sent, by the same clock


class Beat(Struct, frozen=True, array_like=True):
    """A heartbeat. docs/protocol.md says how often it is sent."""

    generation_id: int  # 0 between generations
    positions: list[Position]
    totals: Totals | None = None
    extra: bool = False  # sent out of turn, to answer a `PROBE` or to bring a trace
    trace: Trace | None = None


FromMember = Hello | Join | Arrive | Fetch | Report | Leave | Usage | Snapshot
FromCoordinator = (
    Welcome
    | Formed
    | Refused
    | StandBy
    | Finished
    | Release
    | Roster
    | Contacts
    | Waiting
    | Inspect
    | Ended
)

# The names that these had in release 0.1.
PULSE_PATH = HEARTBEAT_PATH
PULSE_HEADER = HEARTBEAT_HEADER
Task = MemberInfo
