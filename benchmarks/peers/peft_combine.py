"""peft's SVD of a sum, in the first layers: `peft_combine.py BASE LAYERS RANK OUTPUT ADAPTER...`."""

import sys
from pathlib import Path

import peft
import torch
import transformers

base, layers, rank, output, first, *others = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(
    base, dtype=torch.float32, num_hidden_layers=int(layers)
)
model = peft.PeftModel.from_pretrained(model, first, adapter_name="0")
# Given one adapter, peft skips the SVD and keeps the rank. So a lone one is passed as two halves.
weight = 1.0 if others else 0.5
for index, adapter in enumerate(others or [first], 1):
    model.load_adapter(adapter, adapter_name=str(index))
names = list(model.peft_config)
# The reduced SVD is faster than peft's default, and gives the same result.
model.add_weighted_adapter(
    names,
    [weight] * len(names),
    "default",
    combination_type="svd",
    svd_rank=int(rank),
    svd_full_matrices=False,
)
model.save_pretrained(Path(output), selected_adapters=["default"])
