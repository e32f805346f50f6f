"""One ZeRO step of LoRA with a whole tower, and with a projector added to a text model, as in LLaVA.

deepspeed --module tests.support.tower_training FOLDER
"""

import sys
from pathlib import Path

import deepspeed
import torch
from safetensors.torch import save_file

from tests.support import multimodal as mm
from tests.support.models import lora, tiny_model, trained


def step(model, folder):
    """Saves the shards and the adapter in `run`, and all that was trained in `live`."""
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(parameters.values()), config=config
    )
    engine.backward(sum(parameter.square().sum() for parameter in parameters.values()))
    engine.step()
    engine.save_checkpoint(folder / "run", exclude_frozen_parameters=True)
    for name in ("run", "live"):
        model.save_pretrained(folder / name)
    whole = {name: p.detach().clone() for name, p in parameters.items() if "lora_" not in name}
    save_file(whole, folder / "live/vit.safetensors")


if __name__ == "__main__":
    root = Path(sys.argv[-1])
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
    deepspeed.init_distributed("gloo")
    step(mm.tuned(mm.tiny_multimodal("llava")), root / "tower")
    tiny_model().save_pretrained(root / "projector/base")
    text = trained(tiny_model(), lora())
    text.get_base_model().model.mm_projector = torch.nn.Sequential(torch.nn.Linear(4, 16))
    step(text, root / "projector")
