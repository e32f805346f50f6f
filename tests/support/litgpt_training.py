"""Runs litgpt's LoRA: `python litgpt_training.py FOLDER...`, each with `base` and `case.json` in it.

It saves `run` as litgpt's script does, and the logits of litgpt's own model.
"""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import lightning
import litgpt
import torch
import transformers
import yaml
from litgpt import lora
from litgpt.finetune.lora import save_lora_checkpoint
from litgpt.scripts import convert_hf_checkpoint as convert
from litgpt.utils import save_config


def main(folder):
    case, run = json.loads((folder / "case.json").read_text()), folder / "run"
    plain = litgpt.Config.from_name(case["name"], **case["sizes"])
    config = lora.Config(**dataclasses.asdict(plain), **case["lora"])
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    weights, stored = {}, base.state_dict()
    if base.config.model_type == "gpt_neox":
        stored["embed_out.weight"] = stored.pop("lm_head.weight", stored.get("embed_out.weight"))
        convert.copy_weights_gpt_neox(plain, weights, stored)
    else:
        copy = convert.copy_weights_phi if "phi" in base.config.model_type else convert.copy_weights_hf_llama
        copy(plain, {}, weights, stored)
    model = lora.GPT(config).eval()
    assert all("lora_" in key for key in model.load_state_dict(weights, strict=False).missing_keys)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.3)
    run.mkdir()
    save_lora_checkpoint(lightning.Fabric(accelerator="cpu", devices=1), model, run / "lit_model.pth.lora")
    save_config(plain, run)
    shutil.copy(folder / "base/config.json", run)
    (run / "hyperparameters.yaml").write_text(yaml.safe_dump(case["lora"]))
    torch.save(model(torch.tensor(case["tokens"])).detach(), folder / "logits.pt")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        main(Path(argument))
