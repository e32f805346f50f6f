"""A merged model reads, and ends, text as the trained one did."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers as tf
from transformers.trainer_utils import align_special_tokens

import adapterctl
from adapterctl import live
from tests.support import multimodal
from tests.support.chat_training import assert_merged_model_stops
from tests.support.files import read_json, read_tensors, snapshot
from tests.support.live_models import save_base, tokenizer
from tests.support.models import VOCABULARY, disturb, load, lora, tiny_model, trained

END, OLD_END = 29, 2
OLD_TEMPLATE, TEMPLATE = "{{ messages[0].content }}", "{{ messages[0].content }} <end>"


def chat_tokenizer(template=TEMPLATE, **tokens):
    chat = tokenizer()
    chat.add_special_tokens({"eos_token": "<end>", **tokens})
    chat.chat_template = template
    return chat


def save_run(folder, chat, model=None):
    model = save_base(folder / "base", model)
    trained(model, lora(target_modules=["q_proj"], task_type="CAUSAL_LM")).save_pretrained(folder / "adapter")
    chat.save_pretrained(folder / "adapter")
    return folder / "base", folder / "adapter", folder / "out"


def edit(path, **fields):
    path.write_text(json.dumps(read_json(path) | fields))


def special_ids(model):
    configs = (model.config.get_text_config(), model.generation_config)
    return [(config.eos_token_id, config.bos_token_id, config.pad_token_id) for config in configs]


def audit(base, adapter, out):
    """Most adapters here get their end token without training, which is not the merge's fault."""
    findings = adapterctl.check(adapter, base=base, merged=out).findings
    return {f.code: f for f in findings if f.code != "untrained-end"}


def test_a_model_that_trainer_taught_a_new_end_token_stops_there(cli, tmp_path):
    save_base(tmp_path / "base")
    assert_merged_model_stops(cli, tmp_path, tmp_path / "base", "a b", "c d", steps=40, rate=3e-2)


@pytest.mark.parametrize(
    "make",
    [tiny_model, lambda: tiny_model(eos_token_id=[2, 5]), lambda: multimodal.tiny_multimodal("llava")],
    ids=["one-end", "two-ends", "nested"],
)
def test_the_ids_are_those_that_trainer_would_set(make, tmp_path):
    chat = chat_tokenizer(bos_token="<start>", pad_token="<pad>")
    base, adapter, out = save_run(tmp_path, chat, make())
    expected = load(base)
    align_special_tokens(expected, chat)
    assert (
        END in expected.generation_config.eos_token_id and OLD_END in expected.generation_config.eos_token_id
    )
    report = adapterctl.merge(adapter, base=base, output=out)
    assert any(note.startswith(f"eos_token_id is now [{END}, {OLD_END}") for note in report.notes)
    assert special_ids(load(out)) == special_ids(expected) and not audit(base, adapter, out)
    assert special_ids(live.load_merged(base, adapter).model) == special_ids(expected)
    attached = live.load_with_adapters(base, {"chat": adapter}, active="chat").model
    assert special_ids(attached) == special_ids(expected)


def test_without_a_generation_config_both_end_tokens_stop(tmp_path):
    base, adapter, out = save_run(tmp_path, chat_tokenizer())
    (base / "generation_config.json").unlink()
    adapterctl.merge(adapter, base=base, output=out)
    assert load(out).generation_config.eos_token_id == [END, OLD_END]


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config.json": {
                "eos_token": "<end>",
                "added_tokens_decoder": {END: {"content": "<end>"}},
            }
        },
        {"special_tokens_map.json": {"eos_token": {"content": "<end>"}}, "added_tokens.json": {"<end>": END}},
        {"tokenizer_config.json": {"eos_token": "<end>"}, "vocab.json": {"<end>": END}},
    ],
)
def test_the_files_of_older_releases_name_the_end_token_too(files, tmp_path):
    base, adapter, out = save_run(tmp_path, chat_tokenizer())
    for path in adapter.glob("tokenizer*"):
        path.unlink()
    for name, values in files.items():
        (adapter / name).write_text(json.dumps(values))
    adapterctl.merge(adapter, base=base, output=out)
    assert load(out).generation_config.eos_token_id == [END, OLD_END]


def test_an_id_without_a_row_and_an_unchanged_tokenizer_change_nothing(tmp_path):
    chat = tokenizer(*map(str, range(VOCABULARY)))
    chat.add_special_tokens({"pad_token": "<pad>"})
    base, adapter, out = save_run(tmp_path, chat)
    adapterctl.merge(adapter, base=base, output=out, allow="vocabulary-mismatch")
    assert all(
        snapshot(out)[name] == snapshot(base)[name] for name in ("config.json", "generation_config.json")
    )


@pytest.mark.parametrize("older", ["file", "config", "named"])
@pytest.mark.parametrize("newer", ["none", "null", "file", "config"])
def test_the_chat_template_is_the_adapters_and_else_the_bases(older, newer, tmp_path):
    base, adapter, out = save_run(tmp_path, chat_tokenizer(TEMPLATE if newer == "file" else None))
    if newer in ("null", "config"):
        edit(adapter / "tokenizer_config.json", chat_template=TEMPLATE if newer == "config" else None)
    old = tokenizer()
    old.chat_template = {"default": OLD_TEMPLATE, "tools": "x"} if older == "named" else OLD_TEMPLATE
    old.save_pretrained(base)
    if older == "config":
        (base / "chat_template.jinja").unlink()
        edit(base / "tokenizer_config.json", chat_template=OLD_TEMPLATE)
    report = adapterctl.merge(adapter, base=base, output=out)
    is_kept = newer in ("none", "null")
    expected = old.chat_template if is_kept else TEMPLATE
    assert tf.AutoTokenizer.from_pretrained(out).chat_template == expected
    assert live.load_merged(base, adapter).tokenizer.chat_template == expected
    assert any("has no chat template" in note for note in report.notes) == is_kept
    assert not audit(base, adapter, out)


def test_the_audit_finds_what_a_merge_by_hand_forgets(tmp_path):
    base, adapter, out = save_run(tmp_path, chat_tokenizer(pad_token="<pad>"))
    peft.PeftModel.from_pretrained(load(base), adapter).merge_and_unload().save_pretrained(out)
    assert "wrong-tokenizer" in audit(base, adapter, out)
    tokenizer().save_pretrained(out)
    finding = audit(base, adapter, out)["wrong-tokenizer"]
    assert finding.severity == "error" and finding.details == [
        f"<end> should be token {END}",
        f"<pad> should be token {END + 1}",
        "its end token should be <end>",
        "it has no chat template",
    ]
    tf.AutoTokenizer.from_pretrained(adapter).save_pretrained(out)
    findings = adapterctl.check(adapter, base=base, merged=out).findings
    assert [f.severity for f in findings if f.code == "stale-token-id"] == ["error", "warning"]
    edit(out / "generation_config.json", eos_token_id=[OLD_END, END], pad_token_id=END + 1)
    assert not audit(base, adapter, out)


def test_a_merge_without_a_tokenizer_passes_if_the_bases_will_do(tmp_path):
    base, adapter, out = save_run(tmp_path, tokenizer())
    peft.PeftModel.from_pretrained(load(base), adapter).merge_and_unload().save_pretrained(out)
    assert not audit(base, adapter, out)


def test_a_base_that_is_extracted_from_a_run_stops_at_the_runs_end_token(tmp_path):
    save_base(tmp_path / "base")
    run = multimodal.save_whole(trained(load(tmp_path / "base"), lora()), tmp_path / "run")
    chat_tokenizer().save_pretrained(run)
    adapterctl.extract(run, output=tmp_path / "adapter", base_out=tmp_path / "out")
    assert load(tmp_path / "out").generation_config.eos_token_id == [END, OLD_END]


def test_combined_adapters_get_the_tokenizer_with_the_most_tokens(tmp_path):
    _, adapter, out = save_run(tmp_path, chat_tokenizer())
    tokenizer().save_pretrained(shutil.copytree(adapter, tmp_path / "plain"))
    adapterctl.combine([tmp_path / "plain", adapter], output=out)
    assert tf.AutoTokenizer.from_pretrained(out).eos_token_id == END


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("added", [0, 2])
def test_a_frozen_table_that_replaces_a_siblings_is_refused(tied, added, tmp_path):
    model = tiny_model(tie_word_embeddings=tied)
    sibling = copy.deepcopy(model)
    disturb(sibling.parameters(), 0.007)
    model.save_pretrained(tmp_path / "base")
    sibling.save_pretrained(tmp_path / "sibling")
    model.to(torch.bfloat16).float().resize_token_embeddings(VOCABULARY + added, mean_resizing=False)
    adapter = tmp_path / "adapter"
    trained(model, lora(trainable_token_indices=[47])).save_pretrained(adapter, save_embedding_layers=True)
    assert not adapterctl.merge(adapter, base=tmp_path / "base", output=tmp_path / "own").warnings
    options = {"base": tmp_path / "sibling", "output": tmp_path / "out"}
    with pytest.raises(adapterctl.InputError):
        adapterctl.merge(adapter, **options)
    (warning,) = adapterctl.merge(adapter, **options, allow="embedding-replaced").warnings
    assert "differs from the base's by 1" in warning and ("--exclude" in warning) == (not added)
    if not added:
        keys = [flag.strip() for flag in warning.split("--exclude")[1:]]
        adapterctl.merge(adapter, base=tmp_path / "sibling", output=tmp_path / "kept", exclude=keys)
        kept, own = read_tensors(tmp_path / "kept"), read_tensors(tmp_path / "sibling")
        for name in own.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
            assert torch.equal(kept[name][:47], own[name][:47])
