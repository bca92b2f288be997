"""The job that `bench.torch_latency` starts. It uses only Gangline's public API."""

import json
import os
import statistics
import sys
import time

import gangline


def member(group: gangline.Group, turns: int, calls: int) -> dict[str, float]:
    """Returns the microseconds for one call on each backend."""
    import torch
    import torch.distributed as dist

    import gangline.torch  # noqa: F401

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    backends = {"Gangline": dist.new_group(backend="gangline"), "Gloo": dist.group.WORLD}
    pattern = torch.tensor([1.0, 3.0])
    expected = pattern * sum(range(1, group.size + 1))

    def check(backend: dist.ProcessGroup) -> None:
        x = pattern * (group.rank + 1)
        dist.all_reduce(x, group=backend)
        torch.testing.assert_close(x, expected, rtol=0, atol=0)

    def turn(backend: dist.ProcessGroup) -> float:
        x = pattern.clone()
        check(backend)  # this also brings the ranks into step
        start = time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(x, group=backend)
        seconds = time.perf_counter() - start
        check(backend)
        return 1e6 * max(group.exchange(seconds)) / calls

    rounds = [{name: turn(backend) for name, backend in backends.items()} for _ in range(1 + turns)]
    dist.destroy_process_group()
    # The first round only warms up.
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in backends}


if __name__ == "__main__":
    ranks, turns, calls = map(int, sys.argv[1:])
    print(json.dumps(gangline.run(member, ranks, (turns, calls))[0]))
