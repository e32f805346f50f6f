import re

import torch
from safetensors.torch import save_file

from tests.support.docs import ROOT, run_examples
from tests.support.files import P, read_tensors, write_base
from tests.support.models import assert_same_logits, lora, tiny_model, trained
from tests.support.peft_loading import load_strictly, rewrite_keys

PAGE = "docs/remap-keys.md"


def test_the_manuals_examples_run(tmp_path):
    model = tiny_model()
    wrapped = trained(model, lora(target_modules=["q_proj", "v_proj"]))
    model.save_pretrained(tmp_path / "model")
    wrapped.save_pretrained(tmp_path / "run/checkpoint-500")
    rewrite_keys(tmp_path / "run/checkpoint-500", lambda key: f"_orig_mod.{key}")
    save_file(wrapped.state_dict(), tmp_path / "whole.safetensors")
    moved = {key.replace("model.", "model.language_model."): t for key, t in model.state_dict().items()}
    save_file(moved, write_base(tmp_path / "multimodal", model_type="llava") / "model.safetensors")
    (tmp_path / "rules.yaml").write_text(re.search(r"```yaml\n(.*?)```", (ROOT / PAGE).read_text(), re.S)[1])

    assert run_examples(PAGE, tmp_path) == 12
    for name in ("adapter", "folded", "for-old-peft", "from-mlx"):
        assert_same_logits(load_strictly(model, tmp_path / name), wrapped)
    torch.testing.assert_close(read_tensors(tmp_path / "clean"), model.state_dict())
    assert all(key.startswith(f"{P}model.language_model.") for key in read_tensors(tmp_path / "served"))
    assert "backbone.layers.0.attn.wq.weight" in read_tensors(tmp_path / "by-file")
