"""Whether a member's point-to-point messages depend on a member that has left.

Collectives are numbered alike on every member, so a call past a leaver's last one can never end.
Messages have no such numbers, and a member may still receive what a leaver sent before it left.
These rules therefore compare byte counts: those in the member's last heartbeat against the final
ones in the leaver's `Leave`.

    the member has sent more than the leaver received      a message will never be received
    it waits for room to send to the leaver                nobody will make room
    it waits for the leaver's bytes, and has all of them   no more will come
    it is in `recv_any`, and that holds for every peer     likewise

A heartbeat can be older than the `Leave`, so a wait that it shows may have ended since. In that
case the leaver's count is ahead of the heartbeat's, and no rule applies until the member has made
no progress for `liveness`, counted from the `Leave`.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ..protocol.messages import WANTS_ANY, WANTS_BYTES, WANTS_ROOM, WORLD_MAILBOX, Flow
from .model import Participant, Progress

_HANDSHAKE = 1  # bytes that a link counts in each direction before its first message


class Need(NamedTuple):
    leaver: Participant
    why: str  # completes "rank 1 still needs it"


def need_of_leaver(
    participant: Participant, progress: Progress, peers: Iterable[int]
) -> Need | None:
    """Looks among `peers` for a member that has left and that this mailbox cannot do without."""
    participants, position = participant.generation.participants, progress.position

    def stalled(flow: Flow) -> bool:
        return stalled_since_leave(participant, progress, participants[flow.peer])

    def final(flow: Flow) -> Flow:
        """The leaver's end of a flow."""
        return participants[flow.peer].final_flows.get((position.lane, participant.rank)) or Flow(
            0, 0, 0, 0
        )

    def exhausted(flow: Flow) -> bool:
        theirs = final(flow)
        # With no link yet, the wait may be a sender's, for the handshake.
        ahead = _exceeds(theirs.sent, flow.received) or (
            flow.received == 0 and _exceeds(theirs.received, flow.sent)
        )
        return participants[flow.peer].finished is not None and (stalled(flow) or not ahead)

    waiting = f"in {position.signature}"
    any_source = None
    for peer in peers:
        flow, leaver = progress.flows.get(peer), participants[peer]
        if flow is None or leaver.finished is None:
            continue
        wants = flow.wants if position.state == "running" else 0
        if wants & WANTS_ROOM and (stalled(flow) or not _exceeds(final(flow).received, flow.sent)):
            return Need(leaver, waiting)
        if wants & WANTS_BYTES and exhausted(flow):
            return Need(leaver, waiting)
        # A member keeps the counts of only its latest closed subgroups, so none proves nothing.
        counted = position.lane == WORLD_MAILBOX or final(flow).received
        if counted and _exceeds(flow.sent, final(flow).received):
            return Need(leaver, "to receive a message")
        if wants & WANTS_ANY:
            any_source = leaver
    # A peer that another receive is waiting for shows only that wait, and can still send to both.
    senders = (flow for flow in position.flows if flow.wants & (WANTS_ANY | WANTS_BYTES))
    if any_source and all(map(exhausted, senders)):
        return Need(any_source, f"{waiting}, where no other sender remains")
    return None


def stalled_since_leave(participant: Participant, progress: Progress, leaver: Participant) -> bool:
    """Whether a call has not moved for `liveness` since `leaver` left.

    Waiting before that does not count: a slow member may send its last bytes just as it leaves.
    """
    since = max(progress.moved, leaver.left_at)
    return participant.member.heard - since >= participant.member.liveness


def awaited(participant: Participant, progress: Progress) -> list[int]:
    """The peers that a mailbox waits for, without those that have left."""
    return [
        peer
        for peer in progress.wanted
        if participant.generation.participants[peer].finished is None
    ]


def _exceeds(count: int, other: int) -> bool:
    """Whether one end of a link has counted bytes of a message that the other end has not."""
    return count > max(_HANDSHAKE, other)
