"""Mixtures of experts: fused and per-expert adapters, on fused and per-expert files."""

import copy
import json

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import adapterctl
from tests.commands.check.test_check import repaired
from tests.support.files import factors, read_json, read_tensors, write_adapter
from tests.support.models import assert_same_logits, disturb, load, lora, save_pair

SIZES = {
    "vocab_size": 48,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
FAMILIES = {
    "mixtral": lambda width: tf.MixtralConfig(**SIZES, intermediate_size=width, num_local_experts=3),
    "qwen3": lambda width: tf.Qwen3MoeConfig(
        **SIZES, moe_intermediate_size=width, num_experts=3, num_experts_per_tok=2
    ),
    "deepseek": lambda width: tf.DeepseekV3Config(
        **SIZES,
        moe_intermediate_size=width,
        n_routed_experts=4,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        first_k_dense_replace=0,
        q_lora_rank=8,
        kv_lora_rank=8,
        qk_rope_head_dim=4,
        qk_nope_head_dim=4,
        v_head_dim=4,
    ),
    "gpt_oss": lambda width: tf.GptOssConfig(
        **SIZES, intermediate_size=width, num_local_experts=3, num_experts_per_tok=2, head_dim=8
    ),
}
BOTH = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
EXPERTS = "model.layers.0.mlp.experts"


def experts_model(family, width=12):
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(FAMILIES[family](width), experts_implementation="eager")
    disturb(model.parameters(), 0.2)
    return model.eval()


def loaded(folder):
    return load(folder, experts_implementation="eager")


def on_experts(parameters=BOTH, **settings):
    return lora(target_modules=["o_proj"], target_parameters=list(parameters), **settings)


def as_written_before(adapter, version):
    """Turns each expert's product round, as peft did up to 0.18."""
    tensors = read_tensors(adapter)
    for key in [key for key in tensors if ".experts." in key and "lora_A" in key]:
        a, b = tensors[key], tensors[other := key.replace("lora_A", "lora_B")]
        count = len(a) // 2
        tensors[key] = b.reshape(-1, 2, count).permute(2, 1, 0).reshape(2 * count, -1).contiguous()
        tensors[other] = a.reshape(count, 2, -1).permute(2, 1, 0).reshape(-1, 2 * count).contiguous()
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = read_json(adapter / "adapter_config.json") | {"peft_version": version}
    (adapter / "adapter_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("fused_files", [False, True])
@pytest.mark.parametrize("width", [12, 8, 16])  # At 8 and 16, one of the two parameters is square.
def test_fused_adapter(family, fused_files, width, tmp_path):
    model = experts_model(family, width)
    config = on_experts(rank_pattern={"experts.gate_up_proj": 3}, alpha_pattern={"experts.down_proj": 2})
    _, adapter, wrapped = save_pair(tmp_path, model, config)
    model.save_pretrained(tmp_path / "files", save_original_format=not fused_files)
    adapterctl.merge(adapter, base=tmp_path / "files", output=tmp_path / "out")
    assert read_tensors(tmp_path / "out").keys() == read_tensors(tmp_path / "files").keys()
    assert_same_logits(loaded(tmp_path / "out"), wrapped)
    wrapped.merge_and_unload().save_pretrained(tmp_path / "by-peft", save_original_format=fused_files)
    report = adapterctl.check(adapter, base=tmp_path / "files", merged=tmp_path / "by-peft", strict=True)
    assert report.ok, report.findings


@pytest.mark.parametrize(
    ("family", "version", "parameters", "width"),
    [
        ("qwen3", None, BOTH, 12),
        ("qwen3", None, BOTH, 8),
        ("qwen3", "0.18.1", BOTH[1:], 8),
        ("mixtral", "0.19.0", BOTH[:1], 16),
        ("gpt_oss", "0.19.0", BOTH[1:], 8),
    ],
)
def test_older_orientations(family, version, parameters, width, cli, tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, experts_model(family, width), on_experts(parameters))
    as_written_before(adapter, version)
    adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    assert_same_logits(loaded(tmp_path / "out"), wrapped)
    (finding,) = adapterctl.check(adapter, base=base).findings
    assert finding.code == "old-orientation"
    current = repaired(cli, finding)
    assert_same_logits(peft.PeftModel.from_pretrained(loaded(base), current), wrapped)
    assert adapterctl.check(current, base=base).findings == []


def test_square_factors_with_no_evidence_are_refused(tmp_path):
    base, adapter, _ = save_pair(tmp_path, experts_model("qwen3", 8), on_experts(BOTH[1:]))
    as_written_before(adapter, None)
    with pytest.raises(adapterctl.InputError, match="peft_version"):
        adapterctl.merge(adapter, base=base, output=tmp_path / "out")


@pytest.mark.parametrize("family", ["mixtral", "qwen3"])
def test_layouts_convert_both_ways(family, tmp_path):
    model = experts_model(family)
    base, adapter, wrapped = save_pair(tmp_path, model, on_experts([*BOTH, "mlp.gate.weight"]))
    adapterctl.remap_keys(adapter, base=base, experts="per-expert", output=tmp_path / "apart")
    files, apart = read_tensors(base), read_tensors(tmp_path / "apart")
    copy.deepcopy(wrapped).merge_and_unload().save_pretrained(tmp_path / "by-peft")
    expected = read_tensors(tmp_path / "by-peft")
    modules = [key[len("base_model.model.") : -len(".lora_A.weight")] for key in apart if "lora_A" in key]
    assert len(modules) == 3 * 3 + 2
    for module in modules:
        a, b = (apart[f"base_model.model.{module}.lora_{side}.weight"] for side in "AB")
        torch.testing.assert_close(files[f"{module}.weight"] + 3 * b @ a, expected[f"{module}.weight"])

    model.save_pretrained(tmp_path / "fused-files", save_original_format=False)
    for name in ("base", "fused-files"):
        adapterctl.merge(tmp_path / "apart", base=tmp_path / name, output=tmp_path / f"{name}-out")
        assert_same_logits(loaded(tmp_path / f"{name}-out"), wrapped)
    adapterctl.remap_keys(tmp_path / "apart", base=base, experts="fused", output=tmp_path / "again")
    assert_same_logits(peft.PeftModel.from_pretrained(loaded(base), tmp_path / "again"), wrapped)


def test_some_experts_at_mixed_ranks_fuse_exactly(tmp_path):
    experts_model("qwen3").save_pretrained(tmp_path / "base")
    tensors = factors(f"{EXPERTS}.2.up_proj", 12, 16, rank=3) | factors(
        f"{EXPERTS}.0.up_proj", 12, 16, seed=4
    )
    adapter = write_adapter(
        tmp_path / "a", tensors, target_modules=["up_proj"], rank_pattern={"2.up_proj": 3}
    )
    adapterctl.remap_keys(adapter, base=tmp_path / "base", experts="fused", output=tmp_path / "fused")
    model = loaded(tmp_path / "base")
    expected = model.state_dict()[f"{EXPERTS}.gate_up_proj"].clone()
    for expert, rank in ((2, 3), (0, 2)):
        a, b = (tensors[f"base_model.model.{EXPERTS}.{expert}.up_proj.lora_{side}.weight"] for side in "AB")
        expected[expert, 12:] += 4 / rank * b @ a
    merged = peft.PeftModel.from_pretrained(model, tmp_path / "fused").merge_and_unload()
    torch.testing.assert_close(merged.state_dict()[f"{EXPERTS}.gate_up_proj"], expected)


def test_interleaved_experts_have_no_per_expert_form(tmp_path):
    base, adapter, _ = save_pair(tmp_path, experts_model("gpt_oss"), on_experts())
    with pytest.raises(adapterctl.UnsupportedError, match="one module per expert"):
        adapterctl.remap_keys(adapter, base=base, experts="per-expert", output=tmp_path / "out")


def test_experts_saved_whole_reach_per_expert_files(tmp_path):
    config = lora(target_modules=["o_proj"], modules_to_save=["experts"])
    base, adapter, wrapped = save_pair(tmp_path, experts_model("mixtral"), config)
    adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    assert_same_logits(loaded(tmp_path / "out"), wrapped)
