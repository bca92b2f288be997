"""The variables that tell a task its place: Gangline's, torchrun's, TensorFlow's, thread pools'."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from gangline.launch._job.model import Job, Task
from gangline.launch._job.resources import Devices

_THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
_TENSORFLOW_SERVERS = ("chief", "worker", "ps")
_TENSORFLOW_ROLES = (*_TENSORFLOW_SERVERS, "evaluator")
_NOT_INHERITED = ("RANK", "ROLE_RANK", "TORCHELASTIC_USE_AGENT_STORE")


@dataclass(frozen=True)
class Site:
    """What the tasks of one launcher have in common."""

    address: str
    token: str | None
    job_id: str
    master_host: str
    master_ports: Mapping[str, int]  # by group
    server_ports: Mapping[Task, int]  # for TensorFlow
    devices: Mapping[Task, Devices]  # has this machine's tasks, and no others
    cores: int

    def attempt_id(self, attempt: int) -> str:
        return f"{self.job_id}-{attempt}"


def tensorflow_servers(job: Job) -> list[Task]:
    return [task for task in job.tasks if task.role in _TENSORFLOW_SERVERS]


def task_environment(
    inherited: Mapping[str, str],
    job: Job,
    site: Site,
    task: Task,
    attempt: int,
    replacement: bool = False,
) -> dict[str, str]:
    own = job.roles[task.role].env
    env = {name: value for name, value in inherited.items() if name not in _NOT_INHERITED}
    env.setdefault("PYTHONUNBUFFERED", "1")
    if "OMP_NUM_THREADS" not in env | own:  # the other pools follow this one when they are unset
        env = dict.fromkeys(_THREAD_POOLS, str(_share_of_cores(site, task))) | env
    if any("gpu" in devices for devices in site.devices.values()):
        env["CUDA_VISIBLE_DEVICES"] = ",".join(site.devices[task].get("gpu", []))
    for name, value in _settings(job, site, task, attempt, replacement).items():
        if value is None:
            env.pop(f"GANGLINE_{name}", None)
        else:
            env[f"GANGLINE_{name}"] = str(value)
    env |= {name: str(value) for name, value in _torchrun(job, site, task, attempt).items()}
    if task.role in _TENSORFLOW_ROLES:
        env["TF_CONFIG"] = _tf_config(site, task)
    return env | own


def _share_of_cores(site: Site, task: Task) -> int:
    if pinned := site.devices[task].get("cpu"):
        return len(pinned)
    taken = {core for devices in site.devices.values() for core in devices.get("cpu", [])}
    sharing = sum("cpu" not in devices for devices in site.devices.values())
    return max(1, (site.cores - len(taken)) // sharing)


def _settings(
    job: Job, site: Site, task: Task, attempt: int, replacement: bool
) -> dict[str, object]:
    spare = replacement or task.rank is None
    devices = {kind: ours for kind, ours in site.devices[task].items() if kind != "cpu"}
    return {
        "ADDRESS": site.address,
        "TOKEN": site.token,
        "GROUP": task.group,
        "JOB": site.attempt_id(attempt),
        "GENERATION": attempt,
        "SIZE": job.size(task.group),
        "MIN_SIZE": job.min_size,
        "RANK": "" if spare else task.rank,  # empty, so that the client does not take torchrun's
        "SPARE": 1 if spare else None,
        "ROLE": task.role or None,
        "DEVICES": json.dumps(devices) if devices else None,
    }


def _torchrun(job: Job, site: Site, task: Task, attempt: int) -> dict[str, object]:
    gang = job.gang(task.group)
    local = [other for other in gang if other.machine == task.machine]
    ranks = {} if task.rank is None else {"RANK": task.rank, "ROLE_RANK": task.index}
    limit = job.roles[task.role].restart_limit
    return {
        **ranks,
        "WORLD_SIZE": job.size(task.group),
        "LOCAL_RANK": local.index(task),
        "LOCAL_WORLD_SIZE": sum(other.rank is not None for other in local),
        "GROUP_RANK": task.machine,
        "GROUP_WORLD_SIZE": len({other.machine for other in gang}),
        "ROLE_NAME": task.role or "default",
        "ROLE_WORLD_SIZE": sum(o.role == task.role and o.rank is not None for o in gang),
        "MASTER_ADDR": site.master_host,
        "MASTER_PORT": site.master_ports[task.group],
        "TORCHELASTIC_RUN_ID": site.job_id,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        **({} if limit is None else {"TORCHELASTIC_MAX_RESTARTS": limit}),
    }


def _tf_config(site: Site, task: Task) -> str:
    cluster: dict[str, list[str]] = {}
    for server, port in site.server_ports.items():
        cluster.setdefault(server.role, []).append(f"127.0.0.1:{port}")
    return json.dumps({"cluster": cluster, "task": {"type": task.role, "index": task.index}})
