"""How a generation ends: by one verdict for all, or by every member leaving in good order."""

from functools import partial

from ..protocol.messages import WORLD, Ended, Leave, Reason
from . import admission, forming, mailboxes, wording
from .model import Generation, Group, Record, Seat, process
from .world import World

# The member named for one of these is in good health, so it is awaited like any survivor.
_STILL_SOUND = ("raised", "aborted", "resize")


def end(
    world: World,
    generation: Generation,
    reason: Reason,
    culprit: Seat | None,
    message: str,
    detail: str = "",
) -> None:
    group = generation.group
    present = list(generation.present())
    verdict = Ended(generation.id, reason, culprit.rank if culprit else None, message, detail)
    world.send([seat.member.id for seat in present], verdict)
    _retire(world, generation, reason, culprit, message, detail)
    group.benched = culprit.member if culprit and reason == "link" else None
    if generation.finished:
        _end_run(group)
    else:
        group.awaited = {
            seat.member: seat for seat in present if seat is not culprit or reason in _STILL_SOUND
        }
    forming.consider(world, group)


def blame(world: World, seat: Seat, reason: Reason, predicate: str, detail: str = "") -> None:
    end(world, seat.generation, reason, seat, f"{wording.who(seat)} {predicate}", detail)


def finish(world: World, generation: Generation) -> None:
    """Marks the job as done, so that nobody waits for a place in it."""
    generation.finished = generation.group.job_finished = True
    forming.dismiss_spares(world, generation.group)


def leave(world: World, seat: Seat, message: Leave) -> None:
    """Lets a member go. The others carry on until one of them needs it."""
    generation = seat.generation
    group = generation.group
    seat.finished = {WORLD: 0} | message.finished
    seat.final_flows = {
        (mailbox, flow.peer): flow for mailbox, flows in message.flows.items() for flow in flows
    }
    seat.lanes = {}
    generation.leavers.append(seat)
    group.departed.add(process(seat.task))
    if len(generation.leavers) == len(generation.seats):
        _close(world, generation)
        return

    for lane, last_call in seat.finished.items():
        earlier = generation.first_out.get(lane)
        if earlier is None or last_call < _last_call(earlier, lane):
            generation.first_out[lane] = seat
        leader = generation.leaders.get(lane)
        progress = leader.lanes.get(lane) if leader else None
        if leader and progress and end_if_past_leaver(world, leader, lane, progress.position.call):
            return
    for lane, barrier in generation.barriers.items():
        if seat.rank in barrier.missing or seat.rank in barrier.arrived:
            end_for_leaver(world, seat, generation.seats[next(iter(barrier.arrived))], lane)
            return
    for rank, mailbox in sorted(seat.correspondents):
        other = generation.seats[rank]
        progress = other.lanes.get(mailbox)
        if progress and (need := mailboxes.need_of_leaver(other, progress, [seat.rank])):
            end_for_leaver(world, need.leaver, other, mailbox, need.why)
            return
    if seat.accusers:
        end_for_leaver(world, seat, generation.seats[next(iter(seat.accusers))], WORLD)


def end_if_past_leaver(world: World, seat: Seat, lane: int, call: int) -> bool:
    """Ends the generation if `seat` is in a call that a member left without making."""
    leaver = seat.generation.first_out.get(lane)
    if leaver is None or call <= _last_call(leaver, lane):
        return False
    end_for_leaver(world, leaver, seat, lane)
    return True


def end_for_leaver(world: World, leaver: Seat, needy: Seat, lane: int, why: str = "") -> None:
    if lane not in (leaver.finished or ()):
        lane = WORLD
    last_call = _last_call(leaver, lane)
    when = f"after {wording.call(lane, last_call)}" if last_call else "before its first call"
    predicate = f"left the group {when}, and rank {needy.rank} still needs it {why}"
    blame(world, leaver, "left", predicate.rstrip())


def _last_call(leaver: Seat, lane: int) -> int:
    assert leaver.finished is not None
    return leaver.finished[lane]


def _close(world: World, generation: Generation) -> None:
    group = generation.group
    _retire(world, generation, "closed", None, "every member left in good order", "")
    forming.dismiss_spares(world, group)
    _end_run(group)
    forming.consider(world, group)


def _end_run(group: Group) -> None:
    """Leaves nothing for the next generation to resume."""
    job_finished = group.job_finished
    admission.start_afresh(group, group.job)
    group.job_finished = job_finished


def _retire(
    world: World,
    generation: Generation,
    reason: str,
    culprit: Seat | None,
    message: str,
    detail: str,
) -> None:
    group = generation.group
    group.generation = None
    generation.live = False
    world.cancel(generation.review_timer, generation.verdict_timer)
    for barrier in generation.barriers.values():
        world.cancel(barrier.deadline_timer, barrier.reminder_timer)
    generation.barriers.clear()
    world.at(world.now, partial(_dismantle, generation))  # once this event has no more use for it
    for ticket in group.waiting.values():
        if ticket.spare:
            forming.start_deadline(world, group, ticket)
    record = Record(
        generation=generation.number,
        job=group.job,
        size=len(generation.seats),
        epoch=generation.epoch,
        formed=generation.formed,
        ended=world.now,
        reason=reason,
        rank=culprit.rank if culprit else None,
        culprit=process(culprit.task) if culprit else None,
        message=message,
        detail=detail,
    )
    group.history.append(record)
    world.note(reason, group.name, f"generation {generation.number} ended: {message}")


def _dismantle(generation: Generation) -> None:
    """Breaks its reference cycles, since the server seldom runs the garbage collector."""
    for leaver in generation.leavers:
        leaver.member.seat = None
    for seats in (generation.seats, generation.leavers, generation.leaders, generation.first_out):
        seats.clear()
