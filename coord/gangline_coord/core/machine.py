"""The state machine's entry points. Each takes the time and an event, and returns effects.

This module also watches each member for silence, and forgets members and groups that have gone.
"""

import contextlib
import math
import time
from collections.abc import Callable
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
    Snapshot,
    Usage,
)
from ..protocol.stacks import GroupStacks
from ..protocol.status import JobFailure
from . import (
    admission,
    barriers,
    diagnosis,
    ending,
    forming,
    inspection,
    stragglers,
    suspension,
    wording,
)
from .context import Close, Context, Effect
from .model import Group, Member, Participant, process_id
from .timeline import Timeline

JOIN_WITHIN = 30.0  # seconds that may pass from Hello to the first Join that is accepted
LEAVE_GRACE = 0.5  # seconds to wait for a Leave once the heartbeat connection has closed
KEEP_SILENT_MEMBER = 3600.0  # seconds for which a silent member keeps its connections
KEEP_IDLE_GROUP = 600.0  # seconds for which an unused group stays in the status


class StateMachine:
    """All that the coordinator knows and decides, for any number of groups.

    Members are known by ids that the caller chooses, and events for unknown ids are ignored.
    `public` says that the coordinator listens beyond loopback. `embedded` says that it is stopped
    whenever its job is, so that a group which goes quiet has frozen, and is not suspended.
    `traces_all` keeps a timeline of every group. Only timelines use `wall_clock`.
    """

    def __init__(
        self,
        random: Random,
        public: bool = False,
        *,
        embedded: bool = False,
        traces_all: bool = False,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self.timeline = Timeline(wall_clock, traces_all)
        self._embedded = embedded
        self.members: dict[int, Member] = {}
        self.groups: dict[str, Group] = {}
        self._context = Context(random, public, self.timeline)
        self._holds: dict[str, str] = {}

    def connect(self, now: float, member_id: int, hello: Hello) -> list[Effect]:
        """A new member has opened its control connection."""
        context = self._begin(now)
        member = self.members[member_id] = Member(member_id, hello.liveness, heard=now)
        member.inspectable = hello.inspectable
        if hello.liveness < limits.MIN_LIVENESS:
            self._expel(member, f"`liveness` must be at least {limits.MIN_LIVENESS} s")
        else:
            self._watch(member)
            expel = partial(self._expel, member, f"it joined no group in {JOIN_WITHIN:g} s")
            member.drop_timer = context.at(now + JOIN_WITHIN, expel)
        return context.effects

    def receive(self, now: float, member_id: int, message: FromMember | Beat) -> list[Effect]:
        """A member has sent a message, on either of its connections."""
        context = self._begin(now)
        if member := self.members.get(member_id):
            try:
                self._dispatch(member, message)
            except ProtocolError as error:
                self._expel(member, str(error))
        return context.effects

    def reject(self, now: float, member_id: int, why: str) -> list[Effect]:
        """The member has sent something that could not be read, or has stopped reading."""
        context = self._begin(now)
        if member := self.members.get(member_id):
            self._expel(member, why)
        return context.effects

    def disconnect(self, now: float, member_id: int) -> list[Effect]:
        """A member's control connection has closed."""
        context = self._begin(now)
        if member := self.members.get(member_id):
            self._drop(member)
        return context.effects

    def lose_heartbeat(self, now: float, member_id: int) -> list[Effect]:
        """A member's heartbeat connection has closed. Its Leave may still be on the other one."""
        context = self._begin(now)
        if member := self.members.get(member_id):
            context.cancel(member.drop_timer)
            member.drop_timer = context.at(now + LEAVE_GRACE, partial(self._drop, member))
        return context.effects

    lose_pulse = lose_heartbeat  # its name in release 0.1

    def hold(self, name: str, why: str) -> None:
        """Keeps a group that nobody has joined yet from forming, until it is released."""
        self._holds[name] = why

    def release(self, now: float, name: str, *, settled: bool) -> list[Effect]:
        """Lets a held group form. If it is `settled`, it waits for no more than `min_size`."""
        context, group = self._begin(now), self.groups[name]
        del self._holds[name]
        group.held = None
        if settled:
            group.last_arrival = -math.inf
        forming.consider(context, group)
        return context.effects

    def inspect(
        self, now: float, name: str, rank: int | None, then: Callable[[GroupStacks], None]
    ) -> list[Effect]:
        """Asks a group, or one rank of it, for its stacks. `then` gets them within a second."""
        context = self._begin(now)
        inspection.ask_group(context, self.groups[name], rank, then)
        return context.effects

    def note_job_failure(self, now: float, failure: JobFailure) -> None:
        """Keeps a launcher's report for the status, unless another job has the group by now."""
        self._begin(now)
        with contextlib.suppress(admission.Refusal):  # there is no room for its group
            group = self.groups.get(failure.group) or self._create(failure.group)
            if group.idle or group.job == failure.job:
                group.failure = now, failure
                self._forget_later(group)

    def tick(self, now: float) -> list[Effect]:
        """Time has passed. Timers run only here."""
        context = self._begin(now)
        context.run_timers()
        return context.effects

    @property
    def effects(self) -> list[Effect]:
        """The effects of the last event, for a caller that got an exception in their place."""
        return self._context.effects

    def _begin(self, now: float) -> Context:
        self._context.now = now
        self._context.effects = []
        return self._context

    def _dispatch(self, member: Member, message: FromMember | Beat) -> None:
        context = self._context
        match message:
            case Beat():
                self._take_beat(member, message)
            case Arrive():
                if participant := _live_participant(member, message.generation_id):
                    barriers.arrive(context, participant, message)
            case Report():
                if participant := _live_participant(member, message.generation_id):
                    diagnosis.take_report(context, participant, message)
            case Join():
                self._join(member, message)
            case Fetch():
                if member.participant and member.participant.generation.id == message.generation_id:
                    context.send([member.id], _fetch(member.participant, message))
            case Leave():
                self._leave(member, message)
            case Usage():
                gpus = message.gpus
                if len(gpus) > limits.MAX_DEVICES or any(len(n) > limits.MAX_NAME for n in gpus):
                    raise ProtocolError("a usage report has too many devices, or too long a name")
                member.gpus = {name: share for name, share in gpus.items() if 0 <= share <= 1}
            case Snapshot():
                inspection.take_answer(context, member, message)
            case Hello():
                raise ProtocolError("a member said Hello twice")

    def _take_beat(self, member: Member, beat: Beat) -> None:
        context, place = self._context, member.participant
        member.beats += not beat.extra
        self._hear(member)
        for inquiry in member.inquiries:
            inquiry.heard.add(member)
        # The calls that a verdict has stopped are sent after it, and belong in the timeline too.
        ours = place.generation if place and place.generation.id == beat.generation_id else None
        if beat.trace and place and ours and ours.trace:
            self.timeline.add(ours.trace, place.rank, beat.trace)
        if participant := _live_participant(member, beat.generation_id):
            if beat.totals:
                stragglers.take_totals(context, participant, beat.totals)
            diagnosis.take_beat(context, participant, beat.positions)

    def _join(self, member: Member, join: Join) -> None:
        context = self._context
        if member.joiner and member.joiner.has_asked:
            raise ProtocolError("a member asked to join while it was waiting for a place")
        if member.group and member.group.name != join.group:
            raise ProtocolError("a member asked to join a second group on one connection")
        self._hear(member)
        ending.release_verdict(context, member)
        if participant := member.live_participant:
            ending.blame(context, participant, "resize", "asked for a new generation")
        group = None
        try:
            admission.check_limits(join)
            group = self.groups.get(join.group) or self._create(join.group)
            self._end_suspension(group)
            self._drop_old_connection(group, member, join)
            first = member.join is None
            admission.admit(context, group, member, join)
            if first and member.join:
                context.cancel(member.drop_timer)
                self._hear(member)
        except admission.Refusal as refusal:
            context.send([member.id], Refused(str(refusal)))
            if group:
                group.last_refusal = f"{wording.process(join.task)} was told: {refusal}"
            context.note("refused", group.name if group else None, str(refusal))
        if member.group and (joiner := member.joiner) and not joiner.has_asked:
            # It was awaited and its Join has failed, so the others must stop waiting for it.
            forming.dequeue(context, member.group, joiner)
            forming.consider(context, member.group)

    def _end_suspension(self, group: Group) -> None:
        """Holds a quiet group's silence against it after all, since somebody now wants a place."""
        if suspension.is_suspended(self._context, group):
            group.suspended_from = None
            for member in suspension.members(group):
                if not member.silent:
                    self._context.cancel(member.silence_timer)
                    self._watch(member)

    def _drop_old_connection(self, group: Group, member: Member, join: Join) -> None:
        """Drops the old connections of a process that has reconnected before they timed out."""
        generation, rank = group.generation, join.previous_rank
        if (
            generation
            and rank is not None
            and rank < len(generation.participants)
            and not member.participant
        ):
            participant = generation.participants[rank]
            same = process_id(participant.info) == process_id(join.task) and join.job == group.job
            if same and join.generation > generation.number and participant.finished is None:
                self._drop(participant.member, "lost its connection to the coordinator")

    def _leave(self, member: Member, leave: Leave) -> None:
        context, group = self._context, member.group
        ending.release_verdict(context, member)
        if participant := _live_participant(member, leave.generation_id):
            ending.leave(context, participant, leave)
        elif participant := member.live_participant:  # it gave up waiting, so its job is not done
            ending.blame(context, participant, "left", "left the group before it knew of its rank")
        was_awaited = member.joiner is not None and not member.joiner.has_asked
        self._forget(member)
        if not (group and was_awaited):
            return
        if not (group.generation or group.awaits_survivors or group.joiners.ready_with_rank):
            # Every survivor has given up, and the spares are too few to form a generation alone.
            forming.dismiss_spares(context, group)

    def _expel(self, member: Member, why: str) -> None:
        """Tells a member what it did wrong, and disconnects it."""
        self._context.send([member.id], Refused(f"the coordinator closed the connection: {why}"))
        self._context.note("refused", member.group.name if member.group else None, why)
        self._drop(member, f"was disconnected by the coordinator: {why}")

    def _drop(
        self, member: Member, predicate: str = "died, or lost its connection to the coordinator"
    ) -> None:
        """Forgets a member that did not leave in good order, and ends its generation."""
        ending.release_verdict(self._context, member)
        if participant := member.live_participant:
            ending.blame(self._context, participant, "died", predicate)
        self._forget(member)

    def _forget(self, member: Member) -> None:
        context = self._context
        del self.members[member.id]
        context.cancel(member.silence_timer, member.drop_timer)
        context.effects.append(Close(member.id))
        inspection.take_answer(context, member, None)
        if group := member.group:
            if member.joiner:
                forming.dequeue(context, group, member.joiner)
            forming.consider(context, group)
            self._forget_later(group)
        if member.participant and not member.participant.generation.live:
            member.participant = (
                None  # a rank's claim may keep the member alive, but not its generation
            )

    def _hear(self, member: Member) -> None:
        if self._context.now - member.heard > member.liveness / 2:
            member.back_at = self._context.now
        if not self._embedded and member.group and (member.live_participant or member.joiner):
            suspension.hear(self._context, member.group, member)
        member.heard = self._context.now
        if member.silent:
            member.silent = False
            self._context.cancel(member.silence_timer)
            self._watch(member)
            if member.group and member.joiner:
                forming.wake(self._context, member.group, member.joiner)

    def _watch(self, member: Member) -> None:
        """Declares the member silent if its `liveness` has run out, or sets a timer for then."""
        context = self._context
        deadline = member.heard + member.liveness
        if context.now < deadline:
            member.silence_timer = context.at(deadline, partial(self._watch, member))
            return
        if member.group and suspension.is_suspended(context, member.group):
            later = context.now + min(suspension.RECHECK, member.liveness / 4)
            member.silence_timer = context.at(later, partial(self._watch, member))
            return
        ending.release_verdict(context, member)
        member.silent = True
        member.silence_timer = context.at(
            context.now + KEEP_SILENT_MEMBER, partial(self._drop, member)
        )
        if participant := member.live_participant:
            silence = wording.seconds(member.liveness)
            predicate = f"has been silent for {silence}: it is frozen, or cut off from the network"
            ending.blame(context, participant, "unresponsive", predicate)
        elif member.group:
            if member.joiner:
                forming.fall_silent(member.group, member.joiner)
            forming.consider(context, member.group)

    def _create(self, name: str) -> Group:
        if len(self.groups) >= limits.MAX_GROUPS:
            unused = next((group for group in self.groups.values() if group.idle), None)
            if unused is None:
                raise admission.Refusal(
                    f"the coordinator serves {limits.MAX_GROUPS} groups, which is its limit"
                )
            self._expire(unused)
        group = self.groups[name] = Group(name, held=self._holds.get(name))
        self._forget_later(group)
        return group

    def _forget_later(self, group: Group) -> None:
        context = self._context
        context.cancel(group.forget_timer)
        if self.groups.get(group.name) is group:
            group.forget_timer = context.at(
                context.now + KEEP_IDLE_GROUP, partial(self._expire, group)
            )

    def _expire(self, group: Group) -> None:
        if group.idle:
            del self.groups[group.name]
        self._forget_later(group)


def _live_participant(member: Member, generation_id: int) -> Participant | None:
    participant = member.participant
    return (
        participant
        if participant
        and participant.generation.id == generation_id
        and participant.generation.undecided
        else None
    )


def _fetch(participant: Participant, fetch: Fetch) -> Roster | Contacts:
    """Answers a Fetch. All members get the same object, so that the server encodes it once."""
    generation = participant.generation
    infos = generation.infos
    if fetch.what == "roster":
        generation.roster = generation.roster or Roster(generation.id, infos)
        return generation.roster
    if generation.contacts is None:
        generation.contacts = Contacts(generation.id, [info.contact for info in infos])
    return generation.contacts
