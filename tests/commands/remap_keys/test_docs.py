import re

import numpy as np
import torch
from safetensors.torch import save_file

from tests.dialects.test_gguf import updates_in
from tests.support.docs import ROOT, run_examples
from tests.support.files import P, read_json, read_tensors, write_base
from tests.support.models import assert_same_logits, lora, tiny_model, trained
from tests.support.peft_loading import delta_weights, load_strictly, rewrite_keys

PAGE = "docs/remap-keys.md"


def test_the_manuals_examples_do_what_it_says(tmp_path):
    model = tiny_model()
    wrapped = trained(model, lora(target_modules=["q_proj", "v_proj"]))
    model.save_pretrained(tmp_path / "model")
    wrapped.save_pretrained(tmp_path / "run/checkpoint-500")
    rewrite_keys(tmp_path / "run/checkpoint-500", lambda key: f"_orig_mod.{key}")
    save_file(wrapped.state_dict(), tmp_path / "whole.safetensors")
    moved = {key.replace("model.", "model.language_model."): t for key, t in model.state_dict().items()}
    save_file(moved, write_base(tmp_path / "multimodal", model_type="llava") / "model.safetensors")
    (tmp_path / "rules.yaml").write_text(re.search(r"```yaml\n(.*?)```", (ROOT / PAGE).read_text(), re.S)[1])

    run_examples(PAGE, tmp_path)

    for name in ("adapter", "folded", "for-old-peft", "from-mlx"):
        assert_same_logits(load_strictly(model, tmp_path / name), wrapped)
    folded = read_json(tmp_path / "folded/adapter_config.json")
    assert folded["lora_alpha"] == folded["r"]
    assert "lora_bias" not in read_json(tmp_path / "for-old-peft/adapter_config.json")
    assert not (tmp_path / "renamed-adapter").exists()

    deltas = delta_weights(wrapped)
    smaller = delta_weights(load_strictly(model, tmp_path / "smaller"))
    torch.testing.assert_close(smaller, {name: delta for name, delta in deltas.items() if "q_proj" in name})
    in_gguf = updates_in(tmp_path / "adapter.gguf")["blk.0.attn_v.weight"]
    np.testing.assert_allclose(in_gguf, deltas["model.layers.0.self_attn.v_proj"].detach(), atol=1e-5)
    adapter = read_tensors(tmp_path / "adapter")
    served = {key.replace(f"{P}model.", f"{P}model.language_model."): t for key, t in adapter.items()}
    torch.testing.assert_close(read_tensors(tmp_path / "served"), served)

    state = model.state_dict()
    torch.testing.assert_close(read_tensors(tmp_path / "clean"), state)
    renamed = {key.replace("model.", "backbone."): tensor for key, tensor in state.items()}
    torch.testing.assert_close(read_tensors(tmp_path / "renamed"), renamed)
    by_file = read_tensors(tmp_path / "by-file")
    assert torch.equal(
        by_file["backbone.layers.0.attn.wq.weight"], state["model.layers.0.self_attn.q_proj.weight"]
    )
    assert not any("norm" in key for key in by_file)
