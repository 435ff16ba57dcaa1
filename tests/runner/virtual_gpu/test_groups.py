"""One rank of eight."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.runner.virtual_gpu.harness import on_virtual_gpu
from tests.runner.virtual_gpu.steps import LAYER_BYTES, WIDTH, layers, phase, train

RANKS = 8
MODEL_BYTES = 8 * LAYER_BYTES


def as_rank(**options):
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    return on_virtual_gpu(f"H100:{RANKS}", **place | options)


def shares(report):
    """Of the model's size: weights, gradients and optimizer state during the optimizer's step."""
    step = phase(report, "optimizer")
    return [size / MODEL_BYTES for size in (step.weights, step.gradients, step.optimizer)]


@as_rank(RANK="1")
def test_collectives_answer_as_if_every_rank_were_this_one():
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    assert (dist.get_backend(), dist.get_rank(), dist.get_world_size()) == ("nccl", 1, RANKS)
    side = dist.new_group(backend="gloo")
    assert dist.get_backend(side) == "gloo"
    dist.monitored_barrier(side)
    count = torch.tensor([3, 4], device="cuda")
    gathered = torch.empty(1, 2 * RANKS, dtype=torch.long, device="cuda")
    dist.all_gather_into_tensor(gathered, count)
    assert gathered.tolist() == [[3, 4] * RANKS]
    objects = [None] * RANKS
    dist.all_gather_object(objects, {"loss": 1})
    assert objects == [{"loss": 1}] * RANKS
    dist.destroy_process_group()


@as_rank()
def test_repeated_gathers_of_weights_keep_nothing_and_still_check_their_sizes():
    dist.init_process_group("nccl")
    shard = torch.empty(WIDTH * WIDTH, device="cuda")
    for _ in range(3):
        dist.all_gather_into_tensor(shard.new_empty(RANKS * len(shard)), shard, async_op=True).wait()
        assert torch.cuda.memory_allocated() == shard.nbytes
    with pytest.raises(RuntimeError):
        dist.all_gather_into_tensor(shard.new_empty(2 * len(shard)), shard)
    pair = dist.new_group([0, 1])
    with pytest.raises(RuntimeError):
        dist.all_gather_into_tensor(shard.new_empty(RANKS * len(shard)), shard, pair)


@pytest.mark.parametrize("find_unused", [False, True])
@as_rank()
def test_ddp_adds_its_buckets(find_unused):
    dist.init_process_group("nccl")
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(layers(8), nn.BatchNorm1d(WIDTH).cuda()))
    report = train(nn.parallel.DistributedDataParallel(model, [0], find_unused_parameters=find_unused), steps=3)
    assert shares(report) == pytest.approx([1, 1, 2], rel=0.01)
    assert phase(report, "forward").other >= MODEL_BYTES
    assert report.highest.models[0].name == "Sequential"


@pytest.mark.parametrize("use_orig_params", [False, True])
@as_rank()
def test_fsdp_1_shards_everything(use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    dist.init_process_group("nccl")
    policy = ModuleWrapPolicy([nn.Linear])
    model = FullyShardedDataParallel(layers(8), auto_wrap_policy=policy, use_orig_params=use_orig_params)
    assert shares(train(model)) == pytest.approx([1 / RANKS, 1 / RANKS, 2 / RANKS], rel=0.01)


@as_rank()
def test_fsdp_2_shards_everything_and_gathers_a_layer_at_a_time():
    from torch.distributed.fsdp import fully_shard

    model = layers(8)
    for module in (*model, model):
        fully_shard(module)
    report = train(model, rows=8)
    assert shares(report) == pytest.approx([1 / RANKS, 1 / RANKS, 2 / RANKS], rel=0.01)
    assert 2 * LAYER_BYTES <= phase(report, "backward").other < MODEL_BYTES


@as_rank()
def test_tensor_parallelism_splits_the_weights():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {str(layer): (ColwiseParallel, RowwiseParallel)[layer % 2]() for layer in range(8)}
    model = parallelize_module(layers(8), dist.init_device_mesh("cuda", (RANKS,)), plan)
    assert shares(train(model)) == pytest.approx([1 / RANKS, 1 / RANKS, 2 / RANKS], rel=0.01)


@pytest.mark.parametrize("stage", [2, 3])
@as_rank(needs=["deepspeed"])
def test_zero_shards_the_optimizer(stage):
    import deepspeed

    from preflight.runner.agent.observers.gpu import peak

    model = layers(8)
    zero = {"stage": stage, "reduce_bucket_size": WIDTH * WIDTH}
    config = {"train_micro_batch_size_per_gpu": 8, "fp16": {"enabled": True}, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    for _ in range(2):
        engine.backward(engine(torch.randn(8, WIDTH, device="cuda").half()).mean())
        engine.step()
    assert engine.skipped_steps == 0
    weights, _, optimizer = shares(peak.report())
    assert optimizer == pytest.approx(3 / RANKS, rel=0.01)  # float32 weights and two moments
    assert weights == pytest.approx(0.5 if stage == 2 else 0.5 / RANKS, rel=0.01)


@on_virtual_gpu("H100:2")
def test_data_parallel_runs_in_threads():
    train(nn.DataParallel(layers()))
    assert torch.cuda.max_memory_allocated(1) >= 4 * LAYER_BYTES
