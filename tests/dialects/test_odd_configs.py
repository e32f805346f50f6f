"""Adapters that peft would misread, and values at the edge of float32."""

import json

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import adapterctl
from tests.support.files import P, Q, factors, read_json, read_tensors, write_adapter, write_base
from tests.support.gguf_files import tiny_family
from tests.support.models import assert_same_logits, load, lora, save_pair, tiny_model

GROUPED = {"lora_B_layout": "grouped_by_expert"}
SIGNED = {"unsloth_fixed": True, "parent_library": "transformers.models.qwen3_moe.modeling_qwen3_moe"}


def edit_config(adapter, **fields):
    (adapter / "adapter_config.json").write_text(
        json.dumps(read_json(adapter / "adapter_config.json") | fields)
    )


@pytest.mark.parametrize(
    ("fields", "axes"),
    [
        ({"auto_mapping": SIGNED}, 2),
        (GROUPED | {"unsloth_training_method": "lora"}, 2),
        (GROUPED, 3),
        (
            {
                "unsloth_fused_expert_lora": {
                    "parameters": dict.fromkeys(("gate_up_proj", "down_proj"), GROUPED)
                }
            },
            2,
        ),
        ({"auto_mapping": SIGNED, "lora_B_layout": "rank_major"}, None),
    ],
)
def test_unsloths_order_of_expert_columns(fields, axes, tmp_path):
    config = lora(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    base, adapter, wrapped = save_pair(
        tmp_path, tiny_family("qwen3_moe", moe_intermediate_size=24)[1], config
    )
    tensors = read_tensors(adapter)
    for key in (key for key in tensors if axes and "experts" in key and "lora_B" in key):
        by_expert = tensors[key].unflatten(1, (config.r, -1)).transpose(1, 2).contiguous()
        tensors[key] = by_expert.flatten(1) if axes == 2 else by_expert
    save_file(tensors, adapter / "adapter_model.safetensors")
    edit_config(adapter, **fields)
    assert adapterctl.check(adapter).ok == (axes is None)
    adapterctl.merge(adapter, base=base, output=tmp_path / "merged")
    assert_same_logits(load(tmp_path / "merged"), wrapped)
    adapterctl.remap_keys(adapter, output=tmp_path / "fixed")
    assert_same_logits(peft.PeftModel.from_pretrained(load(base), tmp_path / "fixed"), wrapped)
    assert adapterctl.check(tmp_path / "fixed").ok


def test_an_empty_method_keeps_its_alpha_pattern(tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(), lora(alpha_pattern={"q_proj": 20}))
    edit_config(adapter, peft_type="")
    adapterctl.merge(adapter, base=base, output=tmp_path / "merged")
    assert_same_logits(load(tmp_path / "merged"), wrapped)


def test_a_dora_row_whose_squares_overflow_is_refused(kernel_path, tmp_path):
    base = write_base(tmp_path / "base", {f"{Q}.weight": torch.eye(8) * 1e20}, torch.float32)
    tensors = factors() | {f"{P}{Q}.lora_magnitude_vector": torch.ones(8)}
    with pytest.raises(adapterctl.InputError):
        adapterctl.merge(
            write_adapter(tmp_path / "a", tensors, use_dora=True), base=base, output=tmp_path / "out"
        )


def test_the_indexes_of_two_saves_are_refused(tmp_path):
    dcp.save(factors(), checkpoint_id=tmp_path / "run", no_dist=True)
    (tmp_path / "run/__0.metadata").write_bytes((tmp_path / "run/.metadata").read_bytes())
    with pytest.raises(adapterctl.InputError, match="two saves"):
        adapterctl.extract(tmp_path / "run", alpha=4, output=tmp_path / "out")
