"""Starts gangs of processes: sets of tasks that start, stop and restart together.

`run` calls a function in a gang on this machine. The other names are for writing a runner on
another platform, as the Spark and Ray modules do: call `check_arguments` and `run_attempts` in the
driver, and `run_task` in each task.

The private packages are listed here from the top down. Each imports only from those below it.

    _runners        `gangline run`, `gangline.run`, and the parts for other platforms
    _supervision    follows the tasks, and decides what to restart and when the job has ended
    _job            roles and tasks, job files, devices, and each task's environment
    _coordinator    starts a coordinator, and reads its status
    _process        child processes that leave nothing behind, and their output

None of them imports numpy when it is loaded, because every task would have to wait for that.
"""

from gangline.launch._coordinator.embedded import Coordinator
from gangline.launch._runners.attempts import check_arguments, run_attempts
from gangline.launch._runners.function import run
from gangline.launch._runners.task import Outcome, run_task

__all__ = ["Coordinator", "Outcome", "check_arguments", "run", "run_attempts", "run_task"]
