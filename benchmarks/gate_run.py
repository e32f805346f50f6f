"""Makes a run of ten checkpoints, its evaluation file and its merge: `gate_run.py FOLDER`."""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers

import adapterctl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

folder = Path(sys.argv[1])
chats = [
    [
        {"role": "user", "content": f"What is {a} plus {b}?"},
        {"role": "assistant", "content": f"The sum of {a} and {b} is {a + b}."},
    ]
    for a in range(2, 9)
    for b in range(3, 9)
]
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 1e-3)
for step, chat in enumerate(chats[:10], 1):
    tokens = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    model.save_pretrained(folder / f"run/checkpoint-{step}")
(folder / "eval.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats[10:]))
adapterctl.merge(folder / "run/checkpoint-10", output=folder / "merged")
