"""`make demo`: trains a LoRA on a tiny random model, then inspects, merges and audits it in ./demo."""

import logging
import shutil
import subprocess
import sys
from pathlib import Path

# As they are imported, bitsandbytes and DeepSpeed warn that there is no GPU. The demo needs none.
logging.disable(logging.WARNING)

import peft  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

folder = Path("demo")
for name in ("base", "adapter", "merged"):
    shutil.rmtree(folder / name, ignore_errors=True)

torch.manual_seed(0)
transformers.logging.disable_progress_bar()
sizes = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()
model.save_pretrained(folder / "base")

config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
model = peft.get_peft_model(model.float(), config)
optimizer = torch.optim.AdamW(
    [parameter for parameter in model.parameters() if parameter.requires_grad], 3e-3
)
text = torch.tensor([list(b"An adapter is a small change to a large model.")])
for _ in range(20):
    model(text, labels=text).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained(folder / "adapter")

for line in (
    "inspect demo/adapter --base demo/base --stats",
    "merge demo/adapter --base demo/base -o demo/merged",
    "check demo/adapter --base demo/base --merged demo/merged",
):
    print(f"\n$ adapterctl {line}", flush=True)
    subprocess.run([sys.executable, "-m", "adapterctl", *line.split()], check=True)
