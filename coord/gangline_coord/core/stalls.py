"""Long waits: who holds them up, and whether they form a cycle that can never end.

While any call runs, the generation is reviewed once per beat. Each member beats about as often, so
the work per beat stays the same at any size.

A call is *stuck* when it has not moved for `liveness` and all the peers that it wants are stuck; a
barrier, when any missing member is. A peer is stuck if its call in that lane is, or if it has none
there and its only thread is in a stuck call elsewhere. A late member is therefore never stuck.

A mailbox depends on the threads of its peers, and never on their mailboxes: a peer may have an
asynchronous receive pending while its thread computes, and then goes on to send.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal

from ..protocol.messages import WANTS_ANY, WORLD, Waiting
from . import ending, mailboxes, wording
from .model import REMINDER, Generation, Progress, Seat
from .world import NO_TIMER, World

# ("call", rank, lane), ("thread", rank, 0) or ("barrier", 0, lane)
Node = tuple[Literal["call", "thread", "barrier"], int, int]


def watch(world: World, generation: Generation) -> None:
    if generation.review_timer == NO_TIMER:
        review = partial(_review, world, generation)
        generation.review_timer = world.at(world.now + generation.beat, review)


def holding_up(
    generation: Generation, lane: int, call: int, ranks: Iterable[int]
) -> tuple[set[int], set[int]]:
    """Of `ranks`, those that have not entered a call, and those that wait in it for a device."""
    late, on_device = set(), set()
    for rank in ranks:
        seat = generation.seats[rank]
        progress = seat.lanes.get(lane)
        reached = progress.position.call if progress else (seat.finished or {}).get(lane, 0)
        if reached < call:
            late.add(rank)
        elif progress and progress.position.state == "device":
            on_device.add(rank)
    return late, on_device


def collectives(generation: Generation) -> dict[tuple[int, int], tuple[list[Seat], set[int]]]:
    """For each running collective, by lane and call: who is in it, and whom they wait for."""
    inside = defaultdict(list)
    known: dict[int, set[int]] = defaultdict(set)  # a lane's members, as far as beats tell
    for seat in generation.present():
        for lane, progress in seat.lanes.items():
            if progress.position.messages:
                continue
            known[lane].update([seat.rank], progress.wanted)
            if progress.position.digest and progress.position.state != "done":
                inside[lane, progress.position.call].append(seat)
    known[WORLD] = set(range(len(generation.seats)))
    return {
        (lane, call): (seats, set.union(*holding_up(generation, lane, call, known[lane])))
        for (lane, call), seats in inside.items()
    }


def message_waits(generation: Generation) -> Iterator[tuple[Seat, Progress]]:
    """Each mailbox with a running call. Unlike a collective, it is a wait of one member alone."""
    for seat in generation.present():
        for progress in seat.lanes.values():
            if progress.position.messages and progress.position.state == "running":
                yield seat, progress


def _review(world: World, generation: Generation) -> None:
    generation.review_timer = NO_TIMER  # the next beat of a running call sets it again
    if cycle := _find_cycle(world, generation):
        waits = (_describe(generation, rank, lane) for rank, lane in cycle)
        message = (
            f"members wait for each other in a cycle: {wording.listing(waits, len(cycle))}. "
            "Every member must make its calls in an order that the others can follow"
        )
        ending.end(world, generation, "mismatch", None, message)
    else:
        _remind(world, generation)


def _remind(world: World, generation: Generation) -> None:
    due = {
        (seat, lane)
        for seat in generation.present()
        for lane, progress in seat.lanes.items()
        if progress.position.digest and progress.position.state != "done"
        if min(progress.position.elapsed_ms / 1000, world.now - seat.reminded) >= REMINDER
    }
    if not due:
        return

    def remind(seat: Seat, lane: int, cause: str) -> None:
        if (seat, lane) in due:
            seat.reminded = world.now
            position = seat.lanes[lane].position
            waited = wording.seconds(position.elapsed_ms // 1000)
            text = f"{position.signature} has waited {waited} for {cause}"
            world.send([seat.member.id], Waiting(text))

    for (lane, _), (seats, late) in collectives(generation).items():
        cause = wording.seats(generation.seats, late) if late else "data, with every member in it"
        for seat in seats:
            remind(seat, lane, cause)
    for seat, progress in message_waits(generation):
        peers = mailboxes.awaited(seat, progress)
        cause = wording.seats(generation.seats, peers) if peers else "data"
        remind(seat, progress.position.lane, cause)


def _find_cycle(world: World, generation: Generation) -> list[tuple[int, int]]:
    """The stuck calls, as (rank, lane). Assumes all that could be, then frees what cannot."""
    needs = _stalled(world, generation)
    support = {node: 1 if node[0] == "call" else len(on) for node, on in needs.items()}
    needed_by = defaultdict(list)
    for node, others in needs.items():
        for other in others:
            needed_by[other].append(node)
    free = [node for node in needed_by if node not in needs]
    while free:
        for node in needed_by[free.pop()]:
            support[node] -= 1
            if support[node] == 0:
                free.append(node)
    stuck = (node for node, count in support.items() if count > 0)
    return sorted((rank, lane) for kind, rank, lane in stuck if kind == "call")


def _stalled(world: World, generation: Generation) -> dict[Node, set[Node]]:
    """What each long wait depends on: all of them for a call, any of them for the other nodes."""

    def peer(rank: int, lane: int) -> Node:
        progress = generation.seats[rank].lanes.get(lane)
        barrier = generation.barriers.get(lane)
        busy = progress and progress.position.state != "done"
        at_barrier = barrier and rank in barrier.arrived
        return ("call", rank, lane) if busy or at_barrier else ("thread", rank, 0)

    def correspondents(progress: Progress) -> Iterator[Node]:
        mailbox = progress.position.lane
        for rank in progress.wanted:
            other = generation.seats[rank]
            theirs = other.lanes.get(mailbox)
            if theirs and theirs.position.state == "device":
                yield "call", rank, mailbox  # which is never stuck
            elif other.finished is None or progress.flows[rank].wants != WANTS_ANY:
                yield "thread", rank, 0

    needs: dict[Node, set[Node]] = {}
    for lane, barrier in generation.barriers.items():
        for rank, since in barrier.arrived.items():
            if world.now - since >= generation.seats[rank].member.liveness:
                needs["call", rank, lane] = {("barrier", 0, lane)}
        needs["barrier", 0, lane] = {peer(rank, lane) for rank in barrier.missing}
    for seat in generation.present():
        for lane, progress in seat.lanes.items():
            call: Node = ("call", seat.rank, lane)
            stalled = seat.member.heard - progress.moved >= seat.member.liveness
            if stalled and not progress.starved and (wanted := progress.wanted):
                if not progress.position.messages:
                    needs[call] = {peer(rank, lane) for rank in wanted}
                elif threads := set(correspondents(progress)):
                    needs[call] = threads
            if call in needs and progress.position.blocking and progress.position.state != "done":
                needs.setdefault(("thread", seat.rank, 0), set()).add(call)
    return needs


def _describe(generation: Generation, rank: int, lane: int) -> str:
    seat = generation.seats[rank]
    barrier = generation.barriers.get(lane)
    if barrier and rank in barrier.arrived:
        peers = sorted(barrier.missing)
        call = f"{barrier.call.signature} ({wording.call(lane, barrier.call.call)})"
    elif (progress := seat.lanes[lane]).position.messages:
        peers, call = mailboxes.awaited(seat, progress), progress.position.signature
    else:
        peers = progress.wanted
        call = f"{progress.position.signature} ({wording.call(lane, progress.position.call)})"
    others = wording.listing((f"rank {peer}" for peer in peers), len(peers))
    return f"{wording.who(seat)} waits for {others} in {call}"
