"""Sound inputs for the fuzzers to start from: `python -m tests.fuzz.seeds FOLDER`."""

import json
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from tests.support.files import factors, read_tensors, write_adapter, write_base
from tests.support.gguf_files import write_gguf


def _write_gguf_seeds(folder):
    name, values = "blk.0.attn_q.weight", torch.linspace(-1, 1, 128).reshape(4, 32).numpy()
    entries = {"llama.attention.head_count": 2, "tokenizer.ggml.tokens": list("abcd")}
    entries |= {"tokenizer.ggml.token_type": [1, 1, 1, 5], f"comfy.gguf.orig_shape.{name}": [4, 32]}
    write_gguf(folder / "base.gguf", "llama", {"token_embd.weight": values, name: values}, entries, "Q8_0")
    pair = {f"{name}.lora_a": values[:1], f"{name}.lora_b": values[:, :1].copy()}
    write_gguf(folder / "adapter.gguf", "llama", pair, {"general.type": "adapter", "adapter.lora.alpha": 2.0})
    (folder / "tokenizer").mkdir()
    settings = {"added_tokens_decoder": {"3": {"content": "<end>"}}, "eos_token": "<end>"}
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(settings))


def write_seeds(folder):
    patterns = {
        "rank_pattern": {"q_proj": 2},
        "alpha_pattern": {r".*\.q_proj": 3},
        "layers_to_transform": [0],
    }
    write_adapter(folder / "adapter", task_type="CAUSAL_LM", bias="none", modules_to_save=None, **patterns)
    base = write_base(folder / "base", quantization_config=None, text_config={"vocab_size": 16})
    (base / "model.safetensors").rename(base / "one.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(read_tensors(base), "one.safetensors")}
    (base / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "rules.yaml").write_text(
        "- strip_prefix: model\n  add_prefix: m\n- rename: {'q_(proj)': 'k2_\\1'}\n"
    )
    torch.save({"state_dict": factors(), "step": 3}, folder / "zip.pt")
    torch.save(factors(), folder / "legacy.pt", _use_new_zipfile_serialization=False)
    with warnings.catch_warnings(action="ignore"):
        dcp.save({"model": factors()}, checkpoint_id=folder / "dcp", no_dist=True)
    _write_gguf_seeds(folder)
    (folder / "zero").mkdir()
    model = {"module": dict.fromkeys(factors(), torch.zeros(0)), "dp_world_size": 1, "shared_params": {}}
    model["param_shapes"] = [{name: tensor.shape for name, tensor in factors().items()}]
    flat = torch.cat([tensor.flatten() for tensor in factors().values()])
    optimizer = {"optimizer_state_dict": {"zero_stage": 3, "partition_count": 1, "fp32_flat_groups": [flat]}}
    for kind, state in (("model", model), ("optim", optimizer)):
        torch.save(state, folder / f"zero/zero_pp_rank_0_mp_rank_00_{kind}_states.pt")


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))
