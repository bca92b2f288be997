"""`gangline.spark.join`, for a barrier stage that the program submits itself."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from pyspark import BarrierTaskContext, TaskContext

import gangline
from gangline.launch import Coordinator
from gangline.spark._task import task_settings


@contextlib.contextmanager
def join(**settings: Any) -> Iterator[gangline.Group]:
    """A context manager that joins the group of all the tasks of this barrier stage.

    A task's rank is its partition's index. `settings`, such as `liveness`, go to `gangline.join`.
    The first task runs the coordinator, so leaving the block waits for the other tasks.
    """
    context = TaskContext.get()
    if not isinstance(context, BarrierTaskContext):
        raise RuntimeError(
            "gangline.spark.join() works only in a barrier task, as of rdd.barrier() or "
            "mapInArrow(..., barrier=True); in the driver, call gangline.spark.run()"
        )
    tasks = context.getTaskInfos()
    with contextlib.ExitStack() as stack:
        offer = {}
        if context.partitionId() == 0:
            host = tasks[0].address.rpartition(":")[0].strip("[]")
            coordinator = stack.enter_context(Coordinator(host, tls=settings.get("tls")))
            offer = {"address": coordinator.address, "token": coordinator.token}
        access = json.loads(context.allGather(json.dumps(offer))[0])
        job = f"stage-{context.stageId()}"
        group = stack.enter_context(
            gangline.join(**access, job=job, size=len(tasks), **task_settings(context), **settings)
        )
        yield group
        # The coordinator has to outlive every task's last call. A failure after that harms nobody.
        with contextlib.suppress(gangline.GroupAborted):
            group.barrier("the end of gangline.spark.join()")
