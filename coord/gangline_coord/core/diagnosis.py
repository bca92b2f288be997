"""Draws verdicts from one member's heartbeat or report.

A heartbeat is compared with only a few others, so that its cost does not grow with the group. The
search for cycles, which needs every member's position, is in `stalls`.

A link is *starved* when its receiver waits for bytes that its sender has sent, or is trying to
send. One that stays starved for `liveness`, while both ends are heard, must be dropping packets.
"""

from collections import Counter
from functools import partial

from ..protocol import limits
from ..protocol.codec import ProtocolError
from ..protocol.messages import WANTS_ANY, WANTS_BYTES, WANTS_ROOM, Position, Report
from . import barriers, ending, mailboxes, stalls, wording
from .context import NO_TIMER, Context
from .model import Generation, Participant, Progress


def take_beat(context: Context, participant: Participant, positions: list[Position]) -> None:
    """Replaces a member's positions with those of its heartbeat, and checks each of them."""
    generation = participant.generation
    earlier = participant.progress
    participant.progress = {
        p.lane: _progress(context, participant, p, earlier.get(p.lane)) for p in positions
    }
    for comm in earlier.keys() - participant.progress.keys():
        if generation.furthest.get(comm) is participant:
            del generation.furthest[comm]

    for progress in participant.progress.values():
        if generation.undecided and progress.position.digest and not progress.position.messages:
            _compare(context, participant, progress.position)
        if generation.undecided and generation.leavers:
            _check_leavers(context, participant, progress)
        if generation.undecided and progress.starved:
            _check_links(context, participant, progress)
        if generation.undecided and progress.position.state == "running":
            stalls.watch(context, generation)
    if generation.undecided and participant.link_reports:
        reporter, (beats, error) = next(iter(participant.link_reports.items()))
        # One heartbeat may have been on its way already. Two show that it outlived the link.
        if participant.member.beats >= beats + 2:
            _end_for_link(context, participant, generation.participants[reporter], error)


def _progress(
    context: Context, participant: Participant, position: Position, last: Progress | None
) -> Progress:
    """Validates a position, and works out since when it has not moved or has been starved."""
    participants = participant.generation.participants
    flows = {flow.peer: flow for flow in position.flows}
    if flows and max(flows) >= len(participants):
        raise ProtocolError(f"a beat names rank {max(flows)} in a group of {len(participants)}")
    if len(position.signature) > limits.MAX_TEXT:
        raise ProtocolError(f"a signature is longer than {limits.MAX_TEXT} characters")
    moved = last.moved if last and _mark(last.position) == _mark(position) else context.now

    starved = {}
    for peer, flow in flows.items():
        if position.messages:
            participants[peer].correspondents.add((participant.rank, position.lane))
        receiving = position.state == "running" and flow.wants & (WANTS_BYTES | WANTS_ANY)
        if not receiving or peer == participant.rank:
            continue
        sender = participants[peer].progress.get(position.lane)
        theirs = sender.flows.get(participant.rank) if sender else None
        if theirs and (theirs.sent > flow.received or theirs.wants & WANTS_ROOM):
            still = last and peer in last.starved and last.flows[peer].received == flow.received
            starved[peer] = last.starved[peer] if last and still else context.now
    began = last.began if last and last.position.call == position.call else context.now
    return Progress(position, flows, moved, starved, began)


def _mark(position: Position) -> tuple[int, str, bool, int]:
    """What changes when a call makes progress.

    A thread that begins to wait for an old asynchronous call counts too. It was free until then,
    and may have just sent what its peers' last heartbeats still show them waiting for.
    """
    moved = sum(flow.sent + flow.received for flow in position.flows)
    return position.call, position.state, position.blocking, moved


def _compare(context: Context, participant: Participant, position: Position) -> None:
    """Checks a collective against its communicator's open barrier and latest collective."""
    generation, comm = participant.generation, position.lane
    barrier = generation.barriers.get(comm)
    if barrier and barrier.call.call == position.call:
        barriers.end_as_mismatch(context, barrier, participant, position.call, position.signature)
        return
    furthest = generation.furthest.get(comm)
    progress = furthest.progress.get(comm) if furthest else None
    latest = progress.position if progress else None
    if not (furthest and latest and latest.digest) or latest.call < position.call:
        generation.furthest[comm] = participant
    elif latest.call == position.call and latest.digest != position.digest:
        ours = (participant, position.call, position.signature)
        message = wording.disagreement(comm, ours, (furthest, latest.call, latest.signature))
        ending.end_as_mismatch(context, generation, message, [participant.rank, furthest.rank])


def _check_leavers(context: Context, participant: Participant, progress: Progress) -> None:
    """Ends the generation if this position needs a member that has left."""
    comm = progress.position.lane
    if progress.position.messages:
        if need := mailboxes.need_of_leaver(participant, progress, progress.flows):
            ending.end_for_leaver(context, need.leaver, participant, comm, need.why)
        return
    if ending.end_if_past_leaver(context, participant, comm, progress.position.call):
        return
    for peer in progress.wanted:
        leaver = participant.generation.participants[peer]
        stalled = mailboxes.stalled_since_leave(participant, progress, leaver)
        if leaver.finished is not None and (stalled or comm not in leaver.finished):
            ending.end_for_leaver(context, leaver, participant, comm)
            return


def _check_links(context: Context, receiver: Participant, progress: Progress) -> None:
    """Ends the generation if a link has been starved for `liveness`, and its sender is alive."""
    liveness = receiver.member.liveness
    for peer, since in progress.starved.items():
        sender = receiver.generation.participants[peer]
        # After an outage of either host, TCP may stay quiet for as long again before it resends.
        since = max(since, sender.member.back_at, receiver.member.back_at)
        # The sender must have been heard during the wait, or it may be frozen. Halfway through is
        # enough, since an idle member sends only four heartbeats in each `liveness`.
        if context.now - since >= liveness and sender.member.heard >= since + liveness / 2:
            error = f"nothing that was sent has arrived for {wording.seconds(liveness)}"
            _end_for_link(context, sender, receiver, error)
            return


def _end_for_link(context: Context, peer: Participant, reporter: Participant, error: str) -> None:
    """Ends the generation for a broken link, and blames one of its two ends.

    The member that is blamed may be left out of the next generation. So the choice is the end with
    more bad links; or else one that may lack the job's state, or a newcomer; or else `peer`.
    """
    links = set()
    for participant in peer.generation.participants:
        links |= {frozenset((participant.rank, reporter)) for reporter in participant.link_reports}
        for progress in participant.progress.values():
            for sender, since in progress.starved.items():
                if context.now - since >= participant.member.liveness / 2:
                    links.add(frozenset((participant.rank, sender)))
    ends = Counter(rank for link in links for rank in link)
    other, culprit = sorted(
        (reporter, peer), key=lambda end: (ends[end.rank], end.may_lack_state, end.newcomer)
    )
    ending.blame(context, culprit, "link", f"lost its link with {wording.who(other)}: {error}")


def take_report(context: Context, participant: Participant, report: Report) -> None:
    """Turns what one member saw into a verdict, or waits for evidence of an earlier cause."""
    generation = participant.generation
    message, detail = report.message[: limits.MAX_TEXT], report.detail[: limits.MAX_TEXT]
    named = [report.peer or 0, *(report.members or ()), *(report.awaited or ())]
    if max(named) >= len(generation.participants):
        raise ProtocolError("a report names a rank that is not in the group")

    if report.reason in ("raised", "aborted"):
        ending.blame(context, participant, report.reason, message, detail)
    elif report.reason == "mismatch":
        ranks = [participant.rank, participant.rank if report.peer is None else report.peer]
        ending.end_as_mismatch(context, generation, message, ranks)
    elif ending.end_if_past_leaver(context, participant, report.lane, report.call):
        pass
    elif report.reason == "timeout":
        if generation.verdict_timer == NO_TIMER:  # waits for a fresh heartbeat from everybody
            rule = _judge_timeout if report.awaited is None else _judge_message_timeout
            judge = partial(rule, context, participant, report, message)
            generation.verdict_timer = context.at(context.now + 1.5 * generation.beat, judge)
    elif report.peer is None:
        ending.blame(context, participant, "link", f"lost a link: {message}")
    elif (peer := generation.participants[report.peer]).finished is not None:
        ending.end_for_leaver(context, peer, participant, report.lane)
    else:
        # A peer that has died, frozen or raised also breaks its links, and that is the first cause.
        peer.link_reports.setdefault(participant.rank, (peer.member.beats, message))


def _judge_timeout(
    context: Context, participant: Participant, report: Report, message: str
) -> None:
    """Ends the generation for a collective that timed out, and names who held it up."""
    generation = participant.generation
    if ending.end_if_past_leaver(context, participant, report.lane, report.call):
        return
    ranks = set(report.members or range(len(generation.participants)))
    late, on_device = stalls.holding_up(generation, report.lane, report.call, ranks)
    late.discard(participant.rank)
    call = wording.call(report.lane, report.call)
    if late:
        cause = f"{wording.ranks(generation, late)} did not reach {call}"
    elif on_device:
        cause = f"{wording.ranks(generation, on_device)} waited for a device in {call}"
    else:
        cause = f"every member had reached {call}{_quiet(context, generation, ranks)}"
    culprit = barriers.latecomer(generation, late or on_device) if late or on_device else None
    text = f"{cause}; rank {participant.rank} {message}"
    ending.end_as_timeout(context, generation, culprit, text, late or on_device)


def _judge_message_timeout(
    context: Context, participant: Participant, report: Report, message: str
) -> None:
    """Ends the generation for a message call that timed out, and names whom it waited for."""
    generation, awaited = participant.generation, set(report.awaited or ())
    text = f"rank {participant.rank} {message}"
    if awaited:
        text = f"{wording.ranks(generation, awaited)} did not make the matching call; {text}"
    others = awaited - {participant.rank}
    culprit = barriers.latecomer(generation, others) if others else None
    ending.end_as_timeout(context, generation, culprit, text, others)


def _quiet(context: Context, generation: Generation, ranks: set[int]) -> str:
    """A clause that names members which may be frozen, though their `liveness` has not run out."""
    cutoff = context.now - 4 * generation.beat
    quiet = [
        participant.rank
        for participant in generation.present()
        if participant.rank in ranks and participant.member.heard < cutoff
    ]
    return f", but {wording.ranks(generation, quiet)} went quiet" if quiet else ""
