"""An adapter gets the names and the layout of experts that its base's own class has."""

import pytest
import torch
import transformers as tf

import adapterctl
from tests.support.files import P, random, write_adapter
from tests.support.models import assert_same_logits, load, lora, trained
from tests.support.peft_loading import load_strictly
from tests.sweep.tiny import tiny_model


@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
def test_text_adapter_moves_into_the_multimodal_model(task, tmp_path):
    base, adapter, output = (tmp_path / name for name in ("base", "adapter", "out"))
    tiny_model("qwen3_5").save_pretrained(base)
    text = tf.AutoModelForCausalLM.from_pretrained(base)
    wrapped = trained(text, lora(task_type=task, target_modules=["up_proj"]))
    wrapped.save_pretrained(adapter)
    assert "wrong-names" in [one.code for one in adapterctl.check(adapter, base=base, for_="peft").findings]
    adapterctl.remap_keys(adapter, base=base, output=output)
    assert_same_logits(load_strictly(load(base), output), wrapped)


@pytest.mark.parametrize("roles", [["up_proj"], ["up_proj", "down_proj"]])
def test_experts_without_a_gate_are_fused(roles, tmp_path):
    base, output = tmp_path / "base", tmp_path / "out"
    tiny_model("nemotron_h").save_pretrained(base)
    expected, tensors = load(base), {}
    for role in roles:
        for index, weight in enumerate(getattr(expected.model.layers[1].mixer.experts, role).data):
            a, b = random(2, weight.shape[1]) / (5 + index), random(weight.shape[0], 2) / 5
            module = f"{P}backbone.layers.1.mixer.experts.{index}.{role}"
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            weight += b @ a
    adapter = write_adapter(tmp_path / "adapter", tensors, r=2, lora_alpha=2, target_modules=roles)
    adapterctl.remap_keys(adapter, base=base, output=output)
    merged = load_strictly(load(base), output).merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())
    adapterctl.remap_keys(output, base=base, experts="per-expert", output=tmp_path / "back")
    adapterctl.merge(tmp_path / "back", base=base, output=tmp_path / "merged")
    torch.testing.assert_close(load(tmp_path / "merged").state_dict(), expected.state_dict())
