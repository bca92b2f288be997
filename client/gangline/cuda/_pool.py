"""The pinned buffers and streams that calls reuse.

They last as long as the process. Freeing pinned memory waits for every kernel on the GPU, so one
stuck kernel would hold up `close` or `rejoin` for ever.
"""

from collections import defaultdict
from typing import NamedTuple

from gangline._native import CHUNK
from gangline.cuda._gpu import Stream, cupy, popped, runtime

POOLED = 6  # buffers; a call adds one beyond these only if it has no upload to wait for

_PORTABLE = 1  # cudaHostAllocPortable: pinned for every device


class Streams(NamedTuple):
    """Two streams that are not ordered with any other."""

    upload: Stream
    work: Stream  # for everything else


_buffers: list[int] = []  # the addresses of all
_idle_buffers: list[int] = []
_idle_streams: defaultdict[int, list[Streams]] = defaultdict(list)  # by device


def take_buffer(*, must: bool) -> int | None:
    if (idle := popped(_idle_buffers)) or (len(_buffers) >= POOLED and not must):
        return idle
    address: int = runtime.hostAlloc(CHUNK, _PORTABLE)
    _buffers.append(address)
    return address


def give_buffer(address: int) -> None:
    _idle_buffers.append(address)


def take_streams(device: int) -> Streams:
    """`device` must be current."""
    idle = popped(_idle_streams[device])
    return idle or Streams(cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True))


def give_streams(device: int, streams: Streams) -> None:
    _idle_streams[device].append(streams)
