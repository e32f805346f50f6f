import copy

import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

import adapterctl
from tests.support.faithful import assert_faithful
from tests.support.files import P, Q, random, read_json, read_tensors, snapshot, write_adapter, write_base
from tests.support.models import ARCHITECTURES, assert_same_logits, disturb, load, tiny_model


def two_models(folder, base, change=lambda model: disturb(model.parameters(), 0.03)):
    tuned = copy.deepcopy(base)
    change(tuned)
    base.save_pretrained(folder / "base")
    tuned.save_pretrained(folder / "tuned")
    return tuned


def extract(folder, **arguments):
    return adapterctl.extract(folder / "tuned", base=folder / "base", output=folder / "out", **arguments)


def assert_restores(folder, tuned, base=None):
    """Through peft, and through our merge."""
    loaded = peft.PeftModel.from_pretrained(base or load(folder / "base"), folder / "out")
    assert_same_logits(loaded.eval(), tuned)
    assert_faithful(adapterctl.merge(folder / "out", output=folder / "merged"), [folder / "out"], tuned)
    return loaded


@pytest.mark.parametrize("embeddings", ["auto", "lora"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_full_rank_restores_the_tuned_model(architecture, embeddings, tmp_path):
    tuned = two_models(tmp_path, tiny_model(architecture))
    report = extract(tmp_path, rank=100, embeddings=embeddings)
    assert report.mode == "difference" and report.error < 1e-5 and not report.left_out
    loaded = assert_restores(tmp_path, tuned)
    if embeddings == "auto":
        assert_same_logits(loaded.merge_and_unload(), tuned)


def one_expert(model):
    model.model.layers[0].mlp.experts.gate_up_proj.data[1, :8] += random(8, 2) @ random(2, 16)


@pytest.mark.parametrize("change", [lambda model: disturb(model.parameters()), one_expert])
def test_experts(change, tmp_path):
    sizes = ARCHITECTURES["qwen3"][1] | {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
    }
    base = tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(**sizes)).eval()
    tuned = two_models(tmp_path, base, change)
    extract(tmp_path, keep=1)
    assert_restores(tmp_path, tuned)


@pytest.mark.parametrize("bare", [("base",), ("tuned",), ("base", "tuned")])
def test_files_saved_without_the_backbones_prefix(bare, tmp_path):
    tuned = two_models(tmp_path, tiny_model("gpt2"))
    for name in bare:
        tensors = {key.removeprefix("transformer."): t for key, t in read_tensors(tmp_path / name).items()}
        save_file(tensors, tmp_path / name / "model.safetensors", {"format": "pt"})
    extract(tmp_path, keep=1)
    assert_restores(tmp_path, tuned)


def test_a_head_that_tuning_untied(tmp_path):
    def untie(model):
        model.config.tie_word_embeddings = False
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        disturb(model.parameters())

    tuned = two_models(tmp_path, tiny_model(tie_word_embeddings=True), untie)
    extract(tmp_path, keep=1)
    assert_same_logits(assert_restores(tmp_path, tuned).merge_and_unload(), tuned)


def test_a_classifier_tuned_from_a_language_model(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    tuned = tf.LlamaForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    disturb(tuned.parameters())
    tuned.save_pretrained(tmp_path / "tuned")
    assert extract(tmp_path, keep=1).left_out == {"lm_head.weight": "only in the base"}
    loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "out", num_labels=3)
    assert_same_logits(loaded, tuned.eval())


@pytest.mark.parametrize("tied", [False, True])
def test_a_low_rank_change_a_norm_and_a_grown_vocabulary(tied, tmp_path):
    change = random(16, 3) @ random(3, 16) / 10

    def tune(model):
        model.resize_token_embeddings(50, mean_resizing=False)
        model.model.layers[0].self_attn.q_proj.weight.data += change
        disturb(model.model.norm.parameters())

    tuned = two_models(tmp_path, tiny_model(tie_word_embeddings=tied), tune)
    report = extract(tmp_path, rank=2)
    squares = torch.linalg.svdvals(change) ** 2
    assert [(m.module, m.rank) for m in report.modules] == [(Q, 2)]
    assert report.modules[0].kept == pytest.approx(float(squares[:2].sum() / squares.sum()), abs=1e-5)
    whole = {"model.norm.weight", "model.embed_tokens.weight", *["lm_head.weight"] * (not tied)}
    assert set(report.adapters[0].saved_whole) == whole
    assert "resize_token_embeddings(50)" in report.notes[0]
    config = read_json(tmp_path / "out/adapter_config.json")
    assert (config["r"], config["lora_alpha"], config["target_modules"]) == (2, 2, [Q])

    assert extract(tmp_path, keep=0.9999, force=True).modules[0].rank == 3
    base = load(tmp_path / "base")
    base.resize_token_embeddings(50, mean_resizing=False)
    assert_restores(tmp_path, tuned, base)


def test_the_subtraction_is_in_float32_and_rounding_alone_is_no_change(tmp_path):
    base = write_base(tmp_path / "base", dtype=torch.float32)
    weight = read_tensors(base)[f"{Q}.weight"]
    changed = (weight + random(8, 8) / 100).bfloat16()
    write_base(tmp_path / "tuned", {f"{Q}.weight": changed})
    assert extract(tmp_path, keep=1).base_tensors == 11
    out = read_tensors(tmp_path / "out")
    product = out[f"{P}{Q}.lora_B.weight"] @ out[f"{P}{Q}.lora_A.weight"]
    torch.testing.assert_close(product, changed.float() - weight, atol=1e-7, rtol=0)


def test_what_is_left_out_is_named(tmp_path, cli):
    write_base(tmp_path / "base")
    changes = {f"{Q}.weight": random(8, 8), "model.norm.weight": random(8), "model.extra": random(3)}
    write_base(tmp_path / "tuned", changes)
    done = cli(
        "extract",
        tmp_path / "tuned",
        "--base",
        tmp_path / "base",
        "--rank",
        2,
        "--exclude",
        "*norm*",
        "--allow=tensors-left-out",
        "-o",
        tmp_path / "out",
    )
    assert "model.norm.weight (changed, and left out on request)" in done.out
    assert "model.extra (only in the tuned model)" in done.out and "model.extra" in done.err


def test_the_bytes_do_not_depend_on_the_threads_or_on_spilling(tmp_path, monkeypatch):
    two_models(tmp_path, tiny_model(hidden_size=64, intermediate_size=96))
    extract(tmp_path, rank=2, jobs=1)
    first = snapshot(tmp_path / "out")
    monkeypatch.setattr("adapterctl.surgery.factorise._IN_MEMORY", 1)
    extract(tmp_path, rank=2, jobs=3, force=True)
    assert snapshot(tmp_path / "out") == first
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "out", "tuned"]


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({}, "no-change"),
        ({"model.norm.weight": random(8)}, "no-change"),
        ({f"{Q}.weight": random(4, 8)}, "shape-mismatch"),
        ({"model.layers.1.mlp.up_proj.weight": random(12, 8)}, "shape-mismatch"),
        ({f"{Q}.weight": torch.full((8, 8), torch.inf)}, "not-finite"),
    ],
)
def test_refusals(changes, code, tmp_path):
    write_base(tmp_path / "base")
    write_base(tmp_path / "tuned", changes)
    with pytest.raises(adapterctl.InputError) as caught:
        extract(tmp_path, rank=2)
    assert caught.value.code == code and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "flags",
    [
        "--rank 2",
        "--base B --rank 0",
        "--base B --keep 95",
        "--base B --rank 2 --keep 0.5",
        "--base B --rank 2 --alpha 3",
        "--base B --rank 2",
        "--embeddings lora",
    ],
)
def test_bad_usage(flags, tmp_path, cli):
    arguments = [write_base(tmp_path / "base") if word == "B" else word for word in flags.split()]
    assert cli("extract", write_adapter(tmp_path / "adapter"), *arguments, "-o", tmp_path / "out").status == 2


def test_smollm2_instruct_is_approached_as_the_rank_grows(tmp_path):
    base, tuned = (
        snapshot_download(f"HuggingFaceTB/SmolLM2-135M{name}", allow_patterns=["*.json", "model.safetensors"])
        for name in ("", "-Instruct")
    )
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    tokens = tf.AutoTokenizer.from_pretrained(tuned).apply_chat_template(chat, return_tensors="pt")[
        "input_ids"
    ]

    def logits(folder):
        with torch.no_grad():
            return load(folder, dtype=torch.float32)(tokens).logits

    expected = logits(tuned)
    distances = [(logits(base) - expected).norm()]
    for rank in (4, 32, 576):
        adapterctl.extract(tuned, base=base, rank=rank, output=tmp_path / "out", force=True)
        adapterctl.merge(tmp_path / "out", output=tmp_path / "merged", dtype="float32", force=True)
        found = logits(tmp_path / "merged")
        distances.append((found - expected).norm())
    assert distances == sorted(distances, reverse=True)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
