"""The C++ engine. Methods that wait release the GIL."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

CHUNK: int  # the bytes of an array that an algorithm works on at a time
WINDOW: int  # the bytes of an array that fit in a GPU's window
WINDOW_HANDLE: int  # the bytes that describe a window to another member
MERGE_SOURCE: str  # native/reduce/merge.cu, after the header that it needs
DTYPES: list[str]
ALGORITHMS: list[str]
MOST_STREAMS: int

# The kinds of call.
CONTROL: int
ALL_REDUCE: int
REDUCE: int
BROADCAST: int
ALL_GATHER: int
GATHER: int
SCATTER: int
REDUCE_SCATTER: int
ALL_TO_ALL: int
SYNC: int
EMPTY: int
SEND: int
RECV: int
RECV_ANY: int
SENDRECV: int

def force_algorithm(name: str) -> None:
    """For tests: makes every call that has this algorithm use it. "" goes back to the table."""

def use_windows_from(size: int) -> int:
    """For tests and the benchmark: sets the least all-reduce that uses CUDA IPC, and returns the
    earlier one. Every member must have the same."""

def log_calls(on: bool) -> None:
    """For a benchmark: turns the record of calls and their times off, or on again."""

def shared_bytes(size: int) -> Any:
    """Returns a numpy array of bytes that this host's members can map, or None if it cannot."""

class Fault(Exception):
    """Why a call stopped, as this member saw it.

    Its args are the reason (link, mismatch, closed, timeout, aborted or ended), a message, and
    then the `peer`, `lane`, `call`, `members` and `awaited` of the protocol's `Report`.
    """

class Communicator:
    """The queues of one group or subgroup. A subgroup closes when this is freed."""

    def __init__(
        self,
        generation: Generation,
        id: int,
        members: Sequence[int],
        completions: Completions,
        hooks: object,
    ) -> None: ...
    def run(self, kind: int, x: Any, out: Any, timeout: Any, /, *options: Any) -> Any:
        """Makes a call on this thread, and returns its result.

        A collective's options are `op`, `root` and `compress`, as far as it has them. A message's
        are `tag`, `dst` and `src`. For CONTROL, `x` is a function that checks the arguments and
        returns the call's body. For EMPTY, that function returns the new array.
        """

    def submit(self, future: Future[Any], /, *call: Any) -> Future[Any]:
        """Starts the call that `run` would make. It sets `future._call`, and returns `future`."""

    def close(self) -> None: ...

class PendingCall:
    def outcome(self) -> Any:
        """Returns what the finished call gives, or raises its error."""

    def note_awaited(self, waiting: bool) -> None:
        """Says whether a thread is blocked on this call, with no timeout."""

    def note_wanted(self) -> None:
        """Says that the program has begun to wait for this call, in whatever way."""

class Completions:
    """The futures of the calls that have finished."""

    @staticmethod
    def make() -> Completions: ...
    def pop(self) -> Any:
        """Waits for the next one. Returns None after `stop`, once no call is left."""

    def stop(self) -> bool:
        """Returns whether every call has finished."""

class Generation:
    @staticmethod
    def alone(call_timeout: float) -> Generation: ...
    @property
    def connected(self) -> bool: ...
    def connect(
        self, peers: Sequence[tuple[str, int, str, int, int]], sharers: int, streams: int
    ) -> None:
        """Each peer is (address, port, Unix socket, host number, machine number)."""

    def throttle(self) -> None:
        """Stops calls from spinning, because a CPU quota is too small for the members under it."""

    def progress(self) -> tuple[dict[int, int], dict[int, list[tuple[int, int, int]]]]:
        """Each communicator's last call, and each mailbox's (peer, bytes sent, bytes received)."""

    def recent_calls(self) -> list[tuple[int, int, str, str]]:
        """The fields of the protocol's `RecentCall` for the last few calls, oldest first."""

    def end(self) -> None: ...
    def close(self) -> None: ...

class HeartbeatStatus:
    """`Heartbeat::Status` in native/member/heartbeat.hpp."""

    connected: bool
    trace_pending: bool
    silence: float
    trouble: bytes

class Endpoint:
    """The threads that answer the data ports and send heartbeats.

    It copies the listeners, and keeps `control` from forked children. The next five arguments are
    the heartbeats' `Route`, as in native/transport/websocket.hpp. With a certificate, links speak
    TLS too, and `RuntimeError` is raised if OpenSSL is missing.
    """

    def __init__(
        self,
        listeners: Sequence[int],
        control: int,
        address: str,
        port: int,
        request: str,
        certificate: bytes,
        name: str,
        liveness: float,
        timeout: float,
    ) -> None: ...
    def begin(
        self, id: int, secret: bytes, rank: int, beat: float, call_timeout: float, trace: float
    ) -> Generation: ...
    def forget(self) -> None: ...
    def flush_trace(self) -> None: ...
    def give_up(self) -> None: ...
    @property
    def heartbeat(self) -> HeartbeatStatus: ...
    def close(self) -> None: ...
