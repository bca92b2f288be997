"""Builds the environment of a task.

A task inherits the launcher's variables. To those are added the settings of `gangline.join`, the
variables that torchrun would set, TensorFlow's TF_CONFIG, and the sizes of the thread pools. A
role's own `env` overrides them all.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass

from gangline._control.settings import Settings, resolve
from gangline.launch._job.model import Job, TaskSpec
from gangline.launch._job.resources import Devices

LATE_VARIABLE = "GANGLINE_LATE"  # names the job to `elastic.run`, if it had begun before the task

_THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
_TENSORFLOW_SERVERS = ("chief", "worker", "ps")
_TENSORFLOW_ROLES = (*_TENSORFLOW_SERVERS, "evaluator")
# An outer torchrun may have set these, and they would mislead a task for which we set none.
_NOT_INHERITED = ("RANK", "ROLE_RANK", "TORCHELASTIC_USE_AGENT_STORE")


@dataclass(frozen=True)
class LaunchContext:
    """What stays fixed for all of one launcher's tasks, through every attempt."""

    address: str  # of the coordinator
    token: str | None
    job_id: str
    master_host: str  # torchrun's MASTER_ADDR
    master_ports: Mapping[str, int]  # torchrun's MASTER_PORT, by group
    server_ports: Mapping[TaskSpec, int]  # for TensorFlow
    devices: Mapping[TaskSpec, Devices]  # has this machine's tasks, and no others
    cores: int  # how many the tasks can keep busy between them
    trace: str | None = None  # the file for the job's timeline

    def attempt_id(self, attempt: int) -> str:
        """Returns the `job` setting of an attempt, which keeps it apart from earlier ones."""
        return f"{self.job_id}-{attempt}"


def inherited_liveness() -> float:
    """Returns the `liveness` of a task whose script does not set one."""
    given = {"GANGLINE_LIVENESS": os.environ.get("GANGLINE_LIVENESS", "")}
    try:
        return resolve("localhost", {}, given).liveness
    except ValueError:  # which the tasks will report
        return Settings().liveness


def tensorflow_servers(job: Job) -> list[TaskSpec]:
    return [task for task in job.tasks if task.role in _TENSORFLOW_SERVERS]


def task_environment(
    inherited: Mapping[str, str],
    job: Job,
    context: LaunchContext,
    task: TaskSpec,
    attempt: int,
    replacement: bool = False,
) -> dict[str, str]:
    own = job.roles[task.role].env
    env = {name: value for name, value in inherited.items() if name not in _NOT_INHERITED}
    env.setdefault("PYTHONUNBUFFERED", "1")
    if "OMP_NUM_THREADS" not in env | own:  # the other pools follow this one when they are unset
        env = dict.fromkeys(_THREAD_POOLS, str(_share_of_cores(context, task))) | env
    if any("gpu" in devices for devices in context.devices.values()):
        env["CUDA_VISIBLE_DEVICES"] = ",".join(context.devices[task].get("gpu", []))
    for name, value in _settings(job, context, task, attempt, replacement).items():
        if value is None:
            env.pop(f"GANGLINE_{name}", None)
        else:
            env[f"GANGLINE_{name}"] = str(value)
    env |= {name: str(value) for name, value in _torchrun(job, context, task, attempt).items()}
    if task.role in _TENSORFLOW_ROLES:
        env["TF_CONFIG"] = _tf_config(context, task)
    return env | own


def _share_of_cores(context: LaunchContext, task: TaskSpec) -> int:
    """Returns the task's number of pinned cores, or else its share of those not pinned.

    Where a CPU quota allows less than the pinned cores, each task gets its part of the quota.
    """
    taken = {core for devices in context.devices.values() for core in devices.get("cpu", [])}
    if pinned := context.devices[task].get("cpu"):
        return max(1, len(pinned) * min(context.cores, len(taken)) // len(taken))
    sharing = sum("cpu" not in devices for devices in context.devices.values())
    return max(1, (context.cores - len(taken)) // sharing)


def _settings(
    job: Job, context: LaunchContext, task: TaskSpec, attempt: int, replacement: bool
) -> dict[str, object]:
    """Returns the GANGLINE_ variables, without that prefix. None removes an inherited one."""
    spare = replacement or task.rank is None
    devices = {kind: ours for kind, ours in context.devices[task].items() if kind != "cpu"}
    return {
        "ADDRESS": context.address,
        "TOKEN": context.token,
        "GROUP": task.group,
        "JOB": context.attempt_id(attempt),
        "GENERATION": attempt,
        "SIZE": job.size(task.group),
        "MIN_SIZE": job.min_size,
        "RANK": "" if spare else task.rank,  # empty, so that the client does not take torchrun's
        "SPARE": 1 if spare else None,
        "ROLE": task.role or None,
        "DEVICES": json.dumps(devices) if devices else None,
        "TRACE": context.trace,
    }


def _torchrun(job: Job, context: LaunchContext, task: TaskSpec, attempt: int) -> dict[str, object]:
    gang = job.gang(task.group)
    local = [other for other in gang if other.machine == task.machine]
    ranks = {} if task.rank is None else {"RANK": task.rank, "ROLE_RANK": task.index}
    limit = job.roles[task.role].restart_limit
    return {
        **ranks,
        "WORLD_SIZE": job.size(task.group),
        "LOCAL_RANK": local.index(task),
        "LOCAL_WORLD_SIZE": sum(other.rank is not None for other in local) or len(local),
        "GROUP_RANK": task.machine,
        "GROUP_WORLD_SIZE": len({other.machine for other in gang}),
        "ROLE_NAME": task.role or "default",
        "ROLE_WORLD_SIZE": sum(o.role == task.role and o.rank is not None for o in gang),
        "MASTER_ADDR": context.master_host,
        "MASTER_PORT": context.master_ports[task.group],
        "TORCHELASTIC_RUN_ID": context.job_id,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        **({} if limit is None else {"TORCHELASTIC_MAX_RESTARTS": limit}),
    }


def _tf_config(context: LaunchContext, task: TaskSpec) -> str:
    cluster: dict[str, list[str]] = {}
    for server, port in context.server_ports.items():
        cluster.setdefault(server.role, []).append(f"127.0.0.1:{port}")
    return json.dumps({"cluster": cluster, "task": {"type": task.role, "index": task.index}})
