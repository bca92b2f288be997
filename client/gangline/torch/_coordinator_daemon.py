"""A program that runs a coordinator for as long as any rank of a process group needs it.

    python _coordinator_daemon.py HOST ADVERTISE

Rank 0 starts it when the job has no coordinator. A coordinator that died with rank 0 could not tell
the others that rank 0 had died, and would fail the ranks that finish later. So this program
detaches, prints the address and the token, and waits for its stdin to close, which happens when
rank 0 is done or dead. It then exits once no group is running.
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
        while _in_use(coordinator._own_address, coordinator.token):
            time.sleep(0.2)


def _in_use(address: str, token: str) -> bool:
    try:
        groups = fetch_status(address, token, timeout=60).groups
    except OSError:
        return False
    return any(group.state == "running" for group in groups)


if __name__ == "__main__":
    main(*sys.argv[1:])
