"""A transformers model with random weights, from a folder that holds its config.json."""

import copy

import torch
import transformers
from loop import parser, train

p = parser()
p.add_argument("--seq", type=int, required=True)
p.add_argument("--attention", default="sdpa")
p.add_argument("--lora", type=int)
p.add_argument("--padded", action="store_true", help="half of the rows end in padding")
p.add_argument("--reference", action="store_true", help="a frozen copy scores each batch too")
args = p.parse_args()
config = transformers.AutoConfig.from_pretrained(args.name)
config.use_cache = False
config.decoder_start_token_id = config.pad_token_id = 0
kind = "Seq2SeqLM" if config.is_encoder_decoder else "MaskedLM" if "bert" in config.model_type else "CausalLM"
dtype = torch.bfloat16 if args.precision == "bf16-true" else torch.float32
with torch.device("cuda"):
    network = getattr(transformers, f"AutoModelFor{kind}").from_config(
        config, dtype=dtype, attn_implementation=args.attention
    )
reference = copy.deepcopy(network).eval().requires_grad_(False) if args.reference else None
if args.checkpoint:
    network.gradient_checkpointing_enable({"use_reentrant": False})
if args.lora:
    import peft

    network = peft.get_peft_model(network, peft.LoraConfig(r=args.lora, target_modules="all-linear"))


def loss_of(model):
    ids = torch.randint(5, config.vocab_size, (args.batch, args.seq)).cuda()
    mask = torch.ones(args.batch, args.seq, dtype=torch.long)
    if args.padded:
        mask[::2, args.seq // 2 :] = 0
    batch = {"input_ids": ids, "attention_mask": mask.cuda(), "labels": ids}
    with torch.no_grad():
        baseline = reference(**batch).loss if reference else 0
    return model(**batch).loss - baseline


train(network, loss_of, args)
