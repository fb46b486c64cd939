"""Two processes on loopback train a compiled model to the result of one process in eager."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import triweld as tw

STEPS = 3
WIDTH = 520  # a layer then fills a bucket of DDP, at which Dynamo splits the graph


def model_and_data():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH)) for _ in range(2)
    ]
    return nn.Sequential(*blocks), torch.randn(STEPS, 2, 6, WIDTH)


def train(run, parameters, batches):
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    for x in batches:
        (run(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def under_ddp(rank):
    model, data = model_and_data()
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    train(
        torch.compile(wrapped, backend="triweld", options={"fallback": "error"}),
        model.parameters(),
        data[:, rank],
    )
    return [p.detach() for p in model.parameters()]


def program_under_ddp(rank):
    model, data = model_and_data()
    layer = tw.as_module(tw.capture(model, data[0, rank]))
    train(nn.parallel.DistributedDataParallel(layer), layer.parameters(), data[:, rank])
    return [p.detach() for p in layer.parameters()]


def under_fsdp(rank):
    from torch.distributed.fsdp import fully_shard

    model, data = model_and_data()
    mesh = dist.init_device_mesh("cpu", (2,))
    for block in model:
        block.compile(backend="triweld", options={"fallback": "error"})
        fully_shard(block, mesh=mesh)
    train(fully_shard(model, mesh=mesh), model.parameters(), data[:, rank])
    return [p.full_tensor().detach() for p in model.parameters()]


def collectives(rank):
    from torch.distributed import _functional_collectives as functional

    def function(x):
        # The second is ready first; run in that order, the ranks' sums would be mixed up.
        slow = (x @ x.t()).sum(1)
        summed = functional.all_reduce(slow if rank else x[:, 0] * 0, "sum", dist.group.WORLD)
        highest = functional.all_reduce(x[:, 0] * 0 + 7 if rank else slow, "max", dist.group.WORLD)
        return summed + 1, highest * 2

    return list(
        torch.compile(function, backend="triweld", fullgraph=True, options={"fallback": "error"})(
            torch.ones(3, 3) + rank
        )
    )


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    assert tw.backend
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(minutes=3), 2, rank
    )
    results = {
        job.__name__: job(rank) for job in (under_ddp, program_under_ddp, under_fsdp, collectives)
    }
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(worker, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_two_ranks_give_the_result_of_one(ranks):
    model, data = model_and_data()
    train(model, model.parameters(), data.flatten(1, 2))
    for results in ranks:
        for job in ("under_ddp", "program_under_ddp", "under_fsdp"):
            torch.testing.assert_close(results[job], [p.detach() for p in model.parameters()])
        torch.testing.assert_close(
            results["collectives"], [torch.full((3,), 37.0), torch.full((3,), 18.0)]
        )
