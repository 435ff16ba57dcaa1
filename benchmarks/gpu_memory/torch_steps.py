"""Trains transformers models for two steps, and prints the most tensor bytes that were alive at once.

Reads a JSON list of `{"config": ..., "job": ...}` from stdin. With `cuda` as its argument the tensors are fake and
take the operators that CUDA would; with `cpu` they are real. It changes torch for good, so it is a process of its own.
"""

import contextlib
import json
import sys
import warnings
import weakref

import torch
import transformers
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode, is_fake
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from preflight.live.agents import gpu_operators

STEPS = 2  # the second one starts with the optimizer's state


class Peak(TorchDispatchMode):
    def __init__(self, existing, resizes=False):
        super().__init__()
        self.alive, self.now, self.most, self.resizes = {}, 0, 0, resizes
        self.count(getattr(tensor, "_local_tensor", tensor) for tensor in existing)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as operators on its shards
        try:
            result = func(*args, **(kwargs or {}))
        except DataDependentOutputException:  # a fake tensor's `.item()`
            return 1.0 if args[0].is_floating_point() else False
        self.count(tree_leaves(result))
        return result

    def count(self, values):
        tensors = (value for value in values if isinstance(value, torch.Tensor) and not value.is_meta)
        for storage in (tensor.untyped_storage() for tensor in tensors if not (self.resizes and is_fake(tensor))):
            if storage._cdata not in self.alive:
                self.alive[storage._cdata] = weakref.ref(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self.free, storage._cdata, storage.nbytes())
        if self.resizes:  # FSDP frees a gathered weight by shrinking its storage
            self.now = sum(storage.nbytes() for held in list(self.alive.values()) if (storage := held()) is not None)
        self.most = max(self.most, self.now)

    def free(self, address, size):
        del self.alive[address]
        self.now -= size


def build(config, job):
    config = transformers.AutoConfig.for_model(**config)
    model_class = getattr(transformers, config.architectures[0])
    is_half = job["train.precision"].endswith("-true") or (
        job["train.precision"] != "fp32" and job.get("model.method") == "lora"
    )
    has_sdpa = model_class._supports_sdpa and job.get("train.attention") != "eager"
    options = {"dtype": torch.bfloat16 if is_half else torch.float32}
    model = model_class._from_config(config, attn_implementation="sdpa" if has_sdpa else "eager", **options).train()
    if job.get("train.activation_checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if job.get("model.method") == "lora":
        import peft

        lora = {name: job[f"model.lora_{key}"] for name, key in (("r", "rank"), ("target_modules", "targets"))}
        settings = peft.LoraConfig(lora_dropout=job.get("model.lora_dropout", 0), **lora)
        peft.get_peft_model(model, settings, autocast_adapter_dtype=job.get("model.lora_dtype") != "bfloat16")
    return model


def make_batch(model, job):
    config, size = model.config, job["train.batch_size"]
    one_label = torch.zeros(size, dtype=torch.int64)
    if model.main_input_name == "pixel_values":
        pixels = torch.zeros(size, 3, config.image_size, config.image_size, dtype=model.dtype)
        return {"pixel_values": pixels, "labels": one_label}
    ids = torch.randint(5, 100, (size, job["train.seq_len"]))
    if model.main_input_name == "input_features":
        sound = torch.zeros(size, config.num_mel_bins, 2 * config.max_source_positions, dtype=model.dtype)
        return {"input_features": sound, "labels": ids, "use_cache": False}
    labels = one_label if "ForSequenceClassification" in type(model).__name__ else ids
    return {"input_ids": ids, "labels": labels, "use_cache": False}


def make_optimizer(model, job):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    options = {"foreach": {"foreach": True}, "fused": {"fused": True}, "loop": {"foreach": False}}[
        job["optimizer.impl"]
    ]
    if job.get("optimizer.name") == "sgd":
        return torch.optim.SGD(weights, momentum=job.get("optimizer.momentum", 0), **options)
    return torch.optim.AdamW(weights, amsgrad=job.get("optimizer.amsgrad", False), **options)


def distribute(model, job):
    """As one rank of a group whose collectives do nothing."""
    torch.distributed.init_process_group("fake", rank=0, world_size=job["launch.nproc"], store=FakeStore())
    if job.get("train.strategy") == "fsdp":
        mesh = torch.distributed.init_device_mesh("cpu", (job["launch.nproc"],))
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
    wrapped.register_comm_hook(None, noop_hook)
    return wrapped


def peak_of(config, job):
    with Peak([]):  # for its answers to `.item()`
        model = build(config, job)
    autocasts = job.get("train.autocast", job["train.precision"].endswith("-mixed"))
    with Peak(model.parameters(), resizes=job.get("train.strategy") == "fsdp") as peak:
        wrapped = distribute(model, job) if "launch.nproc" in job else model
        optimizer, peak.most = make_optimizer(model, job), 0
        for _ in range(STEPS):
            for _ in range(job.get("train.grad_accum", 1)):
                with torch.autocast("cpu", dtype=torch.bfloat16, enabled=autocasts):
                    outputs = wrapped(**make_batch(model, job))
                outputs.loss.backward()
                del outputs
            optimizer.step()
            optimizer.zero_grad()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return peak.most


def follow_cuda():
    gpu_operators.follow()
    torch.nn.Module._apply = lambda module, convert, recurse=True: _convert(module, convert)
    # It cannot read fake positions, and would build a mask that a real step does without.
    transformers.masking_utils.find_packed_sequence_indices = lambda position_ids: None
    transformers.masking_utils.is_tracing = lambda *tensors: False


def _convert(model, convert):
    """`Module.to` cannot swap a fake parameter's data. PEFT calls it on its adapters."""
    for module in model.modules():
        for name, old in module._parameters.items():
            if old is not None and (new := convert(old.detach())).dtype != old.dtype:
                module._parameters[name] = torch.nn.Parameter(new, old.requires_grad)
    return model


def main(device):
    import transformers.masking_utils

    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if device == "cuda":
        follow_cuda()
    for case in json.load(sys.stdin):
        getattr(transformers, case["config"]["architectures"][0])  # nothing may be imported among fake tensors
        with FakeTensorMode(allow_non_fake_inputs=True) if device == "cuda" else contextlib.nullcontext():
            print(peak_of(case["config"], case["job"]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
