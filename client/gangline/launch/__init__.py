"""Starting gangs of processes.

`run` calls a function on this machine. The rest is for writing a runner on another platform, as
the Spark and Ray modules do: `check_arguments` and `run_attempts` in the driver, and `run_task` in
each task.
"""

from gangline.launch._coordinator.embedded import Coordinator
from gangline.launch._runners.attempts import check_arguments, run_attempts
from gangline.launch._runners.function import run
from gangline.launch._runners.task import Outcome, run_task

__all__ = ["Coordinator", "Outcome", "check_arguments", "run", "run_attempts", "run_task"]
