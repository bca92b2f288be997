"""Gloo, through PyTorch, as a library to compare with."""

import contextlib
import os
import socket
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import psutil

from gangline import Group

from .timing import Library

DTYPES = {"float16", "float32", "float64", "int8", "uint8", "int32", "int64"}


def unavailable_on_cuda() -> str | None:
    try:
        import torch
    except ImportError:
        return "torch is not installed"
    return None if torch.cuda.is_available() else f"torch {torch.__version__} sees no GPU"


@contextlib.contextmanager
def joined(store: Any, rank: int, size: int, address: str) -> Iterator[Library]:
    """Joins a Gloo group, on the interface that has `address`."""
    import torch
    import torch.distributed as dist

    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    try:
        yield Library(
            rank, size, dist.barrier, lambda x: partial(dist.all_reduce, torch.from_dlpack(x))
        )
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def beside(group: Group) -> Iterator[Library]:
    """Joins a Gloo group with the same members and ranks as `group`."""
    from torch.distributed import TCPStore

    addresses = [urlsplit(f"//{task.address}").hostname or "" for task in group.task_infos()]
    if group.rank == 0:
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in addresses[0] else socket.AF_INET
        listener = socket.create_server((addresses[0], 0), family=family)
        port = listener.getsockname()[1]
        store = TCPStore(addresses[0], port, is_master=True, master_listen_fd=listener.detach())
        group.exchange(port)
    else:
        store = TCPStore(addresses[0], group.exchange(None)[0])
    with joined(store, group.rank, group.size, addresses[group.rank]) as library:
        yield library
        group.barrier()  # the store lives in rank 0, which must not leave before the others
