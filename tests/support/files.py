"""Checkpoints written tensor by tensor, for cases that no library would save."""

import json
import subprocess
import sys

import torch
from safetensors.torch import load_file, save_file

P = "base_model.model."
Q = "model.layers.0.self_attn.q_proj"
UP = "model.layers.0.mlp.up_proj"


def random(*shape, seed=0, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def factors(module=Q, outputs=8, inputs=8, rank=2, seed=0, prefix=P):
    return {
        f"{prefix}{module}.lora_A.weight": random(rank, inputs, seed=seed) / 4,
        f"{prefix}{module}.lora_B.weight": random(outputs, rank, seed=seed + 1) / 4,
    }


def write_adapter(folder, tensors=None, **config):
    """A healthy rank-2 adapter for `write_base`, unless the arguments say otherwise."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        factors() if tensors is None else tensors, folder / "adapter_model.safetensors", {"format": "pt"}
    )
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"], **config}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def write_base(folder, changes=None, dtype=torch.bfloat16, **config):
    """A one-layer Llama: hidden 8, intermediate 12, vocabulary 16. A change of None removes a tensor."""
    shapes = {
        "model.embed_tokens": (16, 8),
        **{f"model.layers.0.self_attn.{name}_proj": (8, 8) for name in "qkvo"},
        **{f"model.layers.0.mlp.{name}_proj": (12, 8) for name in ("gate", "up")},
        "model.layers.0.mlp.down_proj": (8, 12),
        **{f"model.layers.0.{name}_layernorm": (8,) for name in ("input", "post_attention")},
        "model.norm": (8,),
        "lm_head": (16, 8),
    }
    tensors = {
        f"{name}.weight": random(*shape, seed=i, dtype=dtype) / 4
        for i, (name, shape) in enumerate(shapes.items())
    }
    tensors = {name: tensor for name, tensor in (tensors | (changes or {})).items() if tensor is not None}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    defaults = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False}
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 12,
        "vocab_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    (folder / "config.json").write_text(json.dumps(defaults | sizes | config))
    return folder


def read_tensors(path):
    """All tensors of a file, or of a folder's files, as the safetensors library reads them."""
    files = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def read_json(path):
    return json.loads(path.read_text())


def snapshot(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


PROVENANCE = {"README.md", "adapterctl_receipt.json"}
"""What a merge adds to the base's files. They name its inputs."""


def modules_imported_by(*arguments):
    """The top-level modules that a successful command line imports in a fresh process."""
    command = [sys.executable, "-X", "importtime", "-m", "adapterctl", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
