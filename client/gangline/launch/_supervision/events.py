"""The inputs and outputs of the restart policy: events that happen, and actions to take.

Events travel between the launchers of several machines, tagged with the name of their class. That
is why they name a task by its position in `Job.tasks`.
"""

import signal
from dataclasses import dataclass

from msgspec import Struct

from gangline.launch._coordinator.group_view import Verdict
from gangline.launch._job.model import TaskSpec


class Exited(Struct, tag=True, frozen=True):
    """A task's process has ended."""

    task: int
    status: int  # the exit code, or the negative of a signal
    stopped: bool = False  # the launcher had signalled it, or cancelled its start
    ran: float = 0.0  # seconds for which it ran
    at: float = 0.0  # seconds since the job began
    verdict: Verdict | None = None
    stderr: str = ""  # its last lines
    job_finished: bool = False  # the coordinator says that the group's work is done


class Seen(Struct, tag=True, frozen=True):
    """The coordinator shows these tasks of an elastic gang as members, and these as spares."""

    attempt: int
    members: list[int]
    spares: list[int]


class Interrupted(Struct, tag=True, frozen=True):
    """A launcher got SIGINT, SIGTERM or SIGHUP."""

    signal: int


class Broken(Struct, tag=True, frozen=True):
    """The job cannot go on, through no fault of a task."""

    message: str


class Lost(Struct, tag=True, frozen=True):
    """Other launchers are gone, with their tasks."""

    machines: list[int]
    message: str


Event = Exited | Seen | Interrupted | Broken | Lost


@dataclass(frozen=True)
class Start:
    """Start a process for the task, after `delay` seconds."""

    task: TaskSpec
    attempt: int
    delay: float = 0.0
    replacement: bool = False  # joins a gang that is already running


@dataclass(frozen=True)
class Stop:
    """Send the signal after `delay` seconds, and SIGKILL once the grace period is over."""

    task: TaskSpec
    signal: int = signal.SIGTERM
    delay: float = 0.0


Action = Start | Stop
