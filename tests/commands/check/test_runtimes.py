"""The rules of `check --for`. tests/interop holds them against the runtimes, but for SGLang."""

import json
import shlex

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import adapterctl
from tests.support.files import read_json, read_tensors
from tests.support.models import _DECODER, assert_same_logits, lora, save_pair, tiny_model
from tests.support.peft_loading import load_strictly


def list_faults(path, runtime, base=None):
    return [one for one in adapterctl.check(path, base=base, for_=runtime).findings if one.severity != "note"]


def repair(cli, finding):
    words = shlex.split(finding.command)[1:]
    assert cli(*words).status == 0
    return words[-1]


@pytest.mark.parametrize(
    ("runtime", "settings"),
    [
        ("sglang", {"target_modules": r".*\.[qv]_proj"}),
        ("sglang", {"use_rslora": True}),
        ("mlx", {}),
        ("vllm", {"modules_to_save": ["pre_classifier"]}),
    ],
)
def test_the_repair_passes_and_computes_the_same(runtime, settings, cli, tmp_path):
    model = tiny_model()
    base, adapter, wrapped = save_pair(tmp_path, model, lora(**settings))
    (finding,) = list_faults(adapter, runtime, base)
    fixed = repair(cli, finding)
    assert list_faults(fixed, runtime, base) == []
    adapterctl.remap_keys(fixed, to="peft", base=base, output=tmp_path / "back")
    assert_same_logits(load_strictly(model, tmp_path / "back"), wrapped)


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"target_modules": ["q_proj", "v_proj", "gate_proj", "o_proj"]}, None),
        ({"target_modules": ["q_proj"]}, "runtime-refuses"),
        ({"target_modules": ["up_proj"]}, "runtime-refuses"),
        ({"use_dora": True}, "runtime-refuses"),
        ({"trainable_token_indices": [4]}, "runtime-ignores"),
    ],
)
def test_sglang(settings, code, tmp_path):
    base, adapter, _ = save_pair(tmp_path, tiny_model(), lora(**settings))
    assert {one.code for one in list_faults(adapter, "sglang", base)} == ({code} if code else set())


@pytest.mark.parametrize("names", [["gate_up_proj", "down_proj"], ["down_proj"]])
def test_vllm_takes_qwens_experts_one_by_one_and_whole(names, cli, tmp_path):
    model = tiny_model(
        model_class=tf.Qwen3MoeForCausalLM, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=12
    )
    config = lora(target_modules=[], target_parameters=[f"experts.{name}" for name in names])
    base, adapter, _ = save_pair(tmp_path, model, config)
    (finding,) = list_faults(adapter, "vllm", base)
    assert finding.code == "runtime-refuses" and bool(finding.command) == (len(names) == 2)
    if finding.command:
        assert list_faults(repair(cli, finding), "vllm", base) == []


@pytest.mark.parametrize("runtime", ["vllm", "sglang", "llama.cpp", "mlx"])
def test_a_chat_template_of_its_own_needs_a_flag(runtime, tmp_path):
    base, adapter, _ = save_pair(tmp_path, tiny_model(), lora())
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    if runtime in ("llama.cpp", "mlx"):
        output = tmp_path / ("out" if runtime == "mlx" else "out.gguf")
        report = adapterctl.remap_keys(
            adapter, to="mlx" if runtime == "mlx" else "gguf", base=base, output=output
        )
        assert any("--chat-template" in str(finding) for finding in report.findings)
        adapter = output if runtime == "mlx" else adapter
        assert runtime == "mlx" or list_faults(output, runtime, base) == []
    (finding,) = list_faults(adapter, runtime, base)
    assert finding.code == "needs-flag" and f"{adapter}/chat_template.jinja" in finding.hint
    (base / "chat_template.jinja").write_text("{{ messages }}")
    assert list_faults(adapter, runtime, base) == []


def test_a_whole_model_is_checked_for_its_form(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    assert not any(
        list_faults(tmp_path, runtime) for runtime in ("peft", "vllm", "sglang", "llama.cpp", "mlx")
    )
    config, tensors = read_json(tmp_path / "config.json"), read_tensors(tmp_path)
    name = "model.layers.0.self_attn.q_proj.weight"
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)}
    save_file({name: one.clone() for name, one in tensors.items()}, tmp_path / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    (finding,) = list_faults(tmp_path, "vllm")
    assert finding.details == ["model.layers.0.self_attn.qkv_proj"]


def test_a_family_that_mlx_lm_rescales_is_not_converted(tmp_path):
    sizes = {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 8, "key_multiplier": 0.5}
    model = tf.FalconH1ForCausalLM(tf.FalconH1Config(**_DECODER, **sizes))
    base, adapter, _ = save_pair(tmp_path, model, lora(target_modules=["k_proj"]))
    mlx, code = tmp_path / "mlx", "unsupported-architecture"
    adapterctl.remap_keys(adapter, to="mlx", base=base, allow=[code], output=mlx)
    adapterctl.resize(mlx, rank=1, output=tmp_path / "still-mlx")
    for command, source, settings in (
        (adapterctl.remap_keys, adapter, {"to": "mlx", "base": base}),
        (adapterctl.remap_keys, mlx, {}),
        (adapterctl.resize, adapter, {"to": "mlx", "rank": 1}),
        (adapterctl.merge, mlx, {"base": base}),
    ):
        with pytest.raises(adapterctl.AdapterctlError) as caught:
            command(source, output=tmp_path / "out", **settings)
        assert caught.value.code == code
