"""The receipt, the model card, `--tokenizer` and `--labels`."""

import json
import shutil

import pytest
import torch
import transformers as tf
from huggingface_hub import ModelCard
from safetensors import safe_open

import adapterctl
from tests.support.files import factors, read_json, read_tensors, snapshot, write_adapter, write_base
from tests.support.live_models import save_base, tokenizer
from tests.support.models import load, lora, tiny_model, trained

RECEIPT = "adapterctl_receipt.json"
CARD = """---
license: other
license_name: tiny-terms
language: [en]
pipeline_tag: text-generation
tags: [small, "yes"]
base_model: org/older
model-index: [{name: base, results: []}]
---
# The base
"""


@pytest.fixture
def pair(tmp_path):
    base = write_base(tmp_path / "tiny", dtype=torch.float32)
    return base, write_adapter(tmp_path / "run/checkpoint-5", base_model_name_or_path="org/Tiny")


def test_the_same_inputs_give_the_same_bytes_wherever_they_lie(cli, pair, tmp_path):
    base, adapter = pair
    other = tmp_path / "elsewhere"
    for path in pair:
        shutil.copytree(path, other / path.relative_to(tmp_path))
    config = adapter / "adapter_config.json"
    adapterctl.merge(
        (adapter, 0.5), base=base, output=tmp_path / "a", dtype="bf16", config=config, layers=[0]
    )
    flags = ["--dtype", "bfloat16", "--config", config, "--layers", "0", "-j", 1, "--base", other / "tiny"]
    assert cli("merge", f"{other}/run:0.5", "--checkpoint", 5, *flags, "-o", other / "b").status == 0
    assert snapshot(tmp_path / "a") == snapshot(other / "b")
    assert not any(tmp_path.name.encode() in data for data in snapshot(tmp_path / "a").values())
    (merge,) = read_json(tmp_path / "a" / RECEIPT)["merges"]
    assert merge["options"] == {"config": "adapter_config.json", "dtype": "bfloat16", "layers": "0"}
    assert (merge["adapterctl"], merge["base"]) == (adapterctl.__version__, "tiny")
    content_hash = adapterctl.inspect(adapter, stats=True).hash
    (entry,) = merge["adapters"]
    assert (entry["name"], entry["weight"], entry["hash"]) == ("run/checkpoint-5", 0.5, content_hash)
    assert (entry["commit"], entry["changed"]) == (None, ["model.layers.*.self_attn.q_proj.weight"])
    assert "0.5 × run/checkpoint-5" in cli("inspect", tmp_path / "a").out


@pytest.mark.parametrize("first", ["once", "once.safetensors"])
def test_an_adapter_goes_in_twice_only_on_request(first, pair, tmp_path):
    base, adapter = pair
    once = tmp_path / first
    adapterctl.merge(adapter, base=base, output=once)
    renamed = write_adapter(tmp_path / "renamed", factors(prefix="_orig_mod.base_model.model."))
    for source, options in ((adapter, {"dry_run": True}), (renamed, {}), ((adapter, -2), {})):
        with pytest.raises(adapterctl.InputError, match="--again") as caught:
            adapterctl.merge(source, base=once, output=tmp_path / "twice", **options)
        assert caught.value.code == "already-merged"
    assert "already-merged" in [finding.code for finding in adapterctl.check(adapter, base=once).findings]
    adapterctl.merge(adapter, base=once, output=tmp_path / "twice", again=True)
    assert len(adapterctl.inspect(tmp_path / "twice").receipt) == 2
    with safe_open(tmp_path / "twice/model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}

    adapterctl.merge(write_adapter(tmp_path / "other", factors(seed=5)), base=once, output=tmp_path / "both")
    adapterctl.merge((adapter, -1), base=once, output=tmp_path / "undone")
    torch.testing.assert_close(read_tensors(tmp_path / "undone"), read_tensors(base))
    assert len(adapterctl.merge(adapter, base=tmp_path / "undone", output=tmp_path / "redone").receipt) == 3


INCOMPLETE = {"adapterctl": "0.3.0", "base": "b", "adapters": [{"name": "a"}], "options": {}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"receipt_version": 2, "merges": {}}', "of version 2"),
        (json.dumps({"receipt_version": 1, "merges": [INCOMPLETE]}), "field weight"),
        ('{"receipt_version": 1, "mer', "not valid JSON"),
        ("[]", "field receipt_version"),
        ("", "is empty"),
    ],
)
def test_a_receipt_that_cannot_be_read_is_named(text, message, pair, tmp_path):
    base, adapter = pair
    (base / RECEIPT).write_text(text)
    for report in (adapterctl.inspect(base), adapterctl.check(base)):
        (finding,) = report.findings
        assert (finding.code, finding.severity) == ("bad-receipt", "warning") and message in finding.message
    with pytest.raises(adapterctl.InputError, match=message):
        adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    report = adapterctl.merge(adapter, base=base, output=tmp_path / "out", again=True)
    assert message in report.warnings[0] and len(adapterctl.inspect(tmp_path / "out").receipt) == 1


def test_a_receipt_may_gain_fields_within_its_version(pair, tmp_path):
    base, adapter = pair
    adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    values = read_json(tmp_path / "out" / RECEIPT)
    values["merges"][0]["later"] = True
    (tmp_path / "out" / RECEIPT).write_text(json.dumps(values))
    assert adapterctl.inspect(tmp_path / "out").receipt[0].base == "tiny"


@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")]
)
def test_the_card_has_the_bases_licence_and_tags(newline, encoding, pair, tmp_path):
    base, adapter = pair
    (base / "README.md").write_text(CARD, encoding, newline=newline)
    adapterctl.merge(adapter, base=base, output=tmp_path / "once")
    other = write_adapter(tmp_path / "style", factors(seed=5))
    adapterctl.merge((other, 0.5), base=tmp_path / "once", output=tmp_path / "both")
    card = ModelCard.load(tmp_path / "both/README.md")
    assert card.data.to_dict() == {
        "base_model": "org/Tiny",
        "base_model_relation": "finetune",
        "license": "other",
        "license_name": "tiny-terms",
        "language": ["en"],
        "pipeline_tag": "text-generation",
        "tags": ["small", "yes", "adapterctl"],
    }
    assert "| `run/checkpoint-5` | 1 |" in card.text and "| `style` | 0.5 |" in card.text


@pytest.mark.parametrize("text", [None, "", "# Only words", "---\nlicense: [\n---\n"])
def test_a_base_without_a_usable_card_still_merges(text, tmp_path):
    base = write_base(tmp_path / "base")
    if text is not None:
        (base / "README.md").write_text(text)
    report = adapterctl.merge(write_adapter(tmp_path / "adapter"), base=base, output=tmp_path / "out")
    assert len(report.warnings) == (1 if text and "license" in text else 0)
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.to_dict() == {"tags": ["adapterctl"]} and "No licence was found" in card.text


def test_the_named_tokenizer_wins_and_sets_the_end_token(tmp_path):
    base, adapter, named, out = (tmp_path / name for name in ("base", "adapter", "named", "out"))
    trained(save_base(base), lora()).save_pretrained(adapter)
    larger, chat = tokenizer(), tokenizer()
    larger.add_tokens(["<a>", "<b>"])
    larger.save_pretrained(adapter)
    chat.add_special_tokens({"eos_token": "<end>"})
    chat.chat_template = "{{ messages[0].content }}"
    chat.save_pretrained(named)
    adapterctl.merge(adapter, base=base, output=out, tokenizer=named)
    found = tf.AutoTokenizer.from_pretrained(out)
    assert (found.get_vocab(), found.chat_template) == (chat.get_vocab(), chat.chat_template)
    assert load(out).generation_config.eos_token_id[0] == chat.eos_token_id

    chat.add_tokens([f"<{number}>" for number in range(40)])
    chat.save_pretrained(named)
    for source, message in ((named, "merged embedding 48 rows"), (tmp_path, "holds no tokenizer")):
        with pytest.raises(adapterctl.InputError, match=message):
            adapterctl.merge(adapter, base=base, output=tmp_path / "bad", tokenizer=source)


def test_labels_name_the_heads_outputs(cli, tmp_path):
    tiny_model("bert").save_pretrained(tmp_path / "base")
    (tmp_path / "base/README.md").write_text(CARD)
    model = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    trained(
        model, lora(task_type="SEQ_CLS", modules_to_save=["pooler"], target_modules=["query"])
    ).save_pretrained(tmp_path / "adapter")
    line = ("merge", tmp_path / "adapter", "-o", tmp_path / "out", "--labels")
    assert "3 outputs" in cli(*line, "bad,good").err and cli(*line, "bad,,good").status == 2
    assert cli(*line, "bad, so-so,good").status == 0
    config = tf.AutoConfig.from_pretrained(tmp_path / "out")
    assert config.id2label == {0: "bad", 1: "so-so", 2: "good"} and config.label2id["good"] == 2
    assert ModelCard.load(tmp_path / "out/README.md").data.pipeline_tag is None
