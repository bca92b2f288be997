"""Trains a small network with PyTorch's DistributedDataParallel, over Gangline.

gangline run -n 2 examples/ddp.py [--device cuda]
torchrun --standalone --nproc-per-node 2 examples/ddp.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gangline.torch  # noqa: F401  (adds the backend)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()

dist.init_process_group("gangline")
rank, size = dist.get_rank(), dist.get_world_size()
device = torch.device(args.device)
if args.device == "cuda":  # ranks may share a GPU
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)

torch.manual_seed(rank)  # each rank has its own data; DDP copies rank 0's first weights to all
network = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 1)).to(device)
model = DistributedDataParallel(network)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(1, args.steps + 1):
    x = torch.randn(64, 8, device=device)
    loss = nn.functional.mse_loss(model(x), x[:, :1] * x[:, 1:2])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == 1 or step % 50 == 0:
        mean = loss.detach()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        if rank == 0:
            print(f"step {step}: loss {mean.item():.4f}")

weights = nn.utils.parameters_to_vector(model.parameters()).detach()
copies = [torch.empty_like(weights) for _ in range(size)]
dist.all_gather(copies, weights)
assert all(torch.equal(copy, weights) for copy in copies)
if rank == 0:
    print(f"all {size} ranks have the same weights")
dist.destroy_process_group()
