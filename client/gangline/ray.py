"""Runs a function in a gang of Ray actors, which form a Gangline group.

Each attempt reserves a placement group with one bundle of resources for each task, so that either
all the tasks start or none does. Removing the placement group kills its actors, which is how an
attempt is stopped.
"""

import logging
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from gangline import Group, GroupAborted
from gangline.launch import Outcome, check_arguments, run_attempts, run_task

__all__ = ["run"]

_Result = TypeVar("_Result")
_Frozen = Callable[[], GroupAborted | None]
_RAY_NAMES = {"cpu": "CPU", "gpu": "GPU"}
_log = logging.getLogger("gangline.ray")


def run(
    fn: Callable[..., _Result],
    n: int,
    args: Sequence[Any] = (),
    max_restarts: int = 0,
    *,
    resources: Mapping[str, float] | None = None,
    slot_timeout: float = 5.0,
) -> list[_Result]:
    """Calls `fn(group, *args)` in `n` new Ray actors, and returns the results in rank order.

    `resources`, such as `{"gpu": 1, "cpu": 2}`, is what each task reserves; one CPU unless it says
    otherwise. A failure stops all `n` and starts them again, up to `max_restarts` times; after that
    `GroupAborted` gives the first cause. A busy cluster is waited for, and one that is too small
    gets `slot_timeout` seconds to grow.
    """
    check_arguments(fn, n, args)
    if not isinstance(slot_timeout, int | float) or not 0 < slot_timeout < math.inf:
        raise ValueError(f"slot_timeout must be a positive number of seconds, not {slot_timeout!r}")
    bundle = _bundle(resources or {})
    if not ray.is_initialized():
        raise RuntimeError("this process is not connected to Ray; call ray.init() first")
    if ray.util.client.ray.is_connected():
        raise RuntimeError(
            "tasks cannot reach a coordinator behind Ray Client (ray://); "
            "call gangline.ray.run() in a Ray job, or inside a remote function"
        )
    try:
        # Pickled here, because Ray would give the tasks read-only arrays from its object store, and
        # those cannot be reduced in place.
        work = ray.put(ray.cloudpickle.dumps((fn, args)))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"fn and args cannot be sent to Ray's workers: {error}") from error

    def start(settings: dict[str, Any], frozen: _Frozen) -> Iterator[Outcome]:
        placement = ray.util.placement_group([bundle] * n)
        try:
            _wait_until_placed(placement, bundle, n, slot_timeout)
            yield from _run_actors(placement, bundle, work, settings | {"size": n}, frozen)
        finally:
            ray.util.remove_placement_group(placement)  # which kills its actors

    return run_attempts(start, max_restarts=max_restarts, host=ray.util.get_node_ip_address())


def _bundle(resources: Mapping[str, float]) -> dict[str, float]:
    """Returns one task's resources under Ray's names."""
    for kind, amount in resources.items():
        if not isinstance(amount, int | float) or not 0 <= amount < math.inf:
            raise ValueError(f"resources[{kind!r}] must be a number, 0 or more, not {amount!r}")
    named = {"CPU": 1} | {_RAY_NAMES.get(kind, kind): amount for kind, amount in resources.items()}
    if not any(named.values()):
        raise ValueError("Ray places only tasks that reserve something; try {'cpu': 0.01}")
    return {kind: amount for kind, amount in named.items() if amount}


def _wait_until_placed(placement: Any, bundle: dict[str, float], n: int, timeout: float) -> None:
    """Waits for resources that are in use, but raises if the cluster is too small for the gang."""
    ready = placement.ready()
    warned = False
    while not ray.wait([ready], timeout=timeout)[0]:
        slots = sum(_slots(node["Resources"], bundle) for node in ray.nodes() if node["Alive"])
        if slots < n:
            raise ValueError(
                f"{n} tasks with {bundle} each must run at once, but the Ray cluster has room for "
                f"{slots}; ask for less, add nodes, or raise slot_timeout if it is still growing"
            )
        if not warned:
            _log.warning("%d tasks with %s each wait for resources that are in use", n, bundle)
            warned = True


def _slots(node: dict[str, float], bundle: dict[str, float]) -> int:
    """Returns how many tasks fit on a node."""
    # Rounded, or 7 / 0.07 would come to 99.
    return min(int(round(node.get(kind, 0) / amount, 4)) for kind, amount in bundle.items())


def _run_actors(
    placement: Any, bundle: dict[str, float], work: Any, settings: dict[str, Any], frozen: _Frozen
) -> Iterator[Outcome]:
    """Yields the tasks' outcomes as they come."""
    custom = dict(bundle)
    actor_class = ray.remote(
        num_cpus=custom.pop("CPU", 0),
        num_gpus=custom.pop("GPU", 0),
        memory=custom.pop("memory", None),
        resources=custom,
    )(_TaskActor)
    strategies = [
        PlacementGroupSchedulingStrategy(placement, rank) for rank in range(settings["size"])
    ]
    actors = [actor_class.options(scheduling_strategy=strategy).remote() for strategy in strategies]
    ranks = {actor.run.remote(work, rank, settings): rank for rank, actor in enumerate(actors)}
    while ranks:
        ready, _ = ray.wait(list(ranks), timeout=1.0)
        if not ready:
            if cause := frozen():
                yield Outcome(cause.rank, cause)
            continue
        [answer] = ready
        rank = ranks.pop(answer)
        try:
            yield ray.get(answer)
        except ray.exceptions.RayError as error:
            cause = GroupAborted(
                f"Ray lost rank {rank} before it returned",
                generation=settings["generation"],
                rank=rank,
                reason="died",
                detail=str(error),
            )
            yield Outcome(rank, cause)


class _TaskActor:
    """The actor that runs one task."""

    def run(self, work: bytes, rank: int, settings: dict[str, Any]) -> Outcome:
        given = ray.get_runtime_context().get_accelerator_ids()
        devices = {kind.lower(): names for kind, names in given.items() if names}
        return run_task(_call, (work,), **settings, rank=rank, devices=devices)


def _call(group: Group, work: bytes) -> Any:
    fn, args = pickle.loads(work)
    return fn(group, *args)
