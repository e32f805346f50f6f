"""Trains LoRAs on SmolLM2 and compares their bfloat16 merges with them: `rounding_study.py FOLDER`.

All models compute in float32 on text that training did not see, so only the stored weights differ.
"""

import shutil
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers
from huggingface_hub import snapshot_download

import adapterctl

LEARNING_RATES = (1e-5, 5e-5, 3e-4)
STEPS, LENGTH, SEEDS = 20, 64, 3

folder = Path(sys.argv[1])
shutil.rmtree(folder, ignore_errors=True)
transformers.logging.disable_progress_bar()
base = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.txt", "*.safetensors"])
tokens = transformers.AutoTokenizer.from_pretrained(base)(topics["specialnames"][:20_000]).input_ids
lines = torch.tensor(tokens[: (STEPS + 8) * LENGTH]).reshape(-1, LENGTH)


def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype="float32")


@torch.no_grad()
def predict(model):
    return model(lines[STEPS:]).logits.double().log_softmax(-1)


def train(rate):
    torch.manual_seed(0)
    model = peft.get_peft_model(load(base), peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    for line in lines[:STEPS]:
        model(line[None], labels=line[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def measure_update(model):
    layers = [layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.Linear)]
    update = sum(layer.get_delta_weight("default").square().sum() for layer in layers)
    return float(update / sum(layer.weight.square().sum() for layer in layers)) ** 0.5


def measure_divergence(found, wanted):
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


def measure_merge(wanted, **options):
    """The report's two figures, the share of the effect on the outputs, and the relative divergence."""
    report = adapterctl.merge(folder / "adapter", base=base, output=folder / "merged", force=True, **options)
    found, learned = predict(load(folder / "merged")), wanted - untrained
    kept = (wanted.exp() * (found - untrained) * learned).sum() / (wanted.exp() * learned**2).sum()
    divergence = measure_divergence(found, wanted) / measure_divergence(untrained, wanted)
    return report.rounding.survived, report.rounding.error, float(kept), divergence


untrained = predict(load(base))
print("\n### Rounding to bfloat16: SmolLM2-135M, r=16\n")
print(
    "| Learning rate | Update over weights | Rounding | Survived | Error | Effect kept | KL over the base's |"
)
print("|--:|--:|---|--:|--:|--:|--:|")
for rate in LEARNING_RATES:
    model = train(rate)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    wanted, size = predict(model), measure_update(model)
    draws = [measure_merge(wanted, seed=seed) for seed in range(SEEDS)]
    rows = {
        "nearest": measure_merge(wanted, rounding="nearest"),
        "auto": map(statistics.mean, zip(*draws, strict=True)),
    }
    for name, (survived, error, kept, divergence) in rows.items():
        figures = f"{survived:.0%} | {error:.0%} | {kept:.1%} | {divergence:.2%}"
        print(f"| {rate:g} | {size:.1e} | {name} | {figures} |", flush=True)
