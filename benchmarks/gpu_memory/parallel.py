"""One rank of DDP, FSDP, tensor parallelism or DeepSpeed, behind the calls of one training loop."""

import contextlib

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.fsdp import wrap
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp


class Trainer:
    """A model and its optimizer."""

    def __init__(self, model, optimizer, job):
        self.model, self.optimizer, self.job = model, optimizer, job

    def loss(self, batch):
        return self.model(**batch).loss

    def backward(self, loss):
        loss.backward()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def accumulating(self, is_last):
        syncs = is_last or self.job.get("train.sync_each_batch", False)
        if isinstance(self.model, fsdp.FSDPModule):
            self.model.set_requires_gradient_sync(syncs)
        elif not syncs and hasattr(self.model, "no_sync"):
            return self.model.no_sync()
        return contextlib.nullcontext()


class SplitLossTrainer(Trainer):
    """Each rank keeps its own part of the vocabulary, as in torchtitan."""

    def loss(self, batch):
        ids = batch["input_ids"]
        positions = torch.arange(ids.shape[1], device="cuda")[None]
        logits = self.model(input_ids=ids, position_ids=positions, attention_mask=None).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())

    @contextlib.contextmanager
    def accumulating(self, is_last):
        with super().accumulating(is_last), tp.loss_parallel():
            yield


class DeepSpeedTrainer(Trainer):
    """The engine takes its own steps, and counts the batches of each."""

    def backward(self, loss):
        self.model.backward(loss)
        self.model.step()

    def step(self):
        pass

    def accumulating(self, is_last):
        return contextlib.nullcontext()


def trainer_of(model, job, make_optimizer):
    """Spread the model as the job says."""
    ranks, strategy = job.get("launch.nproc", 1), job.get("train.strategy", "ddp")
    if ranks > 1 or strategy != "ddp":
        dist.init_process_group("nccl")
    if strategy.startswith("zero"):
        return DeepSpeedTrainer(_deepspeed(model, job, make_optimizer), None, job)
    if strategy == "fsdp" and job["train.fsdp_version"] == 1:
        model = _fsdp1(model, job)
    elif strategy == "fsdp":
        _fsdp2(model, job)
    elif ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    kind = SplitLossTrainer if job.get("train.sequence_parallel") else Trainer
    return kind(model, make_optimizer(model, job), job)


def _layers(model):
    return [module for module in model.modules() if type(module).__name__ in model._no_split_modules]


def _fsdp1(model, job):
    layers = _layers(model)

    def is_unit(module):
        """As in PEFT's policy, each adapter is a unit of its own."""
        own = list(module.parameters(recurse=False))
        is_adapter = job.get("model.method", "full") != "full" and own and own[0].requires_grad
        return module in layers or bool(is_adapter)

    strategy = fsdp.ShardingStrategy
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=wrap.CustomPolicy(is_unit),
        sharding_strategy=strategy.FULL_SHARD if job.get("train.reshard", True) else strategy.SHARD_GRAD_OP,
        mixed_precision=fsdp.MixedPrecision(*[torch.bfloat16] * 3) if job["train.precision"] == "bf16-mixed" else None,
    )


def _fsdp2(model, job):
    tensor = job.get("train.tensor_parallel", 1)
    shard = job.get("train.shard_group", job["launch.nproc"] // tensor)
    shape = (job["launch.nproc"] // shard // tensor, shard, tensor)
    mesh = dist.init_device_mesh("cuda", shape, mesh_dim_names=("replicate", "shard", "tensor"))
    if tensor > 1:
        _split_layers(model, mesh["tensor"], job["train.sequence_parallel"])
    types = (torch.bfloat16, torch.float32) if job["train.precision"] == "bf16-mixed" else ()
    options = {
        "mesh": mesh["replicate", "shard"] if shape[0] > 1 else mesh["shard"],
        "mp_policy": fsdp.MixedPrecisionPolicy(*types),
    }
    for layer in _layers(model):
        fsdp.fully_shard(layer, reshard_after_forward=job.get("train.reshard", True), **options)
    fsdp.fully_shard(model, **options)


def _split_layers(model, mesh, splits_sequence):
    """The plan for a Llama-like model, with or without sequence parallelism."""
    stream = Shard(1) if splits_sequence else Replicate()
    plan = {f"self_attn.{name}_proj": tp.ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": tp.ColwiseParallel() for name in ("gate", "up")}
    plan |= {name: tp.RowwiseParallel(output_layouts=stream) for name in ("self_attn.o_proj", "mlp.down_proj")}
    ends = {
        "model.embed_tokens": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=stream),
        "lm_head": tp.ColwiseParallel(output_layouts=Replicate()),
    }
    if splits_sequence:
        norm = tp.SequenceParallel(use_local_output=True)
        plan |= {"input_layernorm": norm, "post_attention_layernorm": norm}
        plan["mlp"] = tp.PrepareModuleInput(input_layouts=(stream,), desired_input_layouts=(Replicate(),))
        plan["self_attn"] = tp.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": stream},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
            use_local_output=True,
        )
        ends |= {"model.norm": norm, "lm_head": tp.ColwiseParallel(input_layouts=stream, use_local_output=False)}
    for layer in _layers(model):
        tp.parallelize_module(layer, mesh, plan)
    tp.parallelize_module(model, mesh, ends)


def _deepspeed(model, job, make_optimizer):
    """With the buckets of Trainer's `auto` under ZeRO-3, and DeepSpeed's own otherwise."""
    import deepspeed

    deepspeed.utils.groups._WORLD_GROUP = None  # an earlier case's

    zero = {"stage": int(job["train.strategy"][-1])}
    if zero["stage"] == 3:
        square = model.config.hidden_size**2
        zero |= {"reduce_bucket_size": square, "stage3_prefetch_bucket_size": int(0.9 * square)}
    config = {
        "train_micro_batch_size_per_gpu": job["train.batch_size"],
        "gradient_accumulation_steps": job.get("train.grad_accum", 1),
        "bf16": {"enabled": True},
        "zero_optimization": zero,
    }
    return deepspeed.initialize(model=model, optimizer=make_optimizer(model, job), config=config)[0]
