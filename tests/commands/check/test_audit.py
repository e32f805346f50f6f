"""`check --merged` passes every merge of ours, and fails every single change to one."""

import json
import shutil

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers as tf
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import adapterctl
from tests.support import diffusion
from tests.support.files import read_json
from tests.support.gguf_files import LINEAR, tiny_family, write_gguf_model
from tests.support.live_models import tokenizer
from tests.support.models import assert_same_logits, load, lora, save_pair, tiny_model, trained

WIDE = {"hidden_size": 64, "intermediate_size": 128}
EVERYWHERE = [
    *({}, {"dtype": "float16"}, {"rounding": "stochastic", "seed": 3}, {"rounding": "nearest"}),
    *({"scale": "*q*=0.5"}, {"include": "*q*"}, {"ignore_field": "note"}, {"allow": "config-differs"}),
]
OPTIONS = {
    "folder": [
        *EVERYWHERE,
        *({"quantize": format} for format in ("nf4", "int8", "fp8")),
        {"as_quantized": "nf4"},
        {"engine": "model"},
        {"max_shard_size": "30KB"},
        {"exclude": "*v_proj*"},
        {"layers": "1"},
        {"adapter_name": "default"},
        {"residual_base": True},
    ],
    "file": [*EVERYWHERE, {"as_quantized": "int8"}, {"engine": "model"}, {"layers": "1"}],
    "gguf": [*EVERYWHERE, {"quantize": "same"}, {"quantize": "q4_0"}, {"layers": "1"}],
    "pipeline": [*EVERYWHERE, {"max_shard_size": "100KB"}, {"component": "unet"}],
}
OUTPUTS = {"folder": "merged", "file": "merged.safetensors", "gguf": "merged.gguf", "pipeline": "merged"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The base and the adapter of each layout."""
    folder = tmp_path_factory.mktemp("audit")
    targets = lora(target_modules=["q_proj", "v_proj"])
    base, adapter, _ = save_pair(folder, tiny_model(dtype=torch.bfloat16, **WIDE), targets)
    (base / "chat_template.jinja").write_text("{{ messages }}")
    architecture, model = tiny_family("llama")
    trained(model, targets).save_pretrained(folder / "for-gguf")
    pipe = diffusion.pipeline("sd")
    pipe.save_pretrained(folder / "pipeline")
    diffusion.save_lora(pipe, diffusion.train(pipe, lambda name: name.startswith("unet")), folder / "lora")
    return {
        "folder": (base, adapter),
        "file": (base, adapter),
        "gguf": (write_gguf_model(model, architecture, folder / "base.gguf", "Q8_0"), folder / "for-gguf"),
        "pipeline": (folder / "pipeline", folder / "lora"),
    }


def audit(adapter, base, merged, **options):
    report = adapterctl.check(adapter, base=base, merged=merged, **options)
    return [finding.code for finding in report.findings if finding.severity == "error"]


def edit_tensors(path, edit):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, metadata)


def edit_json(path, **fields):
    path.write_text(json.dumps(read_json(path) | fields))


def flip(ending):
    def edit(tensors):
        data = tensors[next(name for name in tensors if name.endswith(ending))].view(torch.uint8).view(-1)
        data[1:64:2] ^= 0x11

    return edit


def remove(ending):
    return lambda tensors: tensors.pop(next(name for name in tensors if name.endswith(ending)))


def add(tensors):
    tensors["model.layers.0.mlp.up_proj.bias"] = torch.ones(128)


@pytest.mark.parametrize(
    ("layout", "options"), [(k, o) for k, every in OPTIONS.items() for o in every], ids=str
)
def test_each_option_on_each_layout_passes(inputs, layout, options, tmp_path):
    base, adapter = inputs[layout]
    adapterctl.merge(adapter, base=base, output=tmp_path / OUTPUTS[layout], **options)
    report = adapterctl.check(adapter, base=base, merged=tmp_path / OUTPUTS[layout])
    assert report.ok, report.findings
    assert {weight.verdict for weight in report.weights} == {"once"}


def test_the_options_that_need_other_inputs_pass(tmp_path):
    model = tf.LlamaForSequenceClassification(tiny_model().config)
    base, adapter, _ = save_pair(tmp_path, model, lora(task_type="SEQ_CLS", target_modules=["q_proj"]))
    tokenizer().save_pretrained(tmp_path / "words")
    shaping = {"labels": "no,yes", "tokenizer": tmp_path / "words"}
    adapterctl.merge(adapter, base=base, output=tmp_path / "merged", **shaping)
    assert audit(adapter, base, tmp_path / "merged") == []
    edit_json(tmp_path / "merged/config.json", id2label={"0": "yes", "1": "no"})
    assert audit(adapter, base, tmp_path / "merged") == ["stale-config"]


@pytest.mark.parametrize(
    ("layout", "options", "has_receipt"),
    [("folder", {"quantize": format}, own) for format in (None, "nf4", "fp8") for own in (True, False)]
    + [("file", {}, True), ("pipeline", {}, True), ("pipeline", {}, False)],
    ids=str,
)
def test_each_single_change_fails(inputs, layout, options, has_receipt, tmp_path):
    base, adapter = inputs[layout]
    right = tmp_path / "right" / OUTPUTS[layout]
    adapterctl.merge(adapter, base=base, output=right, **options)
    if not has_receipt:
        (right / "adapterctl_receipt.json").unlink()
    assert audit(adapter, base, right) == []
    weights, config, updated, untouched = {
        "folder": ("model.safetensors", "config.json", "q_proj.weight", "k_proj.weight"),
        "file": ("", None, "q_proj.weight", "k_proj.weight"),
        "pipeline": (
            "unet/diffusion_pytorch_model.safetensors",
            "unet/config.json",
            "to_q.weight",
            "norm1.weight",
        ),
    }[layout]
    edits = [flip("norm.weight"), remove("norm.weight"), add]
    if has_receipt or not options.get("quantize"):  # Another tool may choose other codes.
        edits += [flip(updated), flip(untouched)]
    if scales := {"nf4": "k_proj.weight.absmax", "fp8": "k_proj.weight_scale_inv"}.get(
        options.get("quantize")
    ):
        edits += [flip(scales)] * has_receipt
    changes = [lambda out, edit=edit: edit_tensors(out / weights, edit) for edit in edits]
    if config:
        field = "norm_eps" if layout == "pipeline" else "rms_norm_eps"
        changes.append(lambda out: edit_json(out / config, **{field: 0.1}))
    if layout == "folder":
        changes.append(
            lambda out: edit_json(out / config, rope_scaling={"rope_type": "linear", "factor": 2.0})
        )
        changes += [
            lambda out: edit_json(out / config, architectures=["MistralForCausalLM"]),
            lambda out: edit_tensors(out / weights, remove("lm_head.weight")),
            lambda out: edit_json(out / "generation_config.json", eos_token_id=7),
        ]
    if layout == "folder" and not options["quantize"]:
        stale = {"quant_method": "bitsandbytes", "load_in_4bit": True}
        changes.append(lambda out: edit_json(out / config, quantization_config=stale))
    if has_receipt and layout == "folder":
        changes += [
            lambda out: (out / "chat_template.jinja").write_text("another"),
            lambda out: (out / "chat_template.jinja").unlink(),
            lambda out: (out / "special_tokens_map.json").write_text("{}"),
        ]
    if has_receipt and layout == "pipeline":
        changes += [
            lambda out: edit_tensors(out / "text_encoder/model.safetensors", flip("weight")),
            lambda out: edit_json(out / "scheduler/scheduler_config.json", beta_end=0.5),
        ]
    for number, change in enumerate(changes):
        changed = shutil.copytree(right.parent, tmp_path / str(number)) / right.name
        change(changed)
        assert audit(adapter, base, changed), number


def test_each_single_change_to_a_gguf_file_fails(inputs, tmp_path):
    base, adapter = inputs["gguf"]
    adapterctl.merge(adapter, base=base, output=tmp_path / "right.gguf", quantize="same")
    for name in ("blk.0.attn_q.weight", "blk.0.attn_k.weight", "output_norm.weight", "llama.rope.freq_base"):
        reader = gguf.GGUFReader(shutil.copy(tmp_path / "right.gguf", tmp_path / f"{name}.gguf"), "r+")
        data = {tensor.name: tensor.data for tensor in reader.tensors}.get(name)
        data = reader.fields[name].parts[-1] if data is None else data
        data.reshape(-1).view(np.uint8)[2:34] ^= 0x01
        reader.data.flush()
        assert audit(adapter, base, tmp_path / f"{name}.gguf"), name


@pytest.mark.parametrize("change", ["added", "removed", "entry", "tokens"])
def test_a_gguf_file_with_a_part_more_or_less_fails(inputs, change, tmp_path):
    base, adapter = inputs["gguf"]
    adapterctl.merge(adapter, base=base, output=tmp_path / "right.gguf")
    reader = gguf.GGUFReader(tmp_path / "right.gguf")
    for is_changed in (False, True):
        fields = {key: one for key, one in reader.fields.items() if not key.startswith("GGUF.")}
        tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
        writer = gguf.GGUFWriter(tmp_path / "copy.gguf", fields.pop("general.architecture").contents())
        if is_changed and change == "added":
            tensors["blk.0.ffn_up.bias"] = np.ones(96, "f4"), None
        elif is_changed and change == "removed":
            del tensors["blk.1.ffn_norm.weight"]
        elif is_changed:
            del fields["llama.rope.freq_base" if change == "entry" else "tokenizer.ggml.tokens"]
        for key, field in fields.items():
            writer.add_key_value(key, field.contents(), *field.types)
        for name, (data, kind) in tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
            step()
        writer.close()
        assert bool(audit(adapter, base, tmp_path / "copy.gguf")) == is_changed


def test_a_head_of_its_own_in_place_of_the_tie_fails(tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(tie_word_embeddings=True), lora())
    wrapped.merge_and_unload().save_pretrained(merged := tmp_path / "merged")
    head = {"lm_head.weight": load_file(merged / "model.safetensors")["model.embed_tokens.weight"].clone()}
    edit_tensors(merged / "model.safetensors", lambda tensors: tensors.update(head))
    assert audit(adapter, base, merged) == []
    edit_tensors(merged / "model.safetensors", lambda tensors: tensors["lm_head.weight"].normal_())
    edit_json(merged / "config.json", tie_word_embeddings=False)
    assert audit(adapter, base, merged) == ["untouched-changed", "stale-config"]


@pytest.mark.parametrize(
    "stated",
    [["LlamaForSequenceClassification"], ["Qwen2ForCausalLM"], ["PeftModelForCausalLM"], None],
    ids=str,
)
def test_another_tools_merge_fails_if_it_names_a_class_that_was_not_trained(stated, tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(), lora(task_type="CAUSAL_LM"))
    wrapped.merge_and_unload().save_pretrained(merged := tmp_path / "merged")
    edit_json(base / "config.json", architectures=["LLaMAForCausalLM"])  # Saving again mends such a name.
    assert audit(adapter, base, merged) == []
    edit_json(merged / "config.json", architectures=stated)
    assert "stale-config" in audit(adapter, base, merged)


def test_packed_weights_of_another_model_fail_without_a_receipt(inputs, tmp_path):
    base, adapter = inputs["folder"]
    other = shutil.copytree(base, tmp_path / "other")
    edit_tensors(
        other / "model.safetensors", lambda t: t["model.layers.0.mlp.up_proj.weight"].normal_(0, 0.05)
    )
    adapterctl.merge(adapter, base=other, output=tmp_path / "merged", quantize="nf4")
    (tmp_path / "merged/adapterctl_receipt.json").unlink()
    assert audit(adapter, base, tmp_path / "merged") == ["untouched-changed"]


@pytest.mark.parametrize("tool", ["adapterctl", "peft"])
def test_a_method_that_only_peft_merges_passes(tool, tmp_path):
    base, adapter, wrapped = save_pair(
        tmp_path, tiny_model(), peft.VeraConfig(r=4, target_modules=["q_proj"])
    )
    if tool == "peft":
        wrapped.merge_and_unload().save_pretrained(tmp_path / "merged")
    else:
        adapterctl.merge(adapter, base=base, output=tmp_path / "merged")
    assert audit(adapter, base, tmp_path / "merged") == []
    assert audit(adapter, base, base)


def test_a_float64_base_passes(tmp_path):
    base, adapter, _ = save_pair(tmp_path, tiny_model(dtype=torch.float64), lora())
    adapterctl.merge(adapter, base=base, output=tmp_path / "merged", dtype="float32")
    assert audit(adapter, base, tmp_path / "merged") == []


@pytest.mark.parametrize("size", [0.1, 0.002])
def test_a_gguf_file_whose_tied_head_is_a_copy_passes(size, tmp_path):
    architecture, model = tiny_family("llama", hidden_size=128, head_dim=32)
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    trained(model, lora(target_modules=[*LINEAR, "embed_tokens"]), size=size).save_pretrained(tmp_path / "a")
    kind = lambda name: "Q8_0" if name == "output.weight" else "Q4_0"  # noqa: E731
    base = write_gguf_model(model, architecture, tmp_path / "base.gguf", kind)
    adapterctl.merge(tmp_path / "a", base=base, output=tmp_path / "merged.gguf", quantize="same")
    assert audit(tmp_path / "a", base, tmp_path / "merged.gguf") == []


@pytest.mark.parametrize("size", [0.02, 0.002, 0.0005])
def test_a_merge_that_was_converted_and_quantized_passes(size, tmp_path):
    architecture, model = tiny_family("llama", hidden_size=256, intermediate_size=512, head_dim=64)
    model.bfloat16().save_pretrained(tmp_path / "base")
    trained(model, lora(), size=size).save_pretrained(tmp_path / "a")
    adapterctl.merge(tmp_path / "a", base=tmp_path / "base", output=tmp_path / "merged")
    converted = write_gguf_model(load(tmp_path / "merged"), architecture, tmp_path / "merged.gguf", "Q8_0")
    assert audit(tmp_path / "a", tmp_path / "base", converted) == []


@pytest.mark.parametrize(
    "options",
    [{"dtype": "x"}, {"quantize": "x"}, {"as_quantized": 3}, {"scale": 3}, {"alpha": "x"}, {"include": [1]}],
    ids=str,
)
def test_a_receipt_that_cannot_be_followed_leaves_the_verdict_to_the_tensors(inputs, options, tmp_path):
    base, adapter = inputs["folder"]
    adapterctl.merge(adapter, base=base, output=tmp_path / "merged")
    path = tmp_path / "merged/adapterctl_receipt.json"
    edit_json(path, merges=[read_json(path)["merges"][0] | {"options": options}])
    assert audit(adapter, base, tmp_path / "merged") == []


def test_an_alpha_comes_from_the_receipt_unless_a_flag_gives_one(tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(), lora())
    (adapter / "adapter_config.json").unlink()
    adapterctl.merge(adapter, base=base, output=(merged := tmp_path / "merged"), alpha=6)
    assert_same_logits(load(merged), wrapped)
    assert audit(adapter, base, merged) == []
    assert audit(adapter, base, merged, alpha=3)
    assert audit(adapter, base, merged, alpha=0)


def test_a_runs_step_comes_from_the_receipt_unless_the_run_has_its_own_adapter(tmp_path):
    model, run, base, merged = tiny_model(), tmp_path / "run", tmp_path / "base", tmp_path / "merged"
    model.save_pretrained(base)
    for step in (5, 9):
        trained(model, lora(), seed=step).save_pretrained(run / f"checkpoint-{step}")
    adapterctl.merge(run, base=base, output=merged, checkpoint=5)
    assert_same_logits(load(merged), trained(model, lora(), seed=5))
    assert audit(run, base, merged) == []
    assert audit(run, base, merged, checkpoint="last")
    changed = shutil.copytree(merged, tmp_path / "changed")
    edit_tensors(changed / "model.safetensors", flip("q_proj.weight"))
    assert audit(run, base, changed)
    trained(model, lora(), seed=9).save_pretrained(run)
    assert audit(run, base, merged)


def test_the_audit_asks_for_a_config_that_the_receipt_only_names(tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(), lora())
    config = shutil.copy(adapter / "adapter_config.json", tmp_path / "right.json")
    edit_json(adapter / "adapter_config.json", lora_alpha=2)
    adapterctl.merge(adapter, base=base, output=(merged := tmp_path / "merged"), config=config)
    assert_same_logits(load(merged), wrapped)
    assert audit(adapter, base, merged, config=config) == []
    report = adapterctl.check(adapter, base=base, merged=merged)
    assert not report.ok and any("--config right.json" in one.message for one in report.findings)
