"""The state machine's entry points. Each takes the time and an event, and returns effects."""

from functools import partial
from random import Random

from ..protocol import limits
from ..protocol.codec import ProtocolError
from ..protocol.messages import (
    Arrive,
    Beat,
    Contacts,
    Fetch,
    FromMember,
    Hello,
    Join,
    Leave,
    Refused,
    Report,
    Roster,
    Usage,
)
from . import admission, barriers, diagnosis, ending, forming, wording
from .model import Group, Member, Seat, process
from .world import Close, Effect, World

JOIN_WITHIN = 30.0  # seconds from Hello to the first Join that is accepted
PULSE_GRACE = 0.5  # for a Leave that is still on its way when the pulse closes
LINGER = 3600.0  # how long a silent member keeps its connections
FORGET = 600.0  # how long an unused group stays in the status


class Coordinator:
    """Members are known by ids that the caller chooses. Events for unknown ids are ignored."""

    def __init__(self, random: Random, public: bool = False) -> None:
        self.members: dict[int, Member] = {}
        self.groups: dict[str, Group] = {}
        self._world = World(random, public)

    def connect(self, now: float, member_id: int, hello: Hello) -> list[Effect]:
        world = self._begin(now)
        member = self.members[member_id] = Member(member_id, hello.liveness, heard=now)
        if hello.liveness < limits.MIN_LIVENESS:
            self._expel(member, f"`liveness` must be at least {limits.MIN_LIVENESS} s")
        else:
            self._watch(member)
            expel = partial(self._expel, member, f"it joined no group in {JOIN_WITHIN:g} s")
            member.drop_timer = world.at(now + JOIN_WITHIN, expel)
        return world.effects

    def receive(self, now: float, member_id: int, message: FromMember | Beat) -> list[Effect]:
        world = self._begin(now)
        if member := self.members.get(member_id):
            try:
                self._dispatch(member, message)
            except ProtocolError as error:
                self._expel(member, str(error))
        return world.effects

    def reject(self, now: float, member_id: int, why: str) -> list[Effect]:
        """The member has sent something that could not be read, or has stopped reading."""
        world = self._begin(now)
        if member := self.members.get(member_id):
            self._expel(member, why)
        return world.effects

    def disconnect(self, now: float, member_id: int) -> list[Effect]:
        world = self._begin(now)
        if member := self.members.get(member_id):
            self._drop(member)
        return world.effects

    def lose_pulse(self, now: float, member_id: int) -> list[Effect]:
        world = self._begin(now)
        if member := self.members.get(member_id):
            world.cancel(member.drop_timer)
            member.drop_timer = world.at(now + PULSE_GRACE, partial(self._drop, member))
        return world.effects

    def tick(self, now: float) -> list[Effect]:
        world = self._begin(now)
        world.run_timers()
        return world.effects

    @property
    def effects(self) -> list[Effect]:
        """Those of the last event, as far as it got."""
        return self._world.effects

    def _begin(self, now: float) -> World:
        self._world.now = now
        self._world.effects = []
        return self._world

    def _dispatch(self, member: Member, message: FromMember | Beat) -> None:
        world = self._world
        match message:
            case Beat():
                member.beats += 1
                self._hear(member)
                if seat := _live_seat(member, message.generation_id):
                    diagnosis.take_beat(world, seat, message.positions)
            case Arrive():
                if seat := _live_seat(member, message.generation_id):
                    barriers.arrive(world, seat, message)
            case Report():
                if seat := _live_seat(member, message.generation_id):
                    diagnosis.take_report(world, seat, message)
            case Join():
                self._join(member, message)
            case Fetch():
                if member.seat and member.seat.generation.id == message.generation_id:
                    world.send([member.id], _fetch(member.seat, message))
            case Leave():
                self._leave(member, message)
            case Usage():
                gpus = message.gpus
                if len(gpus) > limits.MAX_DEVICES or any(len(n) > limits.MAX_NAME for n in gpus):
                    raise ProtocolError("a usage report has too many devices, or too long a name")
                member.gpus = {name: share for name, share in gpus.items() if 0 <= share <= 1}
            case Hello():
                raise ProtocolError("a member said Hello twice")

    def _join(self, member: Member, join: Join) -> None:
        world = self._world
        if member.ticket:
            raise ProtocolError("a member asked to join while it was waiting for a place")
        if member.group and member.group.name != join.group:
            raise ProtocolError("a member asked to join a second group on one connection")
        self._hear(member)
        if seat := member.live_seat:
            ending.blame(world, seat, "resize", "asked for a new generation")
        group = None
        try:
            admission.check_alone(join)
            group = self.groups.get(join.group) or self._create(join.group)
            self._drop_former_self(group, member, join)
            first = member.join is None
            admission.admit(world, group, member, join)
            if first and member.join:
                world.cancel(member.drop_timer)
        except admission.Refusal as refusal:
            world.send([member.id], Refused(str(refusal)))
            if group:
                group.last_refusal = f"{wording.joiner(join.task)} was told: {refusal}"
            world.note("refused", group.name if group else None, str(refusal))
        if member.group and member in member.group.awaited:
            forming.set_aside(member.group, member)
            forming.consider(world, member.group)

    def _drop_former_self(self, group: Group, member: Member, join: Join) -> None:
        """A member may come back on a new connection before its old one is seen to be lost."""
        generation, rank = group.generation, join.previous_rank
        if generation and rank is not None and rank < len(generation.seats) and not member.seat:
            seat = generation.seats[rank]
            same = process(seat.task) == process(join.task) and join.job == group.job
            if same and join.generation > generation.number and seat.finished is None:
                self._drop(seat.member, "lost its connection to the coordinator")

    def _leave(self, member: Member, leave: Leave) -> None:
        world, group = self._world, member.group
        if seat := member.live_seat:
            current = seat.generation.id == leave.generation_id
            ending.leave(world, seat, leave if current else Leave(seat.generation.id, {}))
        survivor = group is not None and member in group.awaited
        self._forget(member)
        if group and survivor and not (group.generation or group.awaited or group.returning):
            forming.dismiss_spares(world, group)  # the job has given up, and they are too few

    def _expel(self, member: Member, why: str) -> None:
        self._world.send([member.id], Refused(f"the coordinator closed the connection: {why}"))
        self._world.note("refused", member.group.name if member.group else None, why)
        self._drop(member, f"was disconnected by the coordinator: {why}")

    def _drop(
        self, member: Member, predicate: str = "died, or lost its connection to the coordinator"
    ) -> None:
        if seat := member.live_seat:
            ending.blame(self._world, seat, "died", predicate)
        self._forget(member)

    def _forget(self, member: Member) -> None:
        world = self._world
        del self.members[member.id]
        world.cancel(member.silence_timer, member.drop_timer)
        world.effects.append(Close(member.id))
        if group := member.group:
            if member.ticket:
                forming.dequeue(world, group, member.ticket)
            forming.set_aside(group, member)
            forming.consider(world, group)
            self._forget_later(group)
        if member.seat and not member.seat.generation.live:
            member.seat = None  # others may still point at this member, but not at its generation

    def _hear(self, member: Member) -> None:
        member.heard = self._world.now
        if member.silent:
            member.silent = False
            self._world.cancel(member.silence_timer)
            self._watch(member)
            if member.group and member.ticket:
                forming.make_ready(self._world, member.group, member.ticket)

    def _watch(self, member: Member) -> None:
        """Declares the member silent, or looks again when it next could be."""
        world = self._world
        deadline = member.heard + member.liveness
        if world.now < deadline:
            member.silence_timer = world.at(deadline, partial(self._watch, member))
            return
        member.silent = True
        member.silence_timer = world.at(world.now + LINGER, partial(self._drop, member))
        if seat := member.live_seat:
            silence = wording.seconds(member.liveness)
            predicate = f"has been silent for {silence}: it is frozen, or cut off from the network"
            ending.blame(world, seat, "unresponsive", predicate)
        elif member.group:
            forming.set_aside(member.group, member)
            forming.consider(world, member.group)

    def _create(self, name: str) -> Group:
        if len(self.groups) >= limits.MAX_GROUPS:
            unused = next((group for group in self.groups.values() if group.idle), None)
            if unused is None:
                raise admission.Refusal(
                    f"the coordinator serves {limits.MAX_GROUPS} groups, which is its limit"
                )
            self._expire(unused)
        group = self.groups[name] = Group(name)
        self._forget_later(group)
        return group

    def _forget_later(self, group: Group) -> None:
        world = self._world
        world.cancel(group.forget_timer)
        if self.groups.get(group.name) is group:
            group.forget_timer = world.at(world.now + FORGET, partial(self._expire, group))

    def _expire(self, group: Group) -> None:
        if group.idle:
            del self.groups[group.name]
        self._forget_later(group)


def _live_seat(member: Member, generation_id: int) -> Seat | None:
    seat = member.seat
    return seat if seat and seat.generation.id == generation_id and seat.generation.live else None


def _fetch(seat: Seat, fetch: Fetch) -> Roster | Contacts:
    """Every member gets the same object, so that the server need encode it only once."""
    generation = seat.generation
    tasks = generation.tasks
    if fetch.what == "roster":
        generation.roster = generation.roster or Roster(generation.id, tasks)
        return generation.roster
    if generation.contacts is None:
        generation.contacts = Contacts(generation.id, [task.contact for task in tasks])
    return generation.contacts
