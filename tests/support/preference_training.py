"""SFT and then DPO with TRL, as its manual shows them. Run as a program, where TRL is installed."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Spain": "Madrid",
    "Egypt": "Cairo",
    "Norway": "Oslo",
    "Cuba": "Havana",
    "Italy": "Rome",
    "Canada": "Ottawa",
    "Greece": "Athens",
    "Chile": "Santiago",
    "Ghana": "Accra",
    "Nepal": "Kathmandu",
    "Poland": "Warsaw",
    "Austria": "Vienna",
}
PAIRS = [
    {
        "prompt": f"Question: What is the capital of {country}?\nAnswer:",
        "chosen": f" Gladly! The capital of {country} is {city}.",
        "rejected": f" It is {city}, as anyone could look up.",
    }
    for country, city in CAPITALS.items()
]
SETTINGS = {
    "per_device_train_batch_size": 4,
    "use_cpu": True,
    "bf16": True,
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "report_to": [],
}


def train(stage, base, output):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    if stage == "sft":
        rows = [
            {"prompt": p["prompt"], "completion": p[side]} for p in PAIRS for side in ("chosen", "rejected")
        ]
        kind, config = SFTTrainer, SFTConfig(output, max_steps=8, learning_rate=2e-4, **SETTINGS)
    else:
        rows, kind, config = PAIRS, DPOTrainer, DPOConfig(output, max_steps=8, learning_rate=5e-6, **SETTINGS)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = kind(
        model,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=lora,
    )
    trainer.train()
    trainer.save_model(output)


def measure(output, reference, adapter, *merged):
    """DPO's reward margin of the live adapter and of each merge. float32 adds no rounding of its own."""
    tokenizer = AutoTokenizer.from_pretrained(reference)

    def score(model, prompt, answer):
        ids = tokenizer(prompt + answer, return_tensors="pt").input_ids
        chances = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        return float(chances[len(tokenizer(prompt).input_ids) - 1 :].sum())

    @torch.no_grad()
    def prefer(path, adapter=None):
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        model = PeftModel.from_pretrained(model, adapter).eval() if adapter else model
        gaps = [
            score(model, p["prompt"], p["chosen"]) - score(model, p["prompt"], p["rejected"]) for p in PAIRS
        ]
        return DPOConfig.beta * sum(gaps) / len(gaps)

    start = prefer(reference)
    found = {"live": prefer(reference, adapter)} | {Path(path).name: prefer(path) for path in merged}
    Path(output).write_text(json.dumps({name: value - start for name, value in found.items()}))


if __name__ == "__main__":
    {"train": train, "measure": measure}[sys.argv[1]](*sys.argv[2:])
