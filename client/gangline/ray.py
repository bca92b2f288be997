"""Runs a function in a gang of Ray actors, which form a Gangline group.

Each attempt reserves a placement group with one bundle of resources for each task, so that either
all the tasks start or none does. Removing the placement group kills its actors, which is how an
attempt is stopped. In an elastic job, a lost actor's replacement takes the same bundle.
"""

import contextlib
import json
import logging
import math
import os
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from gangline import Group, GroupAborted
from gangline.launch import Outcome, check_arguments, run_attempts, run_task
from gangline.launch._runners.driver import Access, Driver
from gangline.launch._runners.elastic import run_elastic_job, run_elastic_task

__all__ = ["run", "run_elastic"]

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
    address: str | None = None,
    token: str | None = None,
    tls: bool | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
) -> list[_Result]:
    """Calls `fn(group, *args)` in `n` new Ray actors, and returns the results in rank order.

    `resources`, such as `{"gpu": 1, "cpu": 2}`, is what each task reserves; one CPU unless it says
    otherwise. A failure stops all `n` and starts them again, up to `max_restarts` times; after that
    `GroupAborted` gives the first cause. A busy cluster is waited for, and one that is too small
    gets `slot_timeout` seconds to grow.

    `address` and `token` name a `gangline serve` to use in place of a coordinator that this process
    starts. Ray Client needs one, since tasks cannot reach the client. `tls` encrypts a job that has
    no address, and `tls_ca` is the authority for an https:// one.
    """
    job = _Job(fn, n, args, resources, slot_timeout, address)

    def start(settings: dict[str, Any], frozen: _Frozen) -> Iterator[Outcome]:
        with job.reserve(settings["generation"]) as actors:
            for rank in range(n):
                actors.run(rank, settings | {"size": n})
            while actors.busy:
                if outcomes := actors.wait(1.0):
                    yield from outcomes
                elif cause := frozen():
                    yield Outcome(cause.rank, cause)

    results = run_attempts(
        start,
        max_restarts=max_restarts,
        host=job.host,
        address=address,
        token=token,
        tls=tls,
        tls_ca=tls_ca,
    )
    return list(map(pickle.loads, results))


def run_elastic(
    fn: Callable[..., _Result],
    n: int,
    args: Sequence[Any] = (),
    max_restarts: int = 0,
    *,
    min_size: int | None = None,
    resources: Mapping[str, float] | None = None,
    slot_timeout: float = 5.0,
    address: str | None = None,
    token: str | None = None,
    tls: bool | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
) -> list[_Result]:
    """Calls `fn(*args)` in `n` new Ray actors, and replaces any that is lost while the rest go on.

    `fn` gets no group. It calls `gangline.elastic.run`, which finds its settings as it does under
    `gangline run`. The survivors of a failure go on at once if they number `min_size`, which is `n`
    by default, and otherwise wait for the replacement. If none survives, all start again, and
    resume from `elastic.run`'s checkpoint if it has one. Each replacement or rerun counts against
    `max_restarts`.

    Returns the results of the tasks that finished the job, which may be fewer than `n`. The other
    arguments are those of `run`.
    """
    job = _Job(fn, n, args, resources, slot_timeout, address)
    driver = Driver(job.host, None, Access(address, token, tls, tls_ca))
    least = n if min_size is None else min_size
    return list(map(pickle.loads, run_elastic_job(job.reserve, driver, n, least, max_restarts)))


class _Job:
    """The checked arguments that `run` and `run_elastic` share."""

    def __init__(
        self,
        fn: Callable[..., Any],
        n: int,
        args: Sequence[Any],
        resources: Mapping[str, float] | None,
        slot_timeout: float,
        address: str | None,
    ) -> None:
        check_arguments(fn, n, args)
        if not isinstance(slot_timeout, int | float) or not 0 < slot_timeout < math.inf:
            raise ValueError(
                f"slot_timeout must be a positive number of seconds, not {slot_timeout!r}"
            )
        self._n, self._bundle, self._slot_timeout = n, _bundle(resources or {}), slot_timeout
        if not ray.is_initialized():
            raise RuntimeError("this process is not connected to Ray; call ray.init() first")
        if address is None and ray.util.client.ray.is_connected():
            raise RuntimeError(
                "tasks cannot reach a coordinator behind Ray Client (ray://); give the `address` "
                "of a `gangline serve`, or make this call in a Ray job or a remote function"
            )
        # Where this process's own coordinator listens, if it needs one.
        self.host: str = ray.util.get_node_ip_address() if address is None else ""
        try:
            # Pickled here, because Ray would give the tasks read-only arrays from its object store,
            # and those cannot be reduced in place.
            self._work = ray.put(ray.cloudpickle.dumps((fn, args)))
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(f"fn and args cannot be sent to Ray's workers: {error}") from error

    @contextlib.contextmanager
    def reserve(self, attempt: int) -> Iterator["_Actors"]:
        placement = ray.util.placement_group([self._bundle] * self._n)
        try:
            _wait_until_placed(placement, self._bundle, self._n, self._slot_timeout)
            yield _Actors(placement, self._bundle, self._work, attempt)
        finally:
            ray.util.remove_placement_group(placement)  # which kills its actors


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


class _Replacement(NamedTuple):
    """An actor that takes the bundle of a lost one.

    Ray may take a minute to give up on a silent node, and until then the bundle stays there. A
    replacement that is lost with that node before it has run is no further failure.
    """

    variables: dict[str, str]
    node: str  # where its bundle was when it was asked for
    started: Any  # the answer to the actor's first call

    def was_stranded(self) -> bool:
        try:
            ray.get(self.started)
        except ray.exceptions.RayError:
            return any(node["NodeID"] == self.node and not node["Alive"] for node in ray.nodes())
        return False


class _Actors:
    """The actors of one attempt. A task's slot is the index of its bundle, and its first rank."""

    def __init__(self, placement: Any, bundle: dict[str, float], work: Any, attempt: int) -> None:
        self._placement, self._work, self._attempt = placement, work, attempt
        custom = dict(bundle)
        self._class = ray.remote(
            num_cpus=custom.pop("CPU", 0),
            num_gpus=custom.pop("GPU", 0),
            memory=custom.pop("memory", None),
            resources=custom,
        )(_TaskActor)
        self._actors: dict[int, Any] = {}  # by slot
        self._answers: dict[int, Any] = {}  # those that have yet to come
        self._used: set[int] = set()  # the slots that have had an elastic task
        self._replacements: dict[int, _Replacement] = {}

    @property
    def busy(self) -> bool:
        return bool(self._answers)

    def run(self, rank: int, settings: dict[str, Any]) -> None:
        self._answers[rank] = self._new_actor(rank).run.remote(self._work, rank, settings)

    def start(self, slot: int, variables: dict[str, str]) -> None:
        actor = self._new_actor(slot)
        if slot in self._used:
            node = ray.util.placement_group_table(self._placement)["bundles_to_node_id"][slot]
            self._replacements[slot] = _Replacement(variables, node, actor.started.remote())
        self._used.add(slot)
        self._answers[slot] = actor.run_elastic.remote(self._work, slot, variables)

    def _new_actor(self, slot: int) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self._placement, slot)
        self._actors[slot] = self._class.options(scheduling_strategy=strategy).remote()
        return self._actors[slot]

    def kill(self, slot: int) -> None:
        self._answers.pop(slot, None)
        if (actor := self._actors.pop(slot, None)) is not None:
            ray.kill(actor)

    def wait(self, timeout: float) -> list[Outcome]:
        """Returns the next outcome, or none if it does not come in time."""
        if not self._answers:
            time.sleep(timeout)
            return []
        ready, _ = ray.wait(list(self._answers.values()), timeout=timeout)
        slots = [slot for slot, answer in self._answers.items() if answer in ready]
        return [outcome for slot in slots if (outcome := self._outcome(slot))]

    def _outcome(self, slot: int) -> Outcome | None:
        try:
            outcome: Outcome = ray.get(self._answers.pop(slot))
        except ray.exceptions.RayError as error:
            if (replacement := self._replacements.get(slot)) and replacement.was_stranded():
                self.start(slot, replacement.variables)
                return None
            cause = GroupAborted(
                f"Ray lost rank {slot} before it returned",
                generation=self._attempt,
                rank=slot,
                reason="died",
                detail=str(error),
            )
            return Outcome(slot, cause)
        return outcome


class _TaskActor:
    """The actor that runs one task."""

    def started(self) -> None:
        """Its answer shows that the actor has run."""

    def run(self, work: bytes, rank: int, settings: dict[str, Any]) -> Outcome:
        return run_task(partial(_call, work), **settings, rank=rank, devices=_devices())

    def run_elastic(self, work: bytes, slot: int, variables: dict[str, str]) -> Outcome:
        devices = {"GANGLINE_DEVICES": json.dumps(_devices())}
        return run_elastic_task(partial(_call, work), slot, variables | devices)


def _devices() -> dict[str, list[str]]:
    given = ray.get_runtime_context().get_accelerator_ids()
    return {kind.lower(): names for kind, names in given.items() if names}


def _call(work: bytes, *first: Group) -> bytes:
    fn, args = pickle.loads(work)
    # Ray's own cloudpickle knows which classes came from the driver's script. Any other copy of it
    # would send back new classes of the same names.
    pickled: bytes = ray.cloudpickle.dumps(fn(*first, *args))
    return pickled
