"""Bases whose files differ from the model in memory, and adapters that change more than weights."""

import copy
import json

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import adapterctl
from tests.support.faithful import assert_faithful
from tests.support.files import (
    P,
    Q,
    factors,
    random,
    read_json,
    read_tensors,
    snapshot,
    write_adapter,
    write_base,
)
from tests.support.models import assert_same_logits, load, logits, lora, save_pair, tiny_model, trained

TIES = {
    "embedding": ({"target_modules": ["embed_tokens"]}, False),
    "head": ({"target_modules": ["lm_head"]}, False),
    "both-apart": ({"target_modules": ["embed_tokens", "lm_head"]}, False),
    "kept-tied": ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "saved-head": ({"modules_to_save": ["lm_head"]}, False),
    "saved-embedding": ({"modules_to_save": ["embed_tokens"]}, False),
    "saved-tied": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "tokens": ({"trainable_token_indices": [7, 4]}, True),
    "elsewhere": ({}, True),
}


@pytest.mark.parametrize("case", TIES)
def test_tied_weights_stay_tied_only_while_equal(case, tmp_path):
    settings, stays_tied = TIES[case]
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(tie_word_embeddings=True), lora(**settings))
    assert_faithful(adapterctl.merge(adapter, base=base, output=tmp_path / "out"), [adapter, base], wrapped)
    assert read_json(tmp_path / "out/config.json")["tie_word_embeddings"] is stays_tied
    assert ("lm_head.weight" in read_tensors(tmp_path / "out")) is not stays_tied
    assert adapterctl.check(adapter, base=base, merged=tmp_path / "out", strict=True).findings == []


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {"target_modules": ["wte"]}),
        ("gpt2", {"target_modules": ["lm_head", "c_attn"]}),
        ("bert", {"target_modules": ["word_embeddings"]}),
        ("bert", {"target_modules": ["query"], "modules_to_save": ["decoder"]}),
        ("t5", {"target_modules": ["lm_head"]}),
        ("t5", {"target_modules": ["embed_tokens"]}),
        ("bart", {"target_modules": ["lm_head"]}),
        ("whisper", {"target_modules": ["proj_out"]}),
    ],
)
def test_other_families_untie(architecture, settings, tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(architecture), lora(**settings))
    assert_faithful(adapterctl.merge(adapter, base=base, output=tmp_path / "out"), [adapter, base], wrapped)


def test_untying_reaches_a_nested_text_config(tmp_path):
    text = {"model_type": "llama", "tie_word_embeddings": True}
    base = write_base(tmp_path / "base", {"lm_head.weight": None}, tie_word_embeddings=True, text_config=text)
    adapter = write_adapter(tmp_path / "a", factors("lm_head", 16), target_modules=["lm_head"])
    adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    config = read_json(tmp_path / "out/config.json")
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is False


@pytest.mark.parametrize("size", [44, 53])
@pytest.mark.parametrize(
    ("architecture", "tied", "settings"),
    [
        ("llama", False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", True, {}),
        ("llama", False, {"target_modules": ["embed_tokens", "lm_head"]}),
        ("bart", True, {}),
    ],
)
def test_changed_vocabulary(architecture, tied, settings, size, tmp_path):
    model = tiny_model(architecture, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "base")
    model.resize_token_embeddings(size, mean_resizing=False)
    wrapped = trained(model, lora(**settings))
    wrapped.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    adapterctl.merge(tmp_path / "adapter", base=tmp_path / "base", output=tmp_path / "out")
    assert read_json(tmp_path / "out/config.json")["vocab_size"] == size
    assert adapterctl.check(tmp_path / "adapter", base=tmp_path / "base").findings == []
    assert_same_logits(load(tmp_path / "out"), wrapped)


def test_vocabulary_grown_on_one_side_only_is_refused(tmp_path):
    adapter = write_adapter(tmp_path / "a", factors() | {f"{P}model.embed_tokens.weight": random(18, 8)})
    with pytest.raises(adapterctl.InputError, match=r"lm_head\.weight has 16 rows"):
        adapterctl.merge(adapter, base=write_base(tmp_path / "base"), output=tmp_path / "out")


@pytest.mark.parametrize(
    ("architecture", "model_class", "task"),
    [
        ("llama", tf.LlamaForSequenceClassification, "SEQ_CLS"),
        ("gpt2", tf.GPT2ForSequenceClassification, "SEQ_CLS"),
        ("bert", tf.BertForTokenClassification, "TOKEN_CLS"),
    ],
)
@pytest.mark.parametrize("bare", [False, True])
def test_head_that_the_base_lacks(architecture, model_class, task, bare, tmp_path):
    model = tiny_model(architecture)
    (model.base_model if bare else model).save_pretrained(tmp_path / "base")
    wrapped = trained(
        model_class.from_pretrained(tmp_path / "base", num_labels=5),
        lora(task_type=task, target_modules=["q_proj", "c_attn", "query"]),
    )
    wrapped.save_pretrained(tmp_path / "adapter")
    report = adapterctl.merge(tmp_path / "adapter", base=tmp_path / "base", output=tmp_path / "out")
    old_head = [name for name in read_tensors(tmp_path / "base") if name.startswith(("lm_head", "cls"))]
    merged = load(
        tmp_path / "out",
        allow_unexpected=[
            *old_head,
            *(n.replace("gamma", "weight").replace("beta", "bias") for n in old_head),
        ],
    )
    assert type(merged) is model_class and report.added
    assert_same_logits(merged, wrapped)
    assert adapterctl.check(tmp_path / "adapter", base=tmp_path / "base", strict=True).findings == []


def test_base_saved_without_its_head_keeps_its_names(tmp_path):
    model = tiny_model("gpt2")
    model.transformer.save_pretrained(tmp_path / "base")
    wrapped = trained(model, lora(task_type="CAUSAL_LM"))
    wrapped.save_pretrained(tmp_path / "adapter")
    adapterctl.merge(tmp_path / "adapter", base=tmp_path / "base", output=tmp_path / "out")
    assert read_tensors(tmp_path / "out").keys() == read_tensors(tmp_path / "base").keys()
    assert_same_logits(load(tmp_path / "out", tf.GPT2LMHeadModel), wrapped)
    assert adapterctl.check(tmp_path / "adapter", base=tmp_path / "base", strict=True).findings == []


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = torch.nn.MultiheadAttention(6, 2)
        self.line, self.cube = torch.nn.Conv1d(3, 5, 2), torch.nn.Conv3d(2, 4, (1, 2, 3))
        self.grouped = torch.nn.Conv2d(4, 6, 2, groups=2)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["attention", "line", "cube"]},
        {"target_modules": ["attention"], "bias": "all"},
        {"target_modules": ["cube"], "use_dora": True},
    ],
)
def test_multihead_attention_and_convolutions(settings, tmp_path):
    model = Plain()
    save_file(model.state_dict(), tmp_path / "base.safetensors")
    wrapped = trained(model, lora(**settings))
    wrapped.save_pretrained(tmp_path / "adapter")
    adapterctl.merge(
        tmp_path / "adapter", base=tmp_path / "base.safetensors", output=tmp_path / "out.safetensors"
    )
    torch.testing.assert_close(
        read_tensors(tmp_path / "out.safetensors"), dict(wrapped.merge_and_unload().state_dict())
    )
    assert adapterctl.check(tmp_path / "adapter", base=tmp_path / "base.safetensors").findings == []


def test_grouped_convolution_is_refused(tmp_path):
    trained(Plain(), lora(target_modules=["grouped"])).save_pretrained(tmp_path / "adapter")
    with pytest.raises(adapterctl.InputError, match="grouped convolution"):
        adapterctl.merge(tmp_path / "adapter", base=tmp_path, output=tmp_path / "out")


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_weighted_adapters_apply_in_order(architecture, cli, tmp_path):
    model = tiny_model(architecture)
    model.save_pretrained(tmp_path / "base")
    for seed, (name, weight, config) in enumerate(
        [("a", -0.5, lora()), ("b", 0.25, lora(use_dora=True, r=3))]
    ):
        wrapped = trained(model, config, seed)
        wrapped.save_pretrained(tmp_path / name)
        before, merged = model.state_dict(), wrapped.merge_and_unload().state_dict()
        model.load_state_dict({key: before[key] + weight * (merged[key] - before[key]) for key in before})
    run = cli(
        "merge",
        f"{tmp_path}/a:-0.5",
        f"{tmp_path}/b:.25",
        "--base",
        tmp_path / "base",
        "-o",
        tmp_path / "out",
    )
    assert run.status == 0, run.err
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), model.state_dict())


def test_adapters_that_save_different_values_conflict(tmp_path):
    base = write_base(tmp_path / "base")
    adapters = [
        write_adapter(tmp_path / str(n), factors() | {f"{P}model.norm.weight": random(8, seed=n)})
        for n in (1, 2)
    ]
    with pytest.raises(adapterctl.InputError, match="save different values"):
        adapterctl.merge(adapters, base=base, output=tmp_path / "out")
    report = adapterctl.merge(adapters, base=base, output=tmp_path / "out", exclude="*norm*")
    assert (report.replaced, report.adapters[0].left_out) == (
        0,
        {f"{P}model.norm.weight": "left out on request"},
    )


@pytest.mark.parametrize("initialisation", ["pissa", "olora"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_residual_initialisations_on_either_base(initialisation, architecture, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 160} if architecture == "llama" else {"n_embd": 112}
    model = tiny_model(architecture, **sizes)
    model.save_pretrained(tmp_path / "base")
    wrapped = trained(model, lora(init_lora_weights=initialisation), size=0.01)
    wrapped.save_pretrained(tmp_path / "adapter")
    copy.deepcopy(wrapped).unload().save_pretrained(tmp_path / "residual")
    adapterctl.merge(tmp_path / "adapter", base=tmp_path / "base", output=tmp_path / "one")
    adapterctl.merge(
        tmp_path / "adapter", base=tmp_path / "residual", residual_base=True, output=tmp_path / "two"
    )
    for output in ("one", "two"):
        assert_same_logits(load(tmp_path / output), wrapped, 1e-3)
    if initialisation == "pissa":
        with pytest.raises(adapterctl.InputError, match="--residual-base"):
            adapterctl.merge(tmp_path / "adapter", base=tmp_path / "residual", output=tmp_path / "three")


def test_pruned_adalora(tmp_path):
    config = peft.AdaLoraConfig(init_r=3, target_r=1, lora_alpha=5, total_step=9, target_modules=["q_proj"])
    model = tiny_model()
    base, adapter, wrapped = save_pair(tmp_path, model, config)
    names = [name.removeprefix(P) for name, _ in wrapped.named_parameters() if "lora_E" in name]
    config.rank_pattern = dict(zip(names, ([True, False, True], [False] * 3), strict=True))
    wrapped.save_pretrained(adapter)
    report = adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    assert set(report.adapters[0].left_out.values()) == {"pruned to rank 0"}
    assert_same_logits(load(tmp_path / "out"), peft.PeftModel.from_pretrained(model, adapter))


def test_pickled_and_sharded_inputs_and_outputs(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    base, adapter, wrapped = save_pair(tmp_path, model, lora())
    wrapped.save_pretrained(tmp_path / "bin", safe_serialization=False)
    model.save_pretrained(tmp_path / "shards", max_shard_size="8KB")
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    runs = {
        "a": (tmp_path / "bin", tmp_path / "shards", None),
        "b": (adapter / "adapter_model.safetensors", tmp_path / "pickled", None),
        "c": (adapter, base, "5KB"),
    }
    for name, (source, model_folder, size) in runs.items():
        adapterctl.merge(source, base=model_folder, output=tmp_path / name, max_shard_size=size)
        assert_same_logits(load(tmp_path / name), wrapped)
    index = "model.safetensors.index.json"
    assert (
        read_json(tmp_path / "a" / index)["weight_map"]
        == read_json(tmp_path / "shards" / index)["weight_map"]
    )
    assert len(list((tmp_path / "c").glob("*.safetensors"))) > 3


def test_whole_wrapped_model_is_its_own_base(tmp_path):
    wrapped = trained(tiny_model(), lora(modules_to_save=["lm_head"]))
    wrapped.config.save_pretrained(tmp_path / "whole")
    torch.save(wrapped.state_dict(), tmp_path / "whole/pytorch_model.bin")
    with pytest.raises(adapterctl.InputError, match="states no alpha"):
        adapterctl.merge(tmp_path / "whole", output=tmp_path / "out")
    adapterctl.merge(tmp_path / "whole", output=tmp_path / "out", alpha=6)
    assert_same_logits(load(tmp_path / "out", tf.LlamaForCausalLM), wrapped)


def test_output_holds_what_a_model_needs_and_nothing_stale(tmp_path):
    base = write_base(tmp_path / "base")
    adapter = write_adapter(tmp_path / "adapter", base_model_name_or_path=str(base))
    for name in (
        "pytorch_model.bin",
        "model.onnx",
        "optimizer.pt",
        "trainer_state.json",
        "adapter_config.json",
    ):
        (base / name).write_text("stale")
    for folder, names in (
        (base, ("tokenizer.json", "LICENSE", "modeling_x.py")),
        (adapter, ("tokenizer.json", "README.md")),
    ):
        for name in names:
            (folder / name).write_text(json.dumps({folder.name: 1}))
    inputs = snapshot(tmp_path)
    report = adapterctl.merge(adapter, output=tmp_path / "out")
    written = snapshot(tmp_path / "out")
    carried = ["LICENSE", "config.json", "model.safetensors", "modeling_x.py", "tokenizer.json"]
    assert sorted(written) == report.files == sorted([*carried, "README.md", "adapterctl_receipt.json"])
    assert written["tokenizer.json"] == b'{"adapter": 1}' and report.base_from_config
    assert inputs.items() <= snapshot(tmp_path).items()
    before, after = read_tensors(base), read_tensors(tmp_path / "out")
    assert [name for name in before if not torch.equal(before[name], after[name])] == [f"{Q}.weight"]
    assert (report.updated, report.changed, report.copied) == (1, 1, len(before) - 1)


def test_bytes_do_not_depend_on_threads_and_rounding_is_reported(tmp_path):
    model = tiny_model(dtype=torch.bfloat16, hidden_size=512, intermediate_size=700, num_hidden_layers=1)
    base, adapter, _ = save_pair(tmp_path, model, lora(lora_alpha=0.1))
    reports = [
        adapterctl.merge(adapter, base=base, output=tmp_path / str(jobs), jobs=jobs) for jobs in (1, 3)
    ]
    assert snapshot(tmp_path / "1") == snapshot(tmp_path / "3")
    exact = (
        peft.PeftModel.from_pretrained(copy.deepcopy(model).float(), adapter).merge_and_unload().state_dict()
    )
    stored, before = read_tensors(tmp_path / "1"), model.state_dict()
    error, update = (
        sum((side[n].float() - exact[n]).square().sum() for n in exact).sqrt() for side in (stored, before)
    )
    assert reports[0].rounding.error == pytest.approx(float(error / update), rel=0.15)


def test_dtype_is_cast_and_recorded(tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(), lora())
    adapterctl.merge(adapter, base=base, output=tmp_path / "out", dtype="float16")
    assert {tensor.dtype for tensor in read_tensors(tmp_path / "out").values()} == {torch.float16}
    merged = load(tmp_path / "out", dtype="auto")
    assert merged.dtype == torch.float16
    torch.testing.assert_close(logits(merged), logits(wrapped), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("tied", [False, True])
def test_classifier_with_an_added_token_needs_no_head(tied, tmp_path):
    tiny_model(tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
    model = tf.LlamaForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=12)
    model.resize_token_embeddings(49, mean_resizing=False)
    wrapped = trained(
        model, lora(task_type="SEQ_CLS", target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    )
    wrapped.save_pretrained(tmp_path / "adapter")
    labels = {str(index): f"c{index}" for index in range(12)}
    (tmp_path / "adapter/config.json").write_text(json.dumps({"id2label": labels}, sort_keys=True))
    adapterctl.merge(tmp_path / "adapter", base=tmp_path / "base", output=tmp_path / "out")
    merged = load(tmp_path / "out", allow_unexpected=["lm_head.weight"] * (not tied))
    assert_same_logits(merged, wrapped)
    assert merged.config.label2id == {label: int(index) for index, label in labels.items()}


def test_a_second_merge_keeps_the_firsts_embedding(tmp_path):
    base, adapter, _ = save_pair(tmp_path, tiny_model(), lora(target_modules=["embed_tokens"]))
    assert adapterctl.merge(adapter, base=base, output=tmp_path / "one").warnings == []
    adapterctl.merge((adapter, 2), base=tmp_path / "one", again=True, output=tmp_path / "two")
    adapterctl.merge((adapter, 3), base=base, output=tmp_path / "thrice")
    torch.testing.assert_close(read_tensors(tmp_path / "two"), read_tensors(tmp_path / "thrice"))


def test_what_lies_beside_the_adapters_is_used_or_named(tmp_path):
    grown = {f"{P}{name}.weight": random(18, 8) for name in ("lm_head", "model.embed_tokens")}
    adapters = [write_adapter(tmp_path / "grown", factors() | grown), write_adapter(tmp_path / "stock")]
    for folder, count in zip(adapters, (18, 16), strict=True):
        (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": [{"id": count - 1}]}))
    (adapters[1] / "2_Dense").mkdir()
    for name in ("modules.json", "2_Dense/model.safetensors", "value_head.safetensors", "training_args.bin"):
        (adapters[1] / name).write_text("trained")
    report = adapterctl.merge(adapters, base=write_base(tmp_path / "base"), output=tmp_path / "out")
    assert not report.warnings and (tmp_path / "out/value_head.safetensors").read_text() == "trained"
    assert read_json(tmp_path / "out/tokenizer.json") == read_json(adapters[0] / "tokenizer.json")
    assert (tmp_path / "out/2_Dense/model.safetensors").read_text() == "trained"
    write_adapter(adapters[0])
    with pytest.raises(adapterctl.InputError, match="18 tokens"):
        adapterctl.merge(adapters[0], base=tmp_path / "base", output=tmp_path / "few")
