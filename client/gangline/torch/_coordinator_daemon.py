"""A program that runs a coordinator for as long as any rank needs it: `_keeper.py HOST ADVERTISE`.

A coordinator that died with rank 0 could not say that rank 0 had died, and would fail the ranks
that finish after it. This one ends once its starter has let go and no generation is left.
"""

import os
import sys
import time

from gangline.launch import Coordinator
from gangline.launch._coordinator.status_client import fetch_status


def main(host: str, advertise: str) -> None:
    if os.fork():
        return  # so that the starter has no child to wait for
    with Coordinator(host, advertise=advertise) as coordinator:
        print(coordinator.address, coordinator.token, flush=True)
        sys.stdin.read()
        port = coordinator.address.rpartition(":")[2]
        loopback = f"[::1]:{port}" if ":" in host else f"127.0.0.1:{port}"
        while _in_use(loopback, coordinator.token):
            time.sleep(0.2)


def _in_use(address: str, token: str) -> bool:
    try:
        groups = fetch_status(address, token, timeout=60).groups
    except OSError:
        return False
    return any(group.state == "running" for group in groups)


if __name__ == "__main__":
    main(*sys.argv[1:])
