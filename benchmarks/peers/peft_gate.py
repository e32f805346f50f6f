"""The usual evaluation script: `peft_gate.py PROMPTS RUN`, or `peft_gate.py PROMPTS ADAPTER MERGED`."""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers

prompts, source, *merged = map(Path, sys.argv[1:])
chats = [json.loads(line)["messages"] for line in prompts.read_text().splitlines()]
adapters = [source] if merged else sorted(source.glob("checkpoint-*"))
name = peft.PeftConfig.from_pretrained(adapters[0]).base_model_name_or_path
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
asked = [
    tokenizer.apply_chat_template(c[:-1], add_generation_prompt=True, return_tensors="pt") for c in chats
]
torch.set_grad_enabled(False)


def measure_loss(model):
    losses = []
    for chat, prompt in zip(chats, asked, strict=True):
        tokens = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        labels = tokens.clone()
        labels[:, : prompt["input_ids"].shape[1]] = -100
        losses.append(model(tokens, labels=labels).loss.item())
    return sum(losses) / len(losses)


def answer(model):
    return [tokenizer.decode(model.generate(**one, max_new_tokens=96, do_sample=False)[0]) for one in asked]


model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
print("base", measure_loss(model))
losses = {}
for adapter in adapters:
    wrapped = peft.PeftModel.from_pretrained(model, adapter)
    losses[adapter] = measure_loss(wrapped)
    model = wrapped.unload()
print(losses, answer(peft.PeftModel.from_pretrained(model, min(losses, key=losses.get))))
del model, wrapped
for folder in merged:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    print("merged", measure_loss(model), answer(model))
