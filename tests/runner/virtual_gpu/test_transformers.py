"""What is stood in for under transformers and diffusers. Importing them is slow, so a test makes several checks."""

import hashlib
import http.server
import json
import os
import threading
from pathlib import Path

import pytest
import torch

from preflight.runner.agent.substitutes import blanks, generation, stand_ins
from preflight.runner.agent.substitutes.weights import hub, missing
from tests.runner.virtual_gpu.harness import on_virtual_gpu

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def folder_with(name, config):
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(config))
    return name


def use_this_folder():
    hub.in_folder = missing.in_folder = os.path.abspath


@on_virtual_gpu(needs=["transformers", "kernels"], HF_HUB_OFFLINE="1")
def test_a_config_is_enough_to_load_and_train_offline():
    from transformers import AutoModelForCausalLM

    use_this_folder()
    options = {"attn_implementation": "flash_attention_2", "device_map": "cuda", "output_loading_info": True}
    model, loading = AutoModelForCausalLM.from_pretrained(folder_with("llama", LLAMA), **options)
    assert not loading["missing_keys"] and not loading["unexpected_keys"] and os.listdir("llama") == ["config.json"]
    ids = torch.ones(2, 64, dtype=torch.long, device="cuda")
    for mask in (None, torch.ones_like(ids).tril(62)):
        model.train()(ids, attention_mask=mask, labels=ids).loss.backward()
    assert model.model.layers[0].self_attn.k_proj.weight.grad is not None
    assert stand_ins.noted[:2] == ["the weights of llama", "flash-attn, which is not installed"]

    model = AutoModelForCausalLM.from_pretrained("llama", dtype=torch.float32)
    assert blanks.ledger.counted() >= 2 * model.lm_head.weight.nbytes  # they were cast from the config's type

    experts = LLAMA | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_key_value_heads": 2}
    model, loading = AutoModelForCausalLM.from_pretrained(folder_with("moe", experts), output_loading_info=True)
    assert not loading["missing_keys"] and all(map(blanks.is_blank, model.parameters()))

    Path(folder_with("half", LLAMA), "model-00001-of-00002.safetensors").write_bytes(b"part of a checkpoint")
    for name in ("half", "lama"):
        with pytest.raises(OSError):
            AutoModelForCausalLM.from_pretrained(name)


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the folder `served` as the model me/open, and its config alone as me/gated."""

    sent = 0

    def do_HEAD(self):
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        path = Path("served", name)
        if not self.path.startswith(("/me/open/", "/me/gated/")):
            return self.refuse(404, "RepoNotFound")
        if self.path.startswith("/me/gated/") and name != "config.json":
            return self.refuse(403, "GatedRepo")
        if not path.is_file():
            return self.refuse(404, "EntryNotFound")
        content = path.read_bytes()
        if "Range" in self.headers:
            content = content[: int(self.headers["Range"].rpartition("-")[2]) + 1]
        self.answer(200, {"ETag": hashlib.sha256(name.encode()).hexdigest(), "Content-Length": len(content)})
        return content

    def do_GET(self):
        Hub.sent += self.wfile.write(self.do_HEAD() or b"")

    def refuse(self, status, code):
        self.answer(status, {"X-Error-Code": code, "Content-Length": 0})

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": "a" * 40}).items():
            self.send_header(name, value)
        self.end_headers()


@on_virtual_gpu(needs=["transformers"], HF_HUB_OFFLINE="0", USE_HUB_KERNELS="NO", HF_HUB_CACHE="cache")
def test_only_the_header_of_a_hub_model_is_fetched():
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    use_this_folder()
    LlamaForCausalLM(LlamaConfig.from_dict(LLAMA)).save_pretrained("served")
    model = AutoModelForCausalLM.from_pretrained("me/open")
    assert blanks.is_blank(model.lm_head.weight) and stand_ins.noted == ["the weights of me/open"]
    assert Hub.sent < 20_000 < os.path.getsize("served/model.safetensors")
    assert [path.name for path in Path("cache").rglob("*") if path.is_file() and path.stat().st_size > 20_000] == []
    for name in ("me/gated", "me/opne"):
        with pytest.raises(OSError):
            AutoModelForCausalLM.from_pretrained(name)


@on_virtual_gpu(needs=["diffusers"], HF_HUB_OFFLINE="1")
def test_a_diffusers_model_loads_from_its_config():
    from diffusers import AutoencoderKL

    use_this_folder()
    os.mkdir("pipeline")
    folder_with("pipeline/vae", {"_class_name": "AutoencoderKL"})
    model = AutoencoderKL.from_pretrained("pipeline", subfolder="vae")
    assert all(map(blanks.is_blank, model.parameters())) and stand_ins.noted == ["the weights of pipeline/vae"]
    with pytest.raises(OSError):
        AutoencoderKL.from_pretrained("pipeline", subfolder="vea")


@on_virtual_gpu(needs=["transformers"])
def test_generation_skips_its_middle_and_keeps_its_peaks():
    import transformers

    def generate(model):
        calls = []
        hook = model.register_forward_pre_hook(lambda *_: calls.append(1))
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        ids = torch.full((256, 8), 5, device="cuda")
        shape = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=100, eos_token_id=None).shape
        hook.remove()
        return len(calls), shape, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()

    sliding = transformers.MistralConfig.from_dict(LLAMA | {"sliding_window": 32, "num_key_value_heads": 4})
    t5 = transformers.T5Config(vocab_size=512, num_layers=1, num_heads=4, decoder_start_token_id=0)
    with torch.device("cuda"):
        models = [
            transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(LLAMA)),
            transformers.MistralForCausalLM(sliding),
            transformers.T5ForConditionalGeneration(t5),
        ]
    generate(models[0])  # cuBLAS takes its workspace
    fast = [generate(model.eval()) for model in models]
    generation.LEAST_SKIPPED_TOKENS = 1000
    for (calls, shape, allocated, reserved), model in zip(fast, models, strict=True):
        slow = generate(model)
        assert calls <= 5 and slow[0] >= 100 and shape == slow[1]
        assert allocated == pytest.approx(slow[2], rel=0.03), (allocated, slow)
        assert reserved > 0.5 * slow[3], (reserved, slow)


@on_virtual_gpu()
def test_flash_attention_is_stood_in_for_only_where_it_is_needed():
    import importlib.util

    with pytest.raises(ImportError):
        import flash_attn
    assert not importlib.util.find_spec("flash_attn") and not stand_ins.noted
    import flash_attn

    qkv = torch.empty(2, 4096, 3, 8, 60, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    flash_attn.flash_attn_qkvpacked_func(qkv, causal=True).sum().backward()
    assert qkv.grad.shape == qkv.shape and torch.cuda.max_memory_allocated() < 10 * qkv.nbytes
