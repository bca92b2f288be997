"""A throwaway Ray cluster that talks to nothing outside this machine."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

# Ray reads these as it is imported, and its processes inherit them. With clusters off it takes the
# loopback address, where it would otherwise find its own by routing to a public DNS server.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray


@contextlib.contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """`options` go to `ray.init`."""
    if ray._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("import local_ray before ray, or Ray will not keep to loopback")
    # Even with the dashboard and the statistics off, Ray starts the dashboard's process, which asks
    # the clouds' metadata services where it runs. No setting prevents that.
    with mock.patch.object(ray._private.node.Node, "start_api_server"):
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **options)
    try:
        yield
    finally:
        ray.shutdown()
