"""What happens to a job, and what the launcher does about it.

Events name a task by its position in `Job.tasks`, since they travel between launchers.
"""

import signal
from dataclasses import dataclass

from msgspec import Struct

from gangline.launch._coordinator.group_view import Verdict
from gangline.launch._job.model import Task


class Exited(Struct, tag=True, frozen=True):
    task: int
    status: int  # the exit code, or the negative of a signal
    stopped: bool = False  # the launcher had signalled it, or called its start off
    ran: float = 0.0  # seconds
    at: float = 0.0  # seconds since the job began
    verdict: Verdict | None = None
    stderr: str = ""  # its last lines
    job_finished: bool = False  # the coordinator says that the group's work is done


class Seen(Struct, tag=True, frozen=True):
    """Where the coordinator has the processes of an elastic gang."""

    attempt: int
    members: list[int]
    spares: list[int]


class Interrupted(Struct, tag=True, frozen=True):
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
    task: Task
    attempt: int
    delay: float = 0.0
    replacement: bool = False  # joins a gang that is already running


@dataclass(frozen=True)
class Stop:
    """Sends the signal, and SIGKILL once the grace period is over."""

    task: Task
    signal: int = signal.SIGTERM
    delay: float = 0.0


Action = Start | Stop
