"""Llama-shaped bf16 bases and all-linear adapters, with random values."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from benchmarks.harness import Bench

# Hidden size, intermediate size, layers, heads, key/value heads, vocabulary.
SHAPES = {
    "110M": (768, 2048, 10, 12, 4, 32000),
    "1.1B": (2048, 5632, 22, 32, 4, 32000),
    "11B": (4096, 14336, 48, 32, 8, 64000),
    "1.1B-layer": (2048, 5632, 1, 32, 4, 32000),
    "11B-layer": (4096, 14336, 1, 32, 8, 32000),
}
_SHARD_BYTES = 2_500_000_000


def base(bench: Bench, size: str = "1.1B") -> Path:
    return bench.made(f"base-{size}", "-m", __name__, "base", size)


def adapter(bench: Bench, size: str = "1.1B", rank: int = 16, dora: bool = False, seed: int = 1) -> Path:
    kind = "dora" if dora else "lora"
    return bench.made(f"{kind}-{size}-r{rank}-{seed}", "-m", __name__, kind, size, str(rank), str(seed))


def list_linear_shapes(size: str) -> dict[str, tuple[int, int]]:
    hidden, intermediate, layers, heads, key_heads, _ = SHAPES[size]
    keys = hidden // heads * key_heads
    block = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }
    return {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}


def _write_base(size: str, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig

    hidden, intermediate, layers, heads, key_heads, vocabulary = SHAPES[size]
    norms = [
        f"model.layers.{n}.{name}_layernorm" for n in range(layers) for name in ("input", "post_attention")
    ]
    shapes: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("model.embed_tokens", "lm_head"), (vocabulary, hidden)),
        **dict.fromkeys((*norms, "model.norm"), (hidden,)),
        **list_linear_shapes(size),
    }
    shards: list[list[str]] = [[]]
    filled = 0
    for name, shape in shapes.items():
        filled += 2 * torch.Size(shape).numel()
        if filled > _SHARD_BYTES * len(shards):
            shards.append([])
        shards[-1].append(name)
    # Drawing 11 billion numbers takes minutes, so tensors are windows of one pool, at random offsets.
    torch.manual_seed(0)
    pool = (torch.randn(vocabulary * hidden + 1_000_000) * 0.02).bfloat16()
    weight_map = {}
    for number, names in enumerate(shards, 1):
        file = (
            "model.safetensors"
            if len(shards) == 1
            else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        )
        tensors = {}
        for name in names:
            shape = torch.Size(shapes[name])
            values = pool[int(torch.randint(1_000_000, ())) :][: shape.numel()].reshape(shape)
            tensors[f"{name}.weight"] = values + 1 if len(shape) == 1 else values.clone()
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": filled}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        dtype="bfloat16",
    ).save_pretrained(folder)


def _write_adapter(size: str, rank: int, dora: bool, seed: int, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    tensors = {}
    shapes = list_linear_shapes(size)
    for name, (outputs, inputs) in shapes.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = torch.randn(rank, inputs) * 0.02
        tensors[f"base_model.model.{name}.lora_B.weight"] = torch.randn(outputs, rank) * 0.01
        if dora:
            lengths = 0.02 * inputs**0.5 * (1 + 0.05 * torch.randn(outputs))
            tensors[f"base_model.model.{name}.lora_magnitude_vector"] = lengths
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    targets = sorted({name.rpartition(".")[2] for name in shapes})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(
        json.dumps({**config, "target_modules": targets, "use_dora": dora})
    )


if __name__ == "__main__":
    kind, size, *numbers, path = sys.argv[1:]
    Path(path).mkdir(parents=True)
    if kind == "base":
        _write_base(size, Path(path))
    else:
        _write_adapter(size, int(numbers[0]), kind == "dora", int(numbers[1]), Path(path))
