"""One ZeRO-3 step of LoRA training, saved with its frozen weights: `deepspeed zero_run.py BASE FOLDER`."""

import sys

import deepspeed
import peft
import torch
import transformers

base, folder = sys.argv[-2:]
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(p for p in model.parameters() if p.requires_grad),
    config={
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**6},
    },
)
tokens = torch.arange(4)[None]
engine.backward(engine(input_ids=tokens, labels=tokens).loss)
engine.step()
engine.save_checkpoint(folder)
if torch.distributed.get_rank() == 0:
    model.peft_config["default"].save_pretrained(folder)
