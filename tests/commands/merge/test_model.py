"""`merge --engine model` in one process, against peft's own forward pass."""

import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import adapterctl
from tests.support.docs import run_examples
from tests.support.files import PROVENANCE, P, Q, read_json, read_tensors
from tests.support.models import assert_same_logits, load, logits, lora, save_pair, tiny_model, trained
from tests.support.multimodal import assert_sees_alike, tiny_multimodal
from tests.support.peft_methods import METHODS, method_config, save_trained


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model, folder = tiny_model(attention_bias=True), tmp_path_factory.mktemp("base")
    model.save_pretrained(folder)
    return model, folder


@pytest.fixture
def oft(llama, tmp_path):
    save_trained(tmp_path / "oft", llama[0], "OFT")
    return tmp_path / "oft"


def merged(adapter, base, folder, **flags):
    return adapterctl.merge(adapter, base=base, output=folder / "out", **{"engine": "model", **flags})


def edit_tensors(adapter, change):
    tensors = load_file(adapter / "adapter_model.safetensors")
    change(tensors)
    save_file(tensors, adapter / "adapter_model.safetensors")


def edit_config(adapter, **fields):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(read_json(path) | fields))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_the_adapted_models_logits(method, llama, tmp_path):
    model, base = llama
    wrapped = save_trained(tmp_path / "adapter", model, method)
    report = merged(tmp_path / "adapter", base, tmp_path)
    assert (logits(wrapped) - logits(model)).abs().max() > 1e-3
    assert_same_logits(load(tmp_path / "out"), wrapped)
    (entry,) = report.adapters
    assert entry.tensors == len(read_tensors(tmp_path / "adapter"))
    assert entry.applied + entry.saved + len(entry.left_out) == entry.tensors


def test_auto_turns_to_peft_and_says_so(cli, llama, oft, tmp_path):
    run = cli("merge", oft, "--base", llama[1], "-o", tmp_path / "out", "--json")
    assert (run.status, run.err, run.json["engine"]) == (0, "", "model")
    assert "OFT" in run.json["notes"][0] and run.json["updated"] == 12  # 8 weights, and the biases of 4.


@pytest.mark.parametrize(
    ("architecture", "settings", "config"),
    [
        ("llama", {}, lora(modules_to_save=["lm_head", "norm"])),
        ("llama", {"tie_word_embeddings": True}, lora(target_modules=["lm_head", "q_proj"])),
        ("llama", {"tie_word_embeddings": True}, lora(target_modules=["embed_tokens"])),
        ("llama", {"tie_word_embeddings": True}, lora(trainable_token_indices=[3, 4])),
        ("llama", {"tie_word_embeddings": True}, method_config("TRAINABLE_TOKENS")),
        ("llama", {"tie_word_embeddings": True}, method_config("OFT", modules_to_save=["embed_tokens"])),
        (
            "llama",
            {"tie_word_embeddings": True},
            lora(target_modules=["embed_tokens"], ensure_weight_tying=True),
        ),
        ("qwen2", {}, lora(target_modules=["q_proj"], lora_bias=True, bias="all")),
        ("qwen2", {}, method_config("BOFT", bias="all")),
        ("gpt2", {}, method_config("VERA", target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)),
        ("gpt_neox", {}, method_config("HRA", target_modules=["query_key_value"])),
        ("t5", {}, method_config("OFT", target_modules=["q", "wo"])),
        ("bert", {}, method_config("OFT", target_modules=["query", "intermediate.dense"])),
        ("vit", {}, method_config("OFT", target_modules=["q_proj", "fc1"], modules_to_save=["classifier"])),
        ("vit", {}, lora(target_modules=["q_proj", "projection"])),
    ],
)
def test_families_ties_and_saved_modules(architecture, settings, config, tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(architecture, **settings), config)
    report = merged(adapter, base, tmp_path)
    assert_same_logits(load(tmp_path / "out"), wrapped)
    assert read_tensors(tmp_path / "out").keys() == {*read_tensors(base), *report.added}


def test_fused_experts_go_back_to_one_tensor_each(tmp_path):
    model = tiny_model(model_class=tf.MixtralForCausalLM, num_local_experts=11)
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    base, adapter, wrapped = save_pair(
        tmp_path, model, lora(target_modules=["q_proj"], target_parameters=experts)
    )
    report = merged(adapter, base, tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.10.w3.weight" in read_tensors(base)
    assert read_tensors(tmp_path / "out").keys() == read_tensors(base).keys()
    assert report.updated == 2 * (1 + 3 * 11)
    assert_same_logits(load(tmp_path / "out"), wrapped)


def test_a_new_head_on_a_bare_backbone(tmp_path):
    model = tiny_model(model_class=tf.LlamaForSequenceClassification, num_labels=3)
    model.model.save_pretrained(tmp_path / "base")
    wrapped = save_trained(tmp_path / "adapter", model, "OFT", task_type="SEQ_CLS")
    merged(tmp_path / "adapter", tmp_path / "base", tmp_path)
    assert_same_logits(load(tmp_path / "out"), wrapped)


def test_a_grown_vocabulary(llama, tmp_path):
    model = tiny_model(attention_bias=True)
    model.resize_token_embeddings(52, mean_resizing=False)
    wrapped = trained(model, method_config("OFT", target_modules=["embed_tokens", "lm_head"]))
    wrapped.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    merged(tmp_path / "adapter", llama[1], tmp_path)
    assert_same_logits(load(tmp_path / "out"), wrapped)


def test_weights_and_several_adapters_apply_in_order(llama, tmp_path):
    model, base = llama
    expected = tiny_model(attention_bias=True)
    for name, method, weight in (("first", "OFT", 0.5), ("second", "LORA", -1.5), ("third", "HRA", 1)):
        save_trained(tmp_path / name, model, method)
        before = {key: value.clone() for key, value in expected.state_dict().items()}
        expected = peft.PeftModel.from_pretrained(expected, tmp_path / name).merge_and_unload()
        expected.load_state_dict({k: v + weight * (expected.state_dict()[k] - v) for k, v in before.items()})
    adapters = [(tmp_path / "first", 0.5), (tmp_path / "second", -1.5), tmp_path / "third"]
    merged(adapters, base, tmp_path, engine="auto")
    torch.testing.assert_close(read_tensors(tmp_path / "out"), dict(expected.state_dict()))


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_it_works_in_float32_and_copies_what_the_class_does_not_build(dtype, tmp_path):
    model = tiny_model(dtype=torch.bfloat16)
    model.register_buffer("draft_head", torch.arange(6.0).bfloat16())
    model.save_pretrained(tmp_path / "base", max_shard_size="4KB")
    expected = save_trained(tmp_path / "adapter", model.float(), "OFT").merge_and_unload().state_dict()
    merged(tmp_path / "adapter", tmp_path / "base", tmp_path, dtype=dtype)
    kept = {name: value.to(getattr(torch, dtype or "bfloat16")) for name, value in expected.items()}
    assert "draft_head" in kept
    torch.testing.assert_close(read_tensors(tmp_path / "out"), kept, atol=1e-7, rtol=0)
    written, given = ({p.name for p in (tmp_path / name).iterdir()} for name in ("out", "base"))
    assert written == given | PROVENANCE


def test_a_live_state_dict_is_respelled_for_peft(llama, tmp_path):
    wrapped = trained(llama[0], lora(), adapter_name="style")
    tensors = {f"module.{k}": v for k, v in wrapped.state_dict().items() if "lora_" in k}
    save_file(tensors, tmp_path / "live.safetensors")
    merged(tmp_path / "live.safetensors", llama[1], tmp_path, alpha=6)
    assert_same_logits(load(tmp_path / "out"), wrapped)


def test_excluded_layers_are_left_alone(llama, oft, tmp_path):
    report = merged(oft, llama[1], tmp_path, exclude="*.layers.0.*")
    before, after = read_tensors(llama[1]), read_tensors(tmp_path / "out")
    assert {name.split(".")[2] for name in before if not torch.equal(before[name], after[name])} == {"1"}
    assert (report.adapters[0].applied, len(report.adapters[0].left_out)) == (4, 4)


KEY = f"{P}{Q}.oft_R.weight"


@pytest.mark.parametrize(
    ("change", "code", "named"),
    [
        (lambda t: t.update({KEY.replace(".0.", ".9."): t[KEY].clone()}), "unmatched", "layers.9"),
        (lambda t: t.update({f"{P}{Q}.oft_extra": torch.ones(2)}), "unmatched", "oft_extra"),
        (lambda t: t.pop(KEY), "config-mismatch", Q),
        (lambda t: t.update({KEY: torch.ones(3, 3)}), "shape-mismatch", Q),
        (lambda t: t[KEY].fill_(torch.nan), "not-finite", Q),
    ],
)
def test_each_tensor_is_accounted_for(change, code, named, cli, llama, oft, tmp_path):
    edit_tensors(oft, change)
    run = cli("merge", oft, "--base", llama[1], "-o", tmp_path / "out", "--json")
    assert (run.status, run.json["error"]["code"]) == (1, code)
    assert named in run.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"use_tomorrow": True}, "unknown-field"),
        ({"peft_type": "TOMORROW"}, "unknown-method"),
        ({"r": 4}, "bad-config"),
        ({"target_modules": ["nothing"]}, "peft-refused"),
        ({"modules_to_save": ["lm_head"]}, "config-mismatch"),
    ],
)
def test_a_config_that_does_not_fit(fields, code, cli, llama, oft, tmp_path):
    edit_config(oft, **fields)
    assert (
        cli("merge", oft, "--base", llama[1], "-o", tmp_path / "out", "--json").json["error"]["code"] == code
    )


def test_ignore_field_and_dry_run(llama, oft, tmp_path):
    edit_config(oft, use_tomorrow=True)
    report = merged(oft, llama[1], tmp_path, ignore_field="use_tomorrow", dry_run=True)
    assert report.updated == 12 and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("config", "code"),
    [
        ({}, "no-config"),
        ({"model_type": "tomorrow"}, "cannot-load"),
        ({"model_type": "tomorrow", "auto_map": {"AutoConfig": "own.Config"}}, "remote-code"),
    ],
)
def test_a_base_that_transformers_cannot_build(config, code, cli, llama, oft, tmp_path):
    llama[0].save_pretrained(tmp_path / "base")
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    run = cli("merge", oft, "--base", tmp_path / "base", "-o", tmp_path / "out", "--json")
    assert run.json["error"]["code"] == code


def test_it_needs_no_deepspeed_and_keeps_its_output_clean(llama, oft, tmp_path):
    program = "import sys; sys.modules['deepspeed'] = None; from adapterctl.cli.main import main; main()"
    arguments = ["merge", oft, "--base", llama[1], "-o", tmp_path / "out", "--json"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr, json.loads(done.stdout)["changed"]) == (0, "", 8)


def test_the_manual(llama, tmp_path):
    llama[0].save_pretrained(tmp_path / "base")
    save_trained(tmp_path / "adapter", llama[0], "OFT")
    assert run_examples("docs/launcher.md", tmp_path) == 1


@pytest.mark.parametrize("flags", [{"as_quantized": "int8"}, {"quantize": "int8"}])
def test_quantization_is_the_streaming_engines(flags, llama, tmp_path):
    save_trained(tmp_path / "lora", llama[0], "LORA")
    merged(tmp_path / "lora", llama[1], tmp_path, **flags)
    adapterctl.merge(tmp_path / "lora", base=llama[1], output=tmp_path / "streamed", **flags)
    torch.testing.assert_close(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "streamed"))


def test_a_multimodal_base_keeps_its_stored_names(tmp_path):
    config = method_config("OFT", target_modules=r".*\.(q_proj|linear_1)")
    base, adapter, wrapped = save_pair(tmp_path, tiny_multimodal("llava"), config)
    merged(adapter, base, tmp_path)
    assert read_tensors(tmp_path / "out").keys() == read_tensors(base).keys() != wrapped.state_dict().keys()
    assert_sees_alike(load(tmp_path / "out"), wrapped)


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "own"

class Model(LlamaForCausalLM):
    config_class = Config
"""


def test_a_base_with_its_own_code(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    base, adapter, wrapped = save_pair(tmp_path, llama[0], method_config("OFT"))
    (base / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = read_json(base / "config.json") | {"model_type": "own", "auto_map": classes}
    (base / "config.json").write_text(json.dumps(config))
    merged(adapter, base, tmp_path, trust_remote_code=True)
    torch.testing.assert_close(read_tensors(tmp_path / "out"), dict(wrapped.merge_and_unload().state_dict()))
