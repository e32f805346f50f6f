"""Repair with no rule and with --base, against peft."""

import copy

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import adapterctl
from tests.support.faithful import assert_faithful
from tests.support.files import UP, P, Q, factors, random, read_json, read_tensors, write_adapter, write_base
from tests.support.models import _DECODER, assert_same_logits, lora, save_pair, tiny_model, trained
from tests.support.peft_loading import load_strictly, rewrite_keys
from tests.support.peft_methods import method_config

DAMAGE = {
    "compiled": lambda key: f"_orig_mod.{key}",
    "compiled-inside": lambda key: key.replace(P, f"{P}_orig_mod."),
    "ddp": lambda key: f"module.{key}",
    "fsdp": lambda key: (
        "_fsdp_wrapped_module."
        + key.replace(".self_attn", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn")
    ),
    "doubled": lambda key: P + key,
    "bare": lambda key: key.removeprefix(P),
    "named": lambda key: key.replace("_A.", "_A.default.").replace("_B.", "_B.default."),
}
TARGETS = {"target_modules": ["q_proj", "down_proj"]}
OTHER_METHODS = {
    "adalora": peft.AdaLoraConfig(init_r=3, target_r=2, total_step=9, **TARGETS),
    "oft": peft.OFTConfig(oft_block_size=4, modules_to_save=["lm_head"], **TARGETS),
    "boft": peft.BOFTConfig(boft_block_size=4, **TARGETS),
    "vera": peft.VeraConfig(r=2, **TARGETS),
    "pvera": peft.PveraConfig(r=2, **TARGETS),
    "fourierft": peft.FourierFTConfig(n_frequency=8, **TARGETS),
    "hra": peft.HRAConfig(r=2, **TARGETS),
    "miss": peft.MissConfig(r=2, **TARGETS),
    "randlora": peft.RandLoraConfig(r=4, **TARGETS),
    "delora": peft.DeloraConfig(r=2, rank_pattern={r"layers\.0\.mlp\.down_proj": 3}, **TARGETS),
    "ln-tuning": peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "poly": peft.PolyConfig(r=2, n_skills=1, task_type="CAUSAL_LM", **TARGETS),
    "glora": peft.GloraConfig(r=2, **TARGETS),
    "frod": peft.FrodConfig(**TARGETS),
    "psoft": peft.PsoftConfig(r=2, **TARGETS),
    "kasa": lora(kasa_config=peft.KasaConfig(), **TARGETS),
}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def multimodal(model_type):
    text = {**_DECODER, "head_dim": 8}
    torch.manual_seed(0)
    if model_type == "llava":
        vision = {
            "hidden_size": 16,
            "intermediate_size": 24,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        config = tf.LlavaConfig(
            text_config={**text, "model_type": "llama"},
            vision_config={**vision, "model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
            image_token_id=47,
        )
        return tf.LlavaForConditionalGeneration(config).eval()
    rope = {"rope_type": "default", "mrope_section": [1, 1, 0], "rope_theta": 1e4}
    config = tf.Qwen2VLConfig(
        text_config={**_DECODER, "rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        vision_config={"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 2, "patch_size": 2},
    )
    return tf.Qwen2VLForConditionalGeneration(config).eval()


@pytest.mark.parametrize("damage", DAMAGE)
def test_wrapper_names_go_and_the_bytes_stay(damage, model, tmp_path):
    config = lora(rank_pattern={"k_proj": 3}, modules_to_save=["lm_head"])
    _, adapter, wrapped = save_pair(tmp_path, model, config)
    original = read_tensors(adapter)
    report = adapterctl.remap_keys(rewrite_keys(adapter, DAMAGE[damage]), output=tmp_path / "out")
    torch.testing.assert_close(read_tensors(tmp_path / "out"), original, atol=0, rtol=0)
    assert report.inputs[0].renamed and not report.inputs[0].recomputed
    assert_faithful(report, [adapter], wrapped, model)


@pytest.mark.parametrize("method", OTHER_METHODS)
def test_any_method_is_repaired_from_live_keys_and_follows_a_base(method, model, tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, model, copy.deepcopy(OTHER_METHODS[method]))
    saved = read_tensors(adapter)
    live = {
        key: tensor.clone().contiguous()
        for key, tensor in wrapped.state_dict().items()
        if key.replace(".modules_to_save", "").replace(".default", "") in saved
    }
    save_file(
        {f"module.{key}": tensor for key, tensor in live.items()}, adapter / "adapter_model.safetensors"
    )
    adapterctl.remap_keys(adapter, output=tmp_path / "out")
    torch.testing.assert_close(read_tensors(tmp_path / "out"), saved, atol=0, rtol=0)

    rewrite_keys(tmp_path / "out", lambda key: key.replace(f"{P}model.", P))
    adapterctl.remap_keys(tmp_path / "out", base=base, output=tmp_path / "bound")
    torch.testing.assert_close(read_tensors(tmp_path / "bound"), saved, atol=0, rtol=0)
    if method != "poly":  # It needs task ids to run.
        assert_same_logits(peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "bound"), wrapped)


@pytest.mark.parametrize("damage", [str, DAMAGE["bare"]], ids=["sound", "bare"])
@pytest.mark.parametrize("method", ["adalora", "oft", "vera", "ln-tuning"])
def test_another_method_is_written_as_an_adapter_whatever_its_file_was_called(
    method, damage, model, tmp_path
):
    _, adapter, wrapped = save_pair(tmp_path, model, copy.deepcopy(OTHER_METHODS[method]))
    rewrite_keys(adapter, damage)
    (adapter / "adapter_model.safetensors").rename(adapter / "model.safetensors")
    adapterctl.remap_keys(adapter, output=tmp_path / "out")
    assert_same_logits(peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "out"), wrapped)


@pytest.mark.parametrize("method", ["OFT", "UNILORA"])
def test_another_method_away_from_its_config_is_no_plain_model(method, model, tmp_path):
    _, adapter, wrapped = save_pair(tmp_path, model, method_config(method))
    lone = (adapter / "adapter_model.safetensors").rename(tmp_path / "model.safetensors")
    with pytest.raises(adapterctl.AdapterctlError, match="--config"):
        adapterctl.remap_keys(lone, output=tmp_path / "out")
    adapterctl.remap_keys(lone, config=adapter, output=tmp_path / "out")
    assert_same_logits(peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "out"), wrapped)


def test_a_model_stays_one_beside_the_config_of_another_method(model, tmp_path):
    base, adapter, _ = save_pair(tmp_path, model, copy.deepcopy(OTHER_METHODS["oft"]))
    (adapter / "adapter_config.json").rename(base / "adapter_config.json")
    adapterctl.remap_keys(base, output=tmp_path / "out")
    assert_same_logits(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)


def test_a_prompt_keeps_its_one_unprefixed_key(tmp_path):
    source = write_adapter(tmp_path / "in", {"module.prompt_embeddings": random(4, 8)}, peft_type="P_TUNING")
    adapterctl.remap_keys(source, output=tmp_path / "out")
    assert list(read_tensors(tmp_path / "out")) == ["prompt_embeddings"]


def test_keys_that_collapse_into_one_are_refused(cli, tmp_path):
    source = write_adapter(tmp_path / "in", factors() | factors(prefix=f"_fsdp_wrapped_module.{P}", seed=5))
    run = cli("remap-keys", source, "-o", tmp_path / "out", "--json")
    assert (run.status, run.json["error"]["code"]) == (1, "collision")
    assert not (tmp_path / "out").exists()


def test_several_adapters_in_one_file_need_a_name(cli, tmp_path):
    names = ("default", "default_1", "lora")
    tensors = {
        key.replace(".weight", f".{name}.weight"): tensor
        for seed, name in enumerate(names)
        for key, tensor in factors(seed=10 * seed).items()
    }
    source = write_adapter(tmp_path / "in", tensors)
    refused = cli("remap-keys", source, "-o", tmp_path / "out", "--json")
    assert sorted(refused.json["error"]["details"]) == list(names)
    run = cli(
        "remap-keys", source, "--adapter-name", "lora", "--config", source, "-o", tmp_path / "out", "--json"
    )
    assert run.status == 0, run.err
    torch.testing.assert_close(read_tensors(tmp_path / "out"), factors(seed=20))
    assert len(run.json["inputs"][0]["left_out"]) == 4


def test_each_named_adapter_of_a_folder_is_repaired(model, tmp_path):
    wrapped = trained(model, lora())
    wrapped.add_adapter("second", lora(r=3, init_lora_weights=False, **TARGETS))
    wrapped.save_pretrained(tmp_path / "run")
    wrapped.save_pretrained(tmp_path / "run/checkpoint-1")
    rewrite_keys(tmp_path / "run/second", DAMAGE["compiled"])
    report = adapterctl.remap_keys(tmp_path / "run", output=tmp_path / "out")
    assert [entry.folder for entry in report.inputs] == ["", "second/"]
    assert_same_logits(load_strictly(model, tmp_path / "out"), wrapped)
    wrapped.set_adapter("second")
    assert_same_logits(load_strictly(model, tmp_path / "out/second"), wrapped)
    with pytest.raises(adapterctl.UsageError, match="holds 2 adapters"):
        adapterctl.remap_keys(tmp_path / "run", output=tmp_path / "one.safetensors")


def test_targets_that_miss_a_module_are_rewritten(tmp_path):
    source = write_adapter(tmp_path / "in", factors() | factors(UP, outputs=12))
    adapterctl.remap_keys(source, output=tmp_path / "out")
    assert set(read_json(tmp_path / "out/adapter_config.json")["target_modules"]) == {Q, UP}


@pytest.mark.parametrize(
    ("glob", "targets"), [("*down_proj*", ["q_proj"]), ("*layers.1.*", [Q, "model.layers.0.mlp.down_proj"])]
)
def test_modules_that_are_left_out_leave_the_config_too(glob, targets, model, tmp_path):
    config = lora(init_lora_weights=False, modules_to_save=["lm_head"], **TARGETS)
    _, adapter, _ = save_pair(tmp_path, model, config)
    adapterctl.remap_keys(adapter, exclude=[glob, "*lm_head*"], output=tmp_path / "out")
    loaded = load_strictly(model, tmp_path / "out").peft_config["default"]
    assert (loaded.target_modules, loaded.modules_to_save) == (set(targets), None)


@pytest.mark.parametrize("fields", [{"init_lora_weights": "pissa"}, {"alora_invocation_tokens": [3]}])
def test_what_stops_a_merge_stops_only_a_conversion(fields, tmp_path):
    source = write_adapter(tmp_path / "in", factors(prefix=P + P), **fields)
    adapterctl.remap_keys(source, output=tmp_path / "out")
    assert fields.items() <= read_json(tmp_path / "out/adapter_config.json").items()
    with pytest.raises(adapterctl.UnsupportedError):
        adapterctl.remap_keys(source, to="mlx", output=tmp_path / "mlx")


def test_alpha_is_never_guessed(cli, tmp_path):
    save_file(factors(prefix="module."), tmp_path / "lora.safetensors")
    arguments = ("remap-keys", tmp_path / "lora.safetensors", "-o", tmp_path / "out")
    assert cli(*arguments, "--json").json["error"]["code"] == "no-alpha"
    assert cli(*arguments, "--alpha", 5).status == 0
    assert read_json(tmp_path / "out/adapter_config.json")["lora_alpha"] == 5


def test_another_method_without_its_config_is_not_taken_for_lora(tmp_path):
    source = write_adapter(tmp_path / "in", {f"module.{P}{Q}.oft_R.weight": random(2, 6)})
    (source / "adapter_config.json").unlink()
    with pytest.raises(adapterctl.InputError, match="--config"):
        adapterctl.remap_keys(source, output=tmp_path / "out")


def test_a_whole_wrapped_model_is_sent_to_extract(model, tmp_path):
    save_file(trained(model, lora()).state_dict(), tmp_path / "whole.safetensors")
    with pytest.raises(adapterctl.InputError, match="adapterctl extract"):
        adapterctl.remap_keys(tmp_path / "whole.safetensors", alpha=6, output=tmp_path / "out")


def test_folding_keeps_the_logits_for_a_loader_that_ignores_rslora_and_patterns(model, tmp_path):
    config = lora(r=4, lora_alpha=4, use_rslora=True, alpha_pattern={"down_proj": 11}, **TARGETS)
    _, adapter, wrapped = save_pair(tmp_path, model, config)
    adapterctl.remap_keys(adapter, fold_scale=True, output=tmp_path / "out")
    written = read_json(tmp_path / "out/adapter_config.json")
    assert [written[f] for f in ("r", "lora_alpha", "use_rslora", "alpha_pattern")] == [4, 4, False, {}]
    assert_same_logits(load_strictly(model, tmp_path / "out"), wrapped)


@pytest.mark.parametrize("wrong", ["", "model.model.", "model.language_model.", "language_model.model."])
def test_a_base_settles_a_missing_or_extra_prefix(wrong, model, tmp_path):
    config = lora(modules_to_save=["norm"], rank_pattern={"k_proj": 3})
    base, adapter, wrapped = save_pair(tmp_path, model, config)
    rewrite_keys(adapter, lambda key: key.replace(f"{P}model.", P + wrong))
    adapterctl.remap_keys(adapter, base=base, output=tmp_path / "out")
    assert_same_logits(load_strictly(model, tmp_path / "out"), wrapped)


@pytest.mark.parametrize(
    ("model_type", "old"),
    [("llava", "language_model.model."), ("llava", "model."), ("qwen2_vl", "model.")],
)
def test_older_and_text_only_names_reach_a_multimodal_class(model_type, old, tmp_path):
    model = multimodal(model_type)
    pattern = {"model.language_model.layers.1.self_attn.q_proj": 3}
    config = lora(target_modules=r".*language_model.*[qv]_proj", rank_pattern=pattern)
    base, adapter, wrapped = save_pair(tmp_path, model, config)
    tensors = {key.replace("model.language_model.", old): t for key, t in read_tensors(adapter).items()}
    fields = {"target_modules": ["q_proj", "v_proj"], "rank_pattern": {f"^{old}layers.1.self_attn.q_proj": 3}}
    source = write_adapter(tmp_path / "old", tensors, lora_alpha=6, **fields)
    adapterctl.remap_keys(source, base=base, output=tmp_path / "out")
    assert_same_logits(load_strictly(model, tmp_path / "out"), wrapped)


def test_a_file_saved_from_a_bare_backbone_still_gives_the_names_in_memory(tmp_path):
    model = tiny_model("gpt2")
    base, adapter, wrapped = save_pair(tmp_path, model, lora(target_modules=["c_attn", "lm_head"]))
    for folder, name in ((base, "model.safetensors"), (adapter, "adapter_model.safetensors")):
        rewrite_keys(folder, lambda key: key.replace("transformer.", ""), name)
    adapterctl.remap_keys(adapter, base=base, output=tmp_path / "out")
    assert_same_logits(load_strictly(model, tmp_path / "out"), wrapped)


def test_two_fits_are_an_error_that_shows_both(cli, tmp_path):
    twins = {f"{side}.layers.0.self_attn.q_proj.weight": random(8, 8) for side in ("student", "teacher")}
    base = write_base(tmp_path / "base", twins | {f"{Q}.weight": None})
    run = cli("remap-keys", write_adapter(tmp_path / "in"), "--base", base, "-o", tmp_path / "out")
    assert run.status == 1 and "student.*" in run.err and "teacher.*" in run.err


def test_a_plain_model_takes_its_bases_keys(tmp_path):
    base = write_base(tmp_path / "base")
    source = write_base(tmp_path / "in")
    rewrite_keys(source, lambda key: "_orig_mod." + key.removeprefix("model."), "model.safetensors")
    adapterctl.remap_keys(source, base=base, output=tmp_path / "out")
    torch.testing.assert_close(read_tensors(tmp_path / "out"), read_tensors(base))


def test_companions_follow_the_base_too(tmp_path):
    base = write_base(tmp_path / "base", {"visual.merger.weight": random(8, 8)}, model_type="qwen2_vl")
    source = write_adapter(tmp_path / "in")
    save_file({f"{P}visual.merger.weight": random(8, 8, seed=3)}, source / "vit.safetensors")
    adapterctl.remap_keys(source, base=base, output=tmp_path / "out")
    assert list(read_tensors(tmp_path / "out/vit.safetensors")) == [f"{P}model.visual.merger.weight"]
