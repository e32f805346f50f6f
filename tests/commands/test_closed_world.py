"""Whatever lies with an adapter reaches the output, cannot matter, or stops the writer."""

import json
import random
import shutil

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import adapterctl
from tests.support.files import read_json, read_tensors, snapshot
from tests.support.live_models import tokenizer
from tests.support.models import assert_same_logits, disturb, load, lora, tiny_model, trained

NORM = "model.norm.weight"
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}


def train(base, folder, words=None, seed=1, **settings):
    model = trained(load(base), lora(task_type="CAUSAL_LM", **settings), seed)
    model.save_pretrained(folder)
    (words or tf.AutoTokenizer.from_pretrained(base)).save_pretrained(folder)
    return model


def chat(*added, end=None, template=None):
    words = tokenizer()
    words.add_tokens(list(added))
    words.add_special_tokens({"eos_token": end} if end else {})
    words.chat_template = template
    return words


def edit(path, **fields):
    path.write_text(json.dumps(read_json(path) | fields))


def refusal(writer, *arguments, **options):
    with pytest.raises(adapterctl.AdapterctlError) as raised:
        writer(*arguments, **options)
    return raised.value


@pytest.fixture
def base(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_step_takes_the_tokenizer_and_the_licence_of_its_run(base, tmp_path, out):
    run = tmp_path / "run"
    trained(load(base), lora(task_type="CAUSAL_LM")).save_pretrained(run / "checkpoint-2")
    chat(end="<end>", template="{{ messages }}").save_pretrained(run)
    (run / "LICENSE").write_text("Not for sale.")
    adapterctl.merge(run, checkpoint="last", output=out)
    adapterctl.resize(run / "checkpoint-2", rank=1, output=tmp_path / "small")
    for folder in (out, tmp_path / "small"):
        words = tf.AutoTokenizer.from_pretrained(folder)
        assert (words.eos_token, words.chat_template) == ("<end>", "{{ messages }}")
        assert [path.read_text() for path in folder.glob("LICENSE*")] == ["Not for sale."]
    assert words.eos_token_id in load(out).generation_config.eos_token_id
    assert not adapterctl.check(run, checkpoint="last", merged=out).findings[1:]
    by_hand = tmp_path / "by_hand"
    peft.PeftModel.from_pretrained(load(base), run / "checkpoint-2").merge_and_unload().save_pretrained(
        by_hand
    )
    findings = adapterctl.check(run, checkpoint="last", merged=by_hand).findings
    assert "wrong-tokenizer" in [finding.code for finding in findings]


@pytest.mark.parametrize("name", ["norms.safetensors", "extra/trained.pt", "model.safetensors"])
def test_a_file_that_fits_the_base_is_applied(name, base, adapter, out, tmp_path):
    live = train(base, adapter)
    disturb([norm := live.base_model.model.model.norm.weight])
    (adapter / name).parent.mkdir(exist_ok=True)
    (torch.save if name.endswith(".pt") else save_file)({NORM: norm.detach()}, adapter / name)
    adapterctl.merge(adapter, output=out)
    assert_same_logits(load(out), live)
    adapterctl.resize(adapter, rank=2, output=tmp_path / "resized")
    adapterctl.merge(tmp_path / "resized", output=tmp_path / "again")
    assert_same_logits(load(tmp_path / "again"), live)


@pytest.mark.parametrize("name", ["head.pt", "projector/model.safetensors", "a/b/c.bin"])
def test_any_other_file_of_tensors_stops_every_writer(name, base, adapter, out):
    train(base, adapter)
    (adapter / name).parent.mkdir(parents=True, exist_ok=True)
    (save_file if "safetensors" in name else torch.save)({"gate.weight": torch.ones(3, 16)}, adapter / name)
    for writer, source, options in (
        (adapterctl.merge, adapter, {}),
        (adapterctl.resize, adapter, {"rank": 1}),
        (adapterctl.combine, [adapter, adapter], {}),
        (adapterctl.remap_keys, adapter, {}),
        (adapterctl.extract, adapter, {}),
    ):
        error = refusal(writer, source, output=out, **options)
        assert error.code == "unread-weights" and name in error.message
    assert adapterctl.merge(adapter, output=out, allow=["unread-weights"]).allowed == ["unread-weights"]


def test_copies_and_data_in_a_runs_folder_stop_nothing(base, adapter, out):
    live = train(base, adapter)
    shutil.copy(adapter / "adapter_model.safetensors", adapter / "step_100.safetensors")
    live.save_pretrained(adapter / "best")
    live.merge_and_unload().save_pretrained(adapter / "final", max_shard_size="8KB")
    (adapter / "train.bin").write_bytes(bytes(range(256)))
    torch.save({"epochs": 3}, adapter / "settings.pt")
    assert not adapterctl.merge(adapter, output=out).warnings


@pytest.mark.parametrize("seed", range(24))
def test_an_unknown_addition_stops_the_merge_or_changes_nothing(seed, base, adapter, out):
    """The oracle is what peft computes from the changed inputs, and any added tensors must show."""
    draw = random.Random(seed)
    train(base, adapter)
    word, folder = "".join(draw.choices("bcdfgkmpz", k=6)), draw.choice([base, adapter, adapter])
    layer = draw.choice(["", "model.", "model.layers.1.mlp.up_proj."])
    tensor = {f"{'base_model.model.' * (folder == adapter)}{layer}{word}.weight": torch.ones(2, 16)}
    if seed % 3 == 0:
        (weights,) = folder.glob("*.safetensors")
        save_file(
            {n: t.clone() for n, t in read_tensors(weights).items()} | tensor, weights, {"format": "pt"}
        )
    elif seed % 3 == 1:
        path = folder / draw.choice(["", word]) / f"{word}{draw.choice(['.pt', '.bin', '.safetensors'])}"
        path.parent.mkdir(exist_ok=True)
        (save_file if path.suffix == ".safetensors" else torch.save)(tensor, path)
    else:
        if draw.random() < 0.5:
            shutil.copy(base / "config.json", adapter)
        edit(
            draw.choice(sorted(folder.glob("*config.json"))),
            **{word: draw.choice([True, 2.5, "x", {"a": 1}])},
        )
    try:
        adapterctl.merge(adapter, output=out)
    except adapterctl.AdapterctlError as error:
        assert word in f"{error.message} {error.details}" and not out.exists()
        return
    assert folder == base or seed % 3 == 2
    loader = tf.AutoModelForCausalLM.from_pretrained
    assert_same_logits(loader(out), peft.PeftModel.from_pretrained(loader(base), adapter))


def test_the_rope_scaling_of_training_is_carried_and_other_changes_stop(base, adapter, out, tmp_path):
    model = load(base, rope_parameters=LINEAR, use_cache=False)
    live = trained(model, lora(task_type="CAUSAL_LM"))
    live.save_pretrained(adapter)
    model.config.save_pretrained(adapter)
    adapterctl.merge(adapter, output=out)
    assert_same_logits(load(out), live, 1e-5)
    assert load(out).config.rope_parameters == LINEAR
    edit(adapter / "config.json", hidden_act="gelu")
    assert "hidden_act" in refusal(adapterctl.merge, adapter, output=tmp_path / "other").details[0]
    error = refusal(adapterctl.extract, out, base=base, rank=2, output=tmp_path / "other")
    assert error.code == "config-differs"


def test_a_config_in_an_older_spelling_is_no_change(base, adapter, out):
    train(base, adapter)
    old = {
        k: v for k, v in read_json(base / "config.json").items() if k not in ("rope_parameters", "mlp_bias")
    }
    (adapter / "config.json").write_text(json.dumps(old | {"rope_theta": 10000.0, "rope_scaling": None}))
    adapterctl.merge(adapter, output=out)
    assert read_json(out / "config.json") == read_json(base / "config.json")


def test_a_policys_own_config_and_statistics_win(base, adapter, out):
    train(base, adapter)
    state = "policy_postprocessor_step_0_unnormalizer_processor.safetensors"
    for folder, mean in ((base, 0.0), (adapter, 40.0)):
        config = {"type": "smolvla", "chunk_size": mean, "use_peft": folder == adapter}
        (folder / "config.json").write_text(json.dumps(config))
        steps = {"steps": [{"state_file": state, "config": {"eps": mean}}]}
        (folder / "policy_postprocessor.json").write_text(json.dumps(steps))
        save_file({"action.mean": torch.tensor([mean])}, folder / state)
    adapterctl.merge(adapter, output=out)
    assert all(
        snapshot(out)[name] == snapshot(adapter)[name] for name in (state, "policy_postprocessor.json")
    )
    assert read_json(out / "config.json") == {"type": "smolvla", "chunk_size": 40, "use_peft": False}


def test_other_code_beside_the_adapter_stops_the_merge(base, adapter, out):
    train(base, adapter)
    (base / "modeling_mine.py").write_text("scale = 1")
    (adapter / "modeling_mine.py").write_text("scale = 2")
    assert "modeling_mine.py" in refusal(adapterctl.merge, adapter, output=out).message


def test_the_end_tokens_id_is_read_from_sentencepiece(base, adapter, out):
    train(base, adapter)
    (adapter / "tokenizer.json").unlink()
    edit(adapter / "tokenizer_config.json", eos_token="<end>")
    assert refusal(adapterctl.merge, adapter, output=out).code == "stale-token-id"
    pieces = [b"<unk>", b"<s>", b"</s>", b"x" * 100, b"<end>"]
    messages = (b"\n%c%b\x15\0\0\0\0" % (len(piece), piece) for piece in pieces)
    (adapter / "tokenizer.model").write_bytes(b"".join(b"\n%c%b" % (len(one), one) for one in messages))
    adapterctl.merge(adapter, output=out)
    assert load(out).generation_config.eos_token_id == [4, 2]


@pytest.mark.parametrize(
    "labels",
    ['["neg","pos"]', "1:pos,0:neg", "0=neg, 1=pos", '{"1": "pos", "0": "neg"}', "{'pos': 1, 'neg': 0}"],
)
def test_labels_in_any_usual_spelling(labels, base, adapter, out):
    model = tf.AutoModelForSequenceClassification.from_pretrained(base)
    trained(model, lora(task_type="SEQ_CLS", target_modules=["q_proj"])).save_pretrained(adapter)
    for wrong in ("1:pos,2:neg", "0:neg,pos", "[neg,pos]", "0:a,0:b"):
        assert refusal(adapterctl.merge, adapter, output=out, labels=wrong).code == "usage"
    adapterctl.merge(adapter, output=out, labels=labels)
    assert tf.AutoConfig.from_pretrained(out).id2label == {0: "neg", 1: "pos"}


def test_a_loss_that_was_saved_as_text_counts(base, tmp_path, out):
    def log(step, loss):
        state = {"log_history": [{"step": step, "eval_loss": loss}]}
        (tmp_path / f"run/checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))

    for step, loss in enumerate([0.9, "0.25", "nan"]):
        train(base, tmp_path / f"run/checkpoint-{step}")
        log(step, loss)
    report = adapterctl.merge(tmp_path / "run", checkpoint="best", output=out, dry_run=True)
    assert report.adapters[0].path.endswith("checkpoint-1")
    log(2, "tensor(0.1)")
    assert (
        refusal(adapterctl.merge, tmp_path / "run", checkpoint="best", output=out).code
        == "no-best-checkpoint"
    )


def test_two_tokens_with_one_id_are_refused_by_name(base, tmp_path, out):
    first, second = tmp_path / "first", tmp_path / "second"
    train(base, first, chat("<one>"), trainable_token_indices=[29])
    train(base, second, chat("<two>"), 2, trainable_token_indices=[29])
    adapterctl.merge(first, output=tmp_path / "once")
    for error in (
        refusal(adapterctl.merge, [first, second], output=out),
        refusal(adapterctl.merge, second, base=tmp_path / "once", output=out),
    ):
        assert error.code == "token-clash" and "<one>" in error.message and "<two>" in error.message


def test_a_stage_is_neither_missing_nor_doubled(base, tmp_path, out):
    sft, tuned, dpo, further = (tmp_path / name for name in ("sft", "tuned", "dpo", "further"))
    train(base, sft)
    adapterctl.merge(sft, output=tuned)
    live = train(tuned, dpo, seed=2)
    assert refusal(adapterctl.merge, dpo, base=base, output=out).code == "missing-stage"
    adapterctl.merge([sft, dpo], base=base, output=out)
    assert_same_logits(load(out), live)
    train(base, further, seed=3)
    shutil.copytree(sft, further / "ref")
    for adapters, onto in ((further, tuned), ([sft, further], base)):
        assert refusal(adapterctl.merge, adapters, base=onto, output=tmp_path / "x").code == "already-merged"
    assert not adapterctl.merge(further, output=tmp_path / "x").warnings


@pytest.mark.parametrize("change", ["none", "pad", "token"])
def test_only_what_training_changed_in_a_tokenizer_reaches_a_sibling(change, base, adapter, out, tmp_path):
    sibling = shutil.copytree(base, tmp_path / "instruct")
    instruct = chat(template="{{ messages }}")
    instruct.eos_token = "z"
    instruct.save_pretrained(sibling)
    edit(sibling / "generation_config.json", eos_token_id=28)
    words = chat(*["<new>"] * (change == "token"))
    words.pad_token = "<unk>" if change == "pad" else None
    train(base, adapter, words)
    adapterctl.merge(adapter, base=sibling, output=out)
    merged = tf.AutoTokenizer.from_pretrained(out)
    assert (merged.eos_token, merged.chat_template, merged.pad_token) == (
        "z",
        "{{ messages }}",
        words.pad_token,
    )
    assert merged.get_vocab() == words.get_vocab() and load(out).generation_config.eos_token_id == 28
    assert not adapterctl.check(adapter, base=sibling, merged=out).findings
    shutil.rmtree(base)
    assert refusal(adapterctl.merge, adapter, base=sibling, output=tmp_path / "x").code == "config-differs"


def test_a_tokenizer_that_was_only_saved_again_changes_no_file(base, adapter, out):
    older = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": "<unk>",
        "eos_token": {"content": "</s>", "__type": "AddedToken"},
    }
    (base / "tokenizer_config.json").write_text(json.dumps(older))
    train(base, adapter)
    adapterctl.merge(adapter, output=out)
    assert all(
        snapshot(out)[name] == snapshot(base)[name] for name in ("tokenizer.json", "tokenizer_config.json")
    )


def test_one_file_stops_only_at_changes_that_it_would_lose(base, adapter, tmp_path):
    words = tokenizer()
    words.pad_token = words.eos_token
    train(base, adapter, words)
    assert not adapterctl.merge(adapter, output=tmp_path / "one.safetensors").warnings
    save_file({"v_head.summary.weight": torch.ones(1, 16)}, adapter / "value_head.safetensors")
    assert refusal(adapterctl.merge, adapter, output=tmp_path / "two.safetensors").code == "unread-weights"
    assert "value_head.safetensors" in adapterctl.merge(adapter, output=tmp_path / "folder").copied_files
    chat(template="{{ messages }}").save_pretrained(adapter)
    assert refusal(adapterctl.merge, adapter, output=tmp_path / "two.safetensors").code == "config-differs"
