"""Runs ms-swift: `python swift_lora_llm.py FOLDER...`, each with `base`, `inputs.pt` and `ours` in it.

Loads `ours` with the `lora_llm` tuner, and trains and saves `theirs` with it. Both leave their logits.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from swift.model import get_model_info_meta
from swift.model.register import _set_property
from swift.tuner_plugin import tuners_map
from transformers import AutoConfig, AutoModelForImageTextToText

SWIFT_TYPES = {"llava": "llava1_5_hf", "qwen2_vl": "qwen2_vl", "idefics3": "idefics3"}


def load_base(path):
    """As swift's own loading leaves a model, but with no processor, which the tiny models lack."""
    model = AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32)
    model_type = SWIFT_TYPES[AutoConfig.from_pretrained(path).model_type]
    model.model_info, model.model_meta = get_model_info_meta(str(path), model_type=model_type)
    # Its loader adds these shortcuts under transformers 5, but for `connector`, which the tuner needs too.
    for name in (
        "language_model",
        "vision_tower",
        "multi_modal_projector",
        "visual",
        "vision_model",
        "connector",
    ):
        _set_property(model, name)
    return model


def main(folder):
    tuner, inputs = tuners_map["lora_llm"], torch.load(folder / "inputs.pt")
    ours = tuner.from_pretrained(load_base(folder / "base"), str(folder / "ours")).eval()
    torch.save(ours(**inputs).logits, folder / "ours.pt")

    arguments = SimpleNamespace(task_type="causal_lm", lora_rank=2, lora_alpha=6)
    theirs = tuner.prepare_model(arguments, load_base(folder / "base")).eval()
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) * 0.3 / theirs.config.text_config.hidden_size**0.75)
    tuner.save_pretrained(theirs, str(folder / "theirs"))
    torch.save(theirs(**inputs).logits, folder / "theirs.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for argument in sys.argv[1:]:
        main(Path(argument))
