"""Train transformers models as job keys describe, and print torch's peaks. `sweep` runs it on the virtual GPU.

It reads a JSON list of `{"config": ..., "job": ...}` from stdin and answers each with one line.
"""

import gc
import json
import os
import sys
import traceback
import warnings

import peft
import torch
import transformers

from benchmarks.gpu_memory import parallel, trl_steps
from preflight.runner.agent.substitutes import device, groups

STEPS = 2  # the second one starts with the optimizer's state


def build(config, job):
    """Make the model on the GPU, with random weights."""
    config = transformers.AutoConfig.for_model(**config)
    config.use_cache = False
    model_class = getattr(transformers, config.architectures[0])
    precision, method = job["train.precision"], job.get("model.method", "full")
    is_half = precision.endswith("-true") or (precision != "fp32" and method != "full")
    is_fused = model_class._supports_sdpa and job.get("train.attention") != "eager"
    with torch.device("cuda"):
        model = model_class._from_config(config, attn_implementation="sdpa" if is_fused else "eager")
    model = model.to(torch.bfloat16 if is_half else torch.float32).train()
    if method == "qlora":
        quantize(model, job)
    if job.get("train.activation_checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if method != "full":
        return add_adapters(model, job)
    if "model.trained_layers" in job:
        model.requires_grad_(False).model.layers[-job["model.trained_layers"] :].requires_grad_(True)
    return model


def quantize(model, job):
    import bitsandbytes as bnb

    bits = job.get("model.quant_bits", 4)
    for name, old in list(model.base_model.named_modules()):
        if not isinstance(old, torch.nn.Linear):
            continue
        shape = (old.in_features, old.out_features, old.bias is not None)
        with torch.device("meta"):
            if bits == 4:
                new = bnb.nn.Linear4bit(*shape, compute_dtype=torch.bfloat16, quant_type="nf4")
            else:
                new = bnb.nn.Linear8bitLt(*shape, has_fp16_weights=False)
        options = {"quant_type": "nf4", "compress_statistics": job.get("model.double_quant", False), "module": new}
        if bits == 4:
            new.weight = bnb.nn.Params4bit(old.weight.data, requires_grad=False, **options).to("cuda")
        else:
            new.weight = bnb.nn.Int8Params(old.weight.data, requires_grad=False)._quantize("cuda")
        new.bias = old.bias
        model.base_model.set_submodule(name, new)
    setattr(model, f"is_loaded_in_{bits}bit", True)
    if job.get("model.kbit_upcast", True):
        peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)


def add_adapters(model, job):
    settings = peft.LoraConfig(
        r=job["model.lora_rank"],
        target_modules=job["model.lora_targets"],
        lora_dropout=job.get("model.lora_dropout", 0),
        modules_to_save=job.get("model.saved_modules"),
    )
    with torch.device("cuda"):
        adapted = peft.get_peft_model(model, settings)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.to(getattr(torch, job["model.lora_dtype"]))
    return adapted if "train.objective" in job else model


def make_batch(model, job, size):
    config = model.config
    one_label = torch.zeros(size, dtype=torch.int64, device="cuda")
    if model.main_input_name == "pixel_values":
        pixels = torch.zeros(size, 3, config.image_size, config.image_size, dtype=model.dtype, device="cuda")
        return {"pixel_values": pixels, "labels": one_label}
    ids = torch.randint(5, 100, (size, job["train.seq_len"])).cuda()
    if model.main_input_name == "input_features":
        shape = (size, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": torch.zeros(shape, dtype=model.dtype, device="cuda"), "labels": ids}
    return {"input_ids": ids, "labels": one_label if "ForSequenceClassification" in type(model).__name__ else ids}


def make_optimizer(model, job):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    name, impl = job.get("optimizer.name", "adamw"), job["optimizer.impl"]
    options = {"fused": True} if impl == "fused" else {"foreach": impl == "foreach"}
    if name == "adamw_8bit":
        import bitsandbytes as bnb

        return bnb.optim.AdamW8bit(weights)
    if name == "adafactor":
        return torch.optim.Adafactor(weights, **options)
    if name == "sgd":
        return torch.optim.SGD(weights, momentum=job.get("optimizer.momentum", 0), **options)
    return torch.optim.AdamW(weights, **options)


def train(model, job):
    trainer = parallel.trainer_of(model, job, make_optimizer)
    autocasts = job.get("train.autocast", job["train.precision"].endswith("-mixed"))
    forget_setup()
    for _ in range(STEPS):
        batches = job.get("train.grad_accum", 1)
        for number in range(1, batches + 1):
            with trainer.accumulating(is_last=number == batches):
                with torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
                    loss = trainer.loss(make_batch(model, job, job["train.batch_size"]))
                trainer.backward(loss)
            del loss
        trainer.step()
    if size := job.get("train.eval_batch_size"):
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
            model.eval()
            trainer.loss(make_batch(model, job, size))


def forget_setup():
    """Real scripts load and shard their weights piece by piece, so building them whole is no part of the peak."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def peaks_of(config, job):
    os.environ.update(WORLD_SIZE=str(job.get("launch.nproc", 1)), LOCAL_RANK="0" if "launch.nproc" in job else "-1")
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    left, kept = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()  # what earlier cases never freed
    if "train.objective" in job:
        trainer = trl_steps.trainer_of(lambda keys: build(config, keys), job, STEPS)
        forget_setup()
        trainer.train()
    else:
        train(build(config, job), job)
    return {"allocated": torch.cuda.max_memory_allocated() - left, "reserved": torch.cuda.max_memory_reserved() - kept}


def main():
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print too
    device.install()
    groups.install(lambda *_: None)
    linear = torch.nn.functional.linear
    for case in json.load(sys.stdin):
        torch.nn.functional.linear = linear  # ZeRO-3 replaces it for good
        try:
            peaks = peaks_of(**case)
        except Exception:
            traceback.print_exc()
            peaks = None
        print(json.dumps(peaks), file=answers, flush=True)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
