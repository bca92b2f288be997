"""Verdicts drawn from one beat or one report. `stalls` has those that need the whole group."""

from collections import Counter
from functools import partial

from ..protocol import limits
from ..protocol.codec import ProtocolError
from ..protocol.messages import WANTS_ANY, WANTS_BYTES, WANTS_ROOM, Position, Report
from . import barriers, ending, mailboxes, stalls, wording
from .model import Generation, Progress, Seat
from .world import NO_TIMER, World


def take_beat(world: World, seat: Seat, positions: list[Position]) -> None:
    generation = seat.generation
    earlier = seat.lanes
    seat.lanes = {p.lane: _progress(world, seat, p, earlier.get(p.lane)) for p in positions}
    for lane in earlier.keys() - seat.lanes.keys():
        if generation.leaders.get(lane) is seat:
            del generation.leaders[lane]

    for progress in seat.lanes.values():
        if generation.live and progress.position.digest and not progress.position.messages:
            _compare(world, seat, progress.position)
        if generation.live and generation.leavers:
            _check_leavers(world, seat, progress)
        if generation.live and progress.starved:
            _check_links(world, seat, progress)
        if generation.live and progress.position.state == "running":
            stalls.watch(world, generation)
    if generation.live and seat.accusers:
        accuser, (beats, error) = next(iter(seat.accusers.items()))
        if seat.member.beats >= beats + 2:
            _end_for_link(world, seat, generation.seats[accuser], error)


def _progress(world: World, seat: Seat, position: Position, last: Progress | None) -> Progress:
    seats = seat.generation.seats
    flows = {flow.peer: flow for flow in position.flows}
    if flows and max(flows) >= len(seats):
        raise ProtocolError(f"a beat names rank {max(flows)} in a group of {len(seats)}")
    if len(position.signature) > limits.MAX_TEXT:
        raise ProtocolError(f"a signature is longer than {limits.MAX_TEXT} characters")
    moved = last.moved if last and _mark(last.position) == _mark(position) else world.now

    starved = {}
    for peer, flow in flows.items():
        if position.messages:
            seats[peer].correspondents.add((seat.rank, position.lane))
        receiving = position.state == "running" and flow.wants & (WANTS_BYTES | WANTS_ANY)
        if not receiving or peer == seat.rank:
            continue
        sender = seats[peer].lanes.get(position.lane)
        theirs = sender.flows.get(seat.rank) if sender else None
        if theirs and (theirs.sent > flow.received or theirs.wants & WANTS_ROOM):
            still = last and peer in last.starved and last.flows[peer].received == flow.received
            starved[peer] = last.starved[peer] if last and still else world.now
    return Progress(position, flows, moved, starved)


def _mark(position: Position) -> tuple[int, str, bool, int]:
    """What changes when a call makes progress.

    A thread that begins to wait for an old asynchronous call counts too. It was free until then,
    and may have just sent what its peers' last heartbeats still show them waiting for.
    """
    moved = sum(flow.sent + flow.received for flow in position.flows)
    return position.call, position.state, position.blocking, moved


def _compare(world: World, seat: Seat, position: Position) -> None:
    """Checks a collective against the open barrier and the latest collective of its lane."""
    generation, lane = seat.generation, position.lane
    barrier = generation.barriers.get(lane)
    if barrier and barrier.call.call == position.call:
        barriers.end_as_mismatch(world, barrier, seat, position.call, position.signature)
        return
    leader = generation.leaders.get(lane)
    progress = leader.lanes.get(lane) if leader else None
    latest = progress.position if progress else None
    if not (leader and latest and latest.digest) or latest.call < position.call:
        generation.leaders[lane] = seat
    elif latest.call == position.call and latest.digest != position.digest:
        ours = (seat, position.call, position.signature)
        message = wording.disagreement(lane, ours, (leader, latest.call, latest.signature))
        ending.end(world, generation, "mismatch", None, message)


def _check_leavers(world: World, seat: Seat, progress: Progress) -> None:
    lane = progress.position.lane
    if progress.position.messages:
        if need := mailboxes.need_of_leaver(seat, progress, progress.flows):
            ending.end_for_leaver(world, need.leaver, seat, lane, need.why)
        return
    if ending.end_if_past_leaver(world, seat, lane, progress.position.call):
        return
    stalled = world.now - progress.moved >= seat.member.liveness
    for peer in progress.wanted:
        leaver = seat.generation.seats[peer]
        if leaver.finished is not None and (stalled or lane not in leaver.finished):
            ending.end_for_leaver(world, leaver, seat, lane)
            return


def _check_links(world: World, receiver: Seat, progress: Progress) -> None:
    liveness = receiver.member.liveness
    for peer, since in progress.starved.items():
        sender = receiver.generation.seats[peer]
        # An idle sender beats only four times per liveness, so a later beat cannot be asked for.
        if world.now - since >= liveness and sender.member.heard >= since + liveness / 2:
            error = f"nothing that was sent has arrived for {wording.seconds(liveness)}"
            _end_for_link(world, sender, receiver, error)
            return


def _end_for_link(world: World, peer: Seat, witness: Seat, error: str) -> None:
    """Blames the end that has more bad links, else a newcomer, else the one that did not complain.

    The one blamed may have to sit out, and a newcomer may not yet have the job's state.
    """
    links = set()
    for seat in peer.generation.seats:
        links |= {frozenset((seat.rank, accuser)) for accuser in seat.accusers}
        for progress in seat.lanes.values():
            for sender, since in progress.starved.items():
                if world.now - since >= seat.member.liveness / 2:
                    links.add(frozenset((seat.rank, sender)))
    ends = Counter(rank for link in links for rank in link)
    other, culprit = sorted((witness, peer), key=lambda seat: (ends[seat.rank], seat.newcomer))
    ending.blame(world, culprit, "link", f"lost its link with {wording.who(other)}: {error}")


def take_report(world: World, seat: Seat, report: Report) -> None:
    generation = seat.generation
    message, detail = report.message[: limits.MAX_TEXT], report.detail[: limits.MAX_TEXT]
    named = [report.peer or 0, *(report.members or ()), *(report.awaited or ())]
    if max(named) >= len(generation.seats):
        raise ProtocolError("a report names a rank that is not in the group")

    if report.reason in ("raised", "aborted"):
        ending.blame(world, seat, report.reason, message, detail)
    elif report.reason == "mismatch":
        ending.end(world, generation, "mismatch", None, message, detail)
    elif ending.end_if_past_leaver(world, seat, report.lane, report.call):
        pass
    elif report.reason == "timeout":
        if generation.verdict_timer == NO_TIMER:
            rule = _judge_timeout if report.awaited is None else _judge_message_timeout
            judge = partial(rule, world, seat, report, message)
            generation.verdict_timer = world.at(world.now + 1.5 * generation.beat, judge)
    elif report.peer is None:
        ending.blame(world, seat, "link", f"lost a link: {message}")
    elif (peer := generation.seats[report.peer]).finished is not None:
        ending.end_for_leaver(world, peer, seat, report.lane)
    else:
        # A peer that has died, frozen or raised also breaks its links, and that is the first cause.
        peer.accusers.setdefault(seat.rank, (peer.member.beats, message))


def _judge_timeout(world: World, seat: Seat, report: Report, message: str) -> None:
    generation = seat.generation
    if ending.end_if_past_leaver(world, seat, report.lane, report.call):
        return
    ranks = set(report.members or range(len(generation.seats)))
    late, on_device = stalls.holding_up(generation, report.lane, report.call, ranks)
    late.discard(seat.rank)
    call = wording.call(report.lane, report.call)
    if late:
        cause = f"{wording.seats(generation.seats, late)} did not reach {call}"
    elif on_device:
        cause = f"{wording.seats(generation.seats, on_device)} waited for a device in {call}"
    else:
        cause = f"every member had reached {call}{_quiet(world, generation, ranks)}"
    culprit = barriers.latecomer(generation, late or on_device) if late or on_device else None
    ending.end(world, generation, "timeout", culprit, f"{cause}; rank {seat.rank} {message}")


def _judge_message_timeout(world: World, seat: Seat, report: Report, message: str) -> None:
    generation, awaited = seat.generation, set(report.awaited or ())
    text = f"rank {seat.rank} {message}"
    if awaited:
        text = f"{wording.seats(generation.seats, awaited)} did not make the matching call; {text}"
    others = awaited - {seat.rank}
    culprit = barriers.latecomer(generation, others) if others else None
    ending.end(world, generation, "timeout", culprit, text)


def _quiet(world: World, generation: Generation, ranks: set[int]) -> str:
    """Points at members that may be frozen, although their `liveness` has not run out."""
    cutoff = world.now - 4 * generation.beat
    quiet = [
        seat.rank
        for seat in generation.present()
        if seat.rank in ranks and seat.member.heard < cutoff
    ]
    return f", but {wording.seats(generation.seats, quiet)} went quiet" if quiet else ""
