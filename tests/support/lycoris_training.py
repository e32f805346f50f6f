"""Runs beside LyCORIS: `save FOLDER` writes a base and adapters, `compare FOLDER` judges our results."""

import json
import sys
from pathlib import Path

import torch
from lycoris import create_lycoris
from safetensors.torch import load_file, save_file

VARIANTS = {
    "plain": {},
    "tucker": {"use_tucker": True},
    "rslora": {"rs_lora": True},
    "dora": {"dora_wd": True, "wd_on_output": True},
    "dora-on-inputs": {"dora_wd": True, "wd_on_output": False},
}
SETTINGS = {
    **{
        f"{algo}-{name}": {"algo": algo, **more}
        for algo in ("lora", "loha", "lokr")
        for name, more in VARIANTS.items()
    },
    "lokr-both": {"algo": "lokr", "decompose_both": True},
    "lokr-whole": {"algo": "lokr", "full_matrix": True},
    "lora-norms": {"algo": "lora", "train_norm": True},
    "full": {"algo": "full"},
}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_block = torch.nn.Sequential(torch.nn.Conv2d(30, 42, 3), torch.nn.Conv2d(42, 56, 1))
        self.last_norm = torch.nn.LayerNorm(56)
        self.out_layer = torch.nn.Linear(56, 36)

    def forward(self, images):
        return self.out_layer(self.last_norm(self.conv_block(images).flatten(2).mT))


def model_from(path):
    model = Model().eval()
    model.load_state_dict(load_file(path))
    return model


@torch.no_grad()
def output(model):
    return model(torch.randn(2, 30, 5, 5, generator=torch.Generator().manual_seed(0)))


def save(folder):
    torch.manual_seed(0)
    save_file(Model().state_dict(), folder / "base.safetensors")
    expected = {"base": output(model_from(folder / "base.safetensors"))}
    (folder / "adapters").mkdir()
    for name, settings in SETTINGS.items():
        model = model_from(folder / "base.safetensors")
        network = create_lycoris(
            model, 1.0, linear_dim=2, linear_alpha=3, conv_dim=2, conv_alpha=5, **settings
        )
        network.apply_to()
        with torch.no_grad():
            for parameter in network.parameters():
                parameter.add_(torch.randn_like(parameter) * 0.2)
        network.eval().save_weights(str(folder / f"adapters/{name}.safetensors"), torch.float32, {})
        expected[name] = output(model).contiguous()
    save_file(
        {name: values.contiguous() for name, values in expected.items()}, folder / "expected.safetensors"
    )


def compare(folder):
    """Each result's error, relative to the adapter's effect."""
    expected, errors = load_file(folder / "expected.safetensors"), {}
    for path in (*folder.glob("merged/*"), *folder.glob("rewritten/*")):
        model = model_from(path if path.parent.name == "merged" else folder / "base.safetensors")
        if path.parent.name == "rewritten":
            # LyCORIS cannot rebuild a network with DoRA on inputs from its weights alone.
            settings = SETTINGS[path.stem] | {"rs_lora": False, "linear_alpha": 2, "conv_alpha": 2}
            if settings["algo"] == "lora":  # Its core has been multiplied into A.
                settings["use_tucker"] = False
            network = create_lycoris(model, 1.0, linear_dim=2, conv_dim=2, **settings)
            network.apply_to()
            assert not network.eval().load_state_dict(load_file(path), strict=False).unexpected_keys
        effect = (expected[path.stem] - expected["base"]).norm()
        errors[f"{path.parent.name}/{path.stem}"] = float(
            (output(model) - expected[path.stem]).norm() / effect
        )
    (folder / "errors.json").write_text(json.dumps(errors))


if __name__ == "__main__":
    {"save": save, "compare": compare}[sys.argv[1]](Path(sys.argv[2]))
