"""A program that runs a coordinator for as long as any rank needs it: `_keeper.py HOST ADVERTISE`.

A coordinator that died with rank 0 could not say that rank 0 had died, and would fail the ranks
that finish after it. This one ends once its starter has let go and no generation is left.
"""

import http.client
import json
import os
import sys
import time

from gangline.launch import Coordinator


def main(host: str, advertise: str) -> None:
    if os.fork():
        return  # so that the starter has no child to wait for
    with Coordinator(host, advertise=advertise) as coordinator:
        print(coordinator.address, coordinator.token, flush=True)
        sys.stdin.read()
        port = int(coordinator.address.rpartition(":")[2])
        while in_use("::1" if ":" in host else "127.0.0.1", port, coordinator.token):
            time.sleep(0.2)


def in_use(host: str, port: int, token: str) -> bool:
    connection = http.client.HTTPConnection(host, port, timeout=60)
    try:
        connection.request("GET", "/v1/status", headers={"Authorization": f"Bearer {token}"})
        groups = json.load(connection.getresponse())["groups"]
    except OSError:
        return False
    finally:
        connection.close()
    return any(group["state"] == "running" for group in groups)


if __name__ == "__main__":
    main(*sys.argv[1:])
