"""Barriers and exchanges: the calls that go through the coordinator."""

from functools import partial

from ..protocol import limits
from ..protocol.codec import ProtocolError
from ..protocol.messages import WORLD, Arrive, Release, Waiting
from . import ending, wording
from .model import REMINDER, Barrier, Generation, Seat
from .world import World


def arrive(world: World, seat: Seat, call: Arrive) -> None:
    generation = seat.generation
    if call.value and len(call.value) > limits.MAX_VALUE:
        raise ProtocolError(f"a value has {len(call.value)} bytes; the limit is {limits.MAX_VALUE}")
    barrier = generation.barriers.get(call.lane)
    if barrier is None:
        barrier = _open(world, seat, call)
        if barrier is None:
            return
    elif _shape(call) != _shape(barrier.call):
        end_as_mismatch(world, barrier, seat, call.call, call.signature)
        return
    if seat.rank not in barrier.missing:
        raise ProtocolError("a member arrived twice at one barrier, or at another subgroup's")

    barrier.missing.remove(seat.rank)
    barrier.arrived[seat.rank] = world.now
    if call.value is not None:
        barrier.values[seat.rank] = call.value
        barrier.value_bytes += len(call.value)
    if barrier.value_bytes > limits.MAX_EXCHANGE:
        message = (
            f"the values of {call.signature} add up to more than {limits.MAX_EXCHANGE >> 20} MiB, "
            "which is the limit. Use all_gather for large data"
        )
        ending.end(world, generation, "aborted", None, message)
    elif not barrier.missing:
        _release(world, generation, barrier)
    elif world.now + call.timeout < barrier.deadline:
        barrier.deadline = world.now + call.timeout
        world.cancel(barrier.deadline_timer)
        time_out = partial(_time_out, world, barrier, seat, call.timeout)
        barrier.deadline_timer = world.at(barrier.deadline, time_out)


def end_as_mismatch(world: World, barrier: Barrier, seat: Seat, call: int, signature: str) -> None:
    first = seat.generation.seats[next(iter(barrier.arrived))]
    theirs = (first, barrier.call.call, barrier.call.signature)
    message = wording.disagreement(barrier.call.lane, (seat, call, signature), theirs)
    ending.end(world, seat.generation, "mismatch", None, message)


def _shape(call: Arrive) -> tuple[object, ...]:
    return call.call, call.signature, call.value is None, call.final, call.members


def _open(world: World, seat: Seat, call: Arrive) -> Barrier | None:
    """Starts a barrier, or ends the generation if the barrier can never be passed."""
    generation = seat.generation
    size = len(generation.seats)
    ranks = range(size) if call.members is None else call.members
    missing = set(ranks)
    if len(missing) != len(ranks) or seat.rank not in missing or max(missing) >= size:
        raise ProtocolError("a barrier's members must be distinct ranks, the sender's among them")
    if len(call.signature) > limits.MAX_TEXT:
        raise ProtocolError(f"a signature is longer than {limits.MAX_TEXT} characters")
    if len(generation.barriers) >= limits.MAX_MEMBERS:
        raise ProtocolError(f"more than {limits.MAX_MEMBERS} barriers are open in one group")

    for leaver in generation.leavers:
        if leaver.rank in missing:
            ending.end_for_leaver(world, leaver, seat, call.lane)
            return None
    leader = generation.leaders.get(call.lane)
    if leader and (progress := leader.lanes.get(call.lane)):
        position = progress.position
        if position.digest and position.call == call.call:
            ours, theirs = (
                (seat, call.call, call.signature),
                (leader, call.call, position.signature),
            )
            message = wording.disagreement(call.lane, ours, theirs)
            ending.end(world, generation, "mismatch", None, message)
            return None

    barrier = generation.barriers[call.lane] = Barrier(call, ranks, missing)
    _remind_later(world, generation, barrier)
    return barrier


def _release(world: World, generation: Generation, barrier: Barrier) -> None:
    call = barrier.call
    del generation.barriers[call.lane]
    world.cancel(barrier.deadline_timer, barrier.reminder_timer)
    values = None if call.value is None else [barrier.values[rank] for rank in barrier.ranks]
    release = Release(generation.id, call.lane, call.call, generation.group.candidates, values)
    world.send([generation.seats[rank].member.id for rank in barrier.ranks], release)
    if call.lane == WORLD and call.value is None:
        generation.epoch += 1
    if call.final:
        ending.finish(world, generation)


def _time_out(world: World, barrier: Barrier, seat: Seat, timeout: float) -> None:
    generation, call = seat.generation, barrier.call
    message = (
        f"{wording.seats(generation.seats, barrier.missing)} did not reach {call.signature}, "
        f"{wording.call(call.lane, call.call)}; "
        f"rank {seat.rank} timed out after {wording.seconds(timeout)}"
    )
    ending.end(world, generation, "timeout", latecomer(generation, barrier.missing), message)


def latecomer(generation: Generation, ranks: set[int]) -> Seat:
    """Picks one of several, preferring a member that is present and not held up in another call."""

    def order(seat: Seat) -> tuple[bool, bool, int]:
        held_up = any(lane.position.state == "running" for lane in seat.lanes.values())
        return seat.finished is not None, held_up, seat.rank

    return min((generation.seats[rank] for rank in ranks), key=order)


def _remind_later(world: World, generation: Generation, barrier: Barrier) -> None:
    def remind() -> None:
        waited = wording.seconds(world.now - next(iter(barrier.arrived.values())))
        missing = wording.seats(generation.seats, barrier.missing)
        text = f"{barrier.call.signature} has waited {waited} for {missing}"
        world.send([generation.seats[rank].member.id for rank in barrier.arrived], Waiting(text))
        _remind_later(world, generation, barrier)

    barrier.reminder_timer = world.at(world.now + REMINDER, remind)
