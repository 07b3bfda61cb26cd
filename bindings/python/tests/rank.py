"""One rank of a job under torchrun. It trains with the others, and alone on all their data."""

import copy
import os

import torch
import torch.distributed as dist

import cuvmm

cuvmm.torch.install()
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if ranks > torch.cuda.device_count():
    # NCCL lets ranks share a device only if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
device = torch.device("cuda", rank % torch.cuda.device_count())
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)

torch.manual_seed(0)
layers = [torch.nn.Linear(2048, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 2048)]
alone = torch.nn.Sequential(*layers).to(device)
together = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=4)
optimizer = torch.optim.SGD([*alone.parameters(), *together.parameters()], 0.5)
for step in range(8):
    batches = torch.randn(ranks, 500 + 300 * step, 2048, device=device)
    optimizer.zero_grad()
    together(batches[rank]).square().mean().backward()
    alone(batches).square().mean().backward()
    optimizer.step()
    if step % 3 == 0:
        torch.cuda.empty_cache()

torch.testing.assert_close(list(together.parameters()), list(alone.parameters()))
print("agrees under", torch.cuda.get_allocator_backend())
dist.destroy_process_group()
