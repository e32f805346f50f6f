"""`merge` into GGUF files, against peft's merged model as the gguf package writes it."""

import json

import gguf
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import save_file

import adapterctl
from tests.support import denoisers
from tests.support.docs import run_examples
from tests.support.files import random
from tests.support.gguf_files import (
    FAMILIES,
    LINEAR,
    convert_tensors,
    read_entries,
    read_stored,
    read_values,
    tiny_family,
    write_gguf,
    write_gguf_model,
)
from tests.support.models import lora, trained
from tests.support.runtimes import run_llama_program

EXPERTS = {"target_modules": LINEAR[:4], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}


def save_pair(folder, family, config, kind="F32", **changes):
    """The GGUF base, the adapter, and the peft model."""
    architecture, model = tiny_family(family, **changes)
    wrapped = trained(model, config)
    wrapped.save_pretrained(folder / "adapter")
    return write_gguf_model(model, architecture, folder / "base.gguf", kind), folder / "adapter", wrapped


def assert_holds(path, wrapped, family, tolerance=1e-5):
    expected, found = convert_tensors(wrapped.merge_and_unload(), FAMILIES[family][0]), read_values(path)
    assert found.keys() == expected.keys()
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], atol=tolerance, err_msg=name)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_holds_what_peft_merges(family, tmp_path):
    targets = EXPERTS if "num_experts_per_tok" in FAMILIES[family][2] else {"target_modules": LINEAR}
    config = lora(**targets, modules_to_save=["input_layernorm"])
    base, adapter, wrapped = save_pair(tmp_path, family, config)
    adapterctl.merge(adapter, base=base, output=tmp_path / "out.gguf")
    assert_holds(tmp_path / "out.gguf", wrapped, family)
    audited = adapterctl.check(adapter, base=base, merged=tmp_path / "out.gguf")
    assert not audited.findings and {weight.verdict for weight in audited.weights} == {"once"}


@pytest.mark.parametrize(
    "config",
    [
        lora(use_dora=True),
        lora(target_modules=["q_proj", "embed_tokens", "lm_head"], lora_bias=False, bias="all"),
        lora(target_modules=["v_proj"], modules_to_save=["q_proj", "k_proj"]),
        peft.IA3Config(target_modules=["q_proj", "k_proj", "down_proj"], feedforward_modules=["down_proj"]),
        peft.LoKrConfig(r=2, target_modules=["q_proj", "k_proj"]),
    ],
)
def test_each_kind_lands_on_the_permuted_rows(config, tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, "llama", config, attention_bias=True)
    adapterctl.merge(adapter, base=base, output=tmp_path / "out.gguf")
    assert_holds(tmp_path / "out.gguf", wrapped, "llama")


@pytest.mark.parametrize(("kind", "updated"), [("F16", "F16"), ("BF16", "BF16"), ("Q4_0", "F16")])
def test_entries_and_untouched_tensors_keep_their_bytes(kind, updated, kernel_path, tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, "llama", lora(target_modules=["q_proj", "up_proj"]), kind)
    output = tmp_path / "out.gguf"
    report = adapterctl.merge(adapter, base=base, output=output)
    before, after = read_stored(base), read_stored(output)
    changed = [name for name in before if before[name] != after[name]]
    assert list(before) == list(after) and len(changed) == report.updated == 4
    assert {after[name][0] for name in changed} == {updated}
    end = gguf.GGUFReader(base).tensors[0].field.offset
    assert base.read_bytes()[24:end] == output.read_bytes()[24:end]
    assert list(read_entries(output)) == [*read_entries(base), "adapterctl_receipt"]
    exact = convert_tensors(wrapped.merge_and_unload(), "llama")
    plain, old, new = (
        convert_tensors(tiny_family("llama")[1], "llama"),
        read_values(base),
        read_values(output),
    )
    for name in changed:
        np.testing.assert_allclose(new[name], old[name] + exact[name] - plain[name], rtol=2**-8, atol=1e-6)
    with pytest.raises(adapterctl.AdapterctlError, match="already holds"):
        adapterctl.merge(adapter, base=output, output=tmp_path / "twice.gguf")


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_moe"])
def test_diff_sees_through_the_layout(family, tmp_path):
    architecture, model = tiny_family(family)
    model.save_pretrained(tmp_path / "model")
    report = adapterctl.diff(
        tmp_path / "model", write_gguf_model(model, architecture, tmp_path / "m.gguf"), atol=1e-6
    )
    assert report.same and not (report.changed or report.added or report.removed)


def test_the_manuals_examples_run(tmp_path):
    save_pair(tmp_path, "llama", lora(), "F16")
    assert run_examples("docs/gguf.md", tmp_path) == 5


def test_a_split_base_gives_one_file(tmp_path):
    _, adapter, wrapped = save_pair(tmp_path, "llama", lora())
    run_llama_program(
        "llama-gguf-split", "--split-max-tensors", 12, tmp_path / "base.gguf", tmp_path / "part"
    )
    adapterctl.merge(adapter, base=tmp_path / "part-00001-of-00002.gguf", output=tmp_path / "out.gguf")
    assert_holds(tmp_path / "out.gguf", wrapped, "llama")
    assert not [key for key in read_entries(tmp_path / "out.gguf") if key.startswith("split.")]


def test_a_tied_head_that_is_trained_apart_gets_a_tensor_if_llama_cpp_reads_one(tmp_path):
    config = lora(target_modules=["q_proj"], modules_to_save=["lm_head"])
    base, adapter, wrapped = save_pair(tmp_path, "llama", config, tie_word_embeddings=True)
    assert adapterctl.merge(adapter, base=base, output=tmp_path / "out.gguf").added == ["output.weight"]
    assert_holds(tmp_path / "out.gguf", wrapped, "llama")
    base, adapter, _ = save_pair(tmp_path, "gemma2", config)
    with pytest.raises(adapterctl.AdapterctlError, match="needs its own lm_head"):
        adapterctl.merge(adapter, base=base, output=tmp_path / "gemma.gguf")


@pytest.mark.parametrize("head_kind", ["Q8_0", "F16"])
def test_trained_tokens_reach_a_stored_copy_of_a_tied_head(head_kind, tmp_path):
    config = lora(target_modules=["q_proj"], trainable_token_indices=[5])
    base, adapter, wrapped = save_pair(tmp_path, "qwen3", config, tie_word_embeddings=True)
    tensors, entries = read_values(base), read_entries(base)
    tensors["output.weight"] = tensors["token_embd.weight"]
    del entries["general.architecture"]
    base = write_gguf(
        tmp_path / "both.gguf", "qwen3", tensors, entries, lambda n: head_kind if n[0] == "o" else "Q8_0"
    )
    adapterctl.merge(adapter, base=base, output=tmp_path / "out.gguf")
    row, merged = wrapped.merge_and_unload().lm_head.weight[5].detach(), read_values(tmp_path / "out.gguf")
    for name in ("token_embd.weight", "output.weight"):
        np.testing.assert_allclose(merged[name][5], row, atol=1e-3)
        np.testing.assert_allclose(merged[name][6:], read_values(base)[name][6:], rtol=1e-3)


def save_with_tokens(folder, rows=50, renamed=None, end="<|end|>"):
    architecture, model = tiny_family("llama")
    entries = {"tokenizer.ggml.scores": [0.5] * 48, "tokenizer.ggml.token_type": [1] * 47 + [5]}
    base = write_gguf_model(model, architecture, folder / "base.gguf", "Q8_0", entries)
    model.resize_token_embeddings(rows, mean_resizing=False)
    wrapped = trained(model, lora(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"]))
    wrapped.save_pretrained(folder / "adapter")
    added = [{"id": 47, "content": "<tool>"}, {"id": 48, "content": "<|end|>", "special": True}]
    vocabulary = {f"<{index}>": index for index in range(47)} | (renamed or {})
    (folder / "adapter/tokenizer.json").write_text(
        json.dumps({"added_tokens": added, "model": {"vocab": vocabulary}})
    )
    (folder / "adapter/tokenizer_config.json").write_text(json.dumps({"eos_token": end, "pad_token": "<1>"}))
    (folder / "adapter/chat_template.jinja").write_text("{{ messages }}")
    return base, folder / "adapter", wrapped


def test_added_tokens_the_end_token_and_the_template_reach_the_file(tmp_path):
    base, adapter, wrapped = save_with_tokens(tmp_path)
    adapterctl.merge(adapter, base=base, output=tmp_path / "out.gguf")
    assert_holds(tmp_path / "out.gguf", wrapped, "llama", tolerance=2e-3)
    entries = {key.rpartition(".")[2]: value for key, value in read_entries(tmp_path / "out.gguf").items()}
    assert entries["tokens"][46:] == ["<46>", "<tool>", "<|end|>", "[PAD49]"]
    kinds = [gguf.TokenType(number).name for number in entries["token_type"][46:]]
    assert kinds == ["NORMAL", "USER_DEFINED", "CONTROL", "UNUSED"]
    assert len(entries["scores"]) == entries["vocab_size"] == 50
    assert [entries[f"{name}_token_id"] for name in ("eos", "eot", "padding")] == [48, 0, 1]
    assert entries["chat_template"] == "{{ messages }}"


@pytest.mark.parametrize(
    "settings",
    [{"rows": 48}, {"rows": 40, "end": "<2>"}, {"renamed": {"word": 49}}, {"renamed": {"word": 7}}],
)
def test_a_vocabulary_that_the_file_cannot_hold_is_refused(settings, tmp_path):
    base, adapter, _ = save_with_tokens(tmp_path, **settings)
    with pytest.raises(adapterctl.AdapterctlError) as caught:
        adapterctl.merge(adapter, base=base, output=tmp_path / "out.gguf")
    assert caught.value.code == "vocabulary-mismatch"


@pytest.mark.parametrize(
    ("family", "format"), [("llama", "q4_k_m"), ("qwen3_moe", "q5_k_s"), ("llama", "q8_0")]
)
def test_quantizing_gives_the_bytes_of_llama_quantize(family, format, with_llama_cpp, tmp_path):
    config = lora(**EXPERTS) if "moe" in family else lora(target_modules=["q_proj", "down_proj"])
    base, adapter, _ = save_pair(tmp_path, family, config, **WIDE)
    adapterctl.merge(adapter, base=base, output=tmp_path / "wide.gguf")
    run_llama_program("llama-quantize", tmp_path / "wide.gguf", tmp_path / "theirs.gguf", format, 1)
    report = adapterctl.merge(adapter, base=base, quantize=format, output=tmp_path / "ours.gguf")
    assert read_stored(tmp_path / "ours.gguf") == read_stored(tmp_path / "theirs.gguf")
    assert (
        len({read_entries(tmp_path / name)["general.file_type"] for name in ("ours.gguf", "theirs.gguf")})
        == 1
    )
    assert report.rounding.dtype == format


def test_a_k_quant_that_would_lose_the_update_is_refused(with_llama_cpp, tmp_path):
    wide, adapter, _ = save_pair(tmp_path, "llama", lora(target_modules=["up_proj"]), **WIDE)
    base, name = tmp_path / "q.gguf", "blk.0.ffn_up.weight"
    run_llama_program("llama-quantize", wide, base, "q4_k_m", 1)
    adapterctl.merge((adapter, 0.01), base=base, dtype="float32", output=tmp_path / "exact.gguf")
    again = {"base": base, "quantize": "same", "output": tmp_path / "out.gguf"}
    with pytest.raises(adapterctl.AdapterctlError, match="q4_k loses most of the update") as caught:
        adapterctl.merge((adapter, 0.01), **again)
    assert caught.value.code == "update-lost" and "Leave out --quantize" in caught.value.hint
    assert not (tmp_path / "out.gguf").exists()
    report = adapterctl.merge((adapter, 0.01), rounding="nearest", **again)
    assert [kind for kind, _ in read_stored(tmp_path / "out.gguf").values()] == [
        k for k, _ in read_stored(base).values()
    ]
    update, kept = (
        read_values(tmp_path / own)[name] - read_values(base)[name] for own in ("exact.gguf", "out.gguf")
    )
    assert report.rounding.survived == pytest.approx(
        np.vdot(update, kept) / np.vdot(update, update), abs=0.03
    )
    assert report.rounding.survived < 0.5 and "q4_k" in report.warnings[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o out", "Name a .gguf file"),
        ("-o out.gguf --quantize nf4", "--quantize nf4 cannot be used"),
        ("-o out.gguf --engine model", "model engine cannot be used"),
        ("-o out.gguf --quantize same", "would quantize no weight"),
        ("-o out.gguf --quantize q4_k_m", "llama-quantize is not on the PATH"),
    ],
)
def test_what_does_not_go_with_gguf_is_refused(flags, message, cli, monkeypatch, tmp_path):
    base, adapter, _ = save_pair(tmp_path, "llama", lora())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    run = cli("merge", adapter, "--base", base, *flags.split())
    assert run.status and message in run.err and not list(tmp_path.glob("out*"))


@pytest.mark.parametrize("layer", ["attn_q", "attn_k"])
@pytest.mark.parametrize("is_entry", [False, True])
def test_what_else_belongs_to_a_changed_weight_stops_the_merge(layer, is_entry, tmp_path):
    base, adapter, _ = save_pair(tmp_path, "qwen3", lora(target_modules=["q_proj"]))
    scale = {} if is_entry else {f"blk.0.{layer}.scale": np.full(1, 1e-4, "f")}
    entries = {"prism.hadamard.weight_names": [f"blk.0.{layer}.weight"]} if is_entry else {}
    other = write_gguf(tmp_path / "other.gguf", "qwen3", read_values(base) | scale, entries)
    if layer == "attn_k":
        assert adapterctl.merge(adapter, base=other, output=tmp_path / "out.gguf").updated == 2
        return
    with pytest.raises(adapterctl.AdapterctlError, match="does not apply") as caught:
        adapterctl.merge(adapter, base=other, output=tmp_path / "out.gguf")
    assert caught.value.details == [*scale, *entries]


def test_a_quantized_weight_beyond_float16_merges_into_float32(tmp_path):
    base, adapter, _ = save_pair(tmp_path, "qwen3", lora(target_modules=["q_proj"]))
    values, name = {key: one.copy() for key, one in read_values(base).items()}, "blk.0.attn_q.weight"
    values[name][0, 0] = 1e5
    large = write_gguf(tmp_path / "large.gguf", "qwen3", values, kind="Q8_0")
    adapterctl.merge(adapter, base=large, output=tmp_path / "out.gguf", dtype="float32")
    assert read_values(tmp_path / "out.gguf")[name][0, 0] == pytest.approx(1e5, rel=1e-3)


def test_an_unknown_layout_is_refused(tmp_path):
    base, adapter, _ = save_pair(tmp_path, "llama", lora())
    other = write_gguf(tmp_path / "other.gguf", "rwkv7", read_values(base))
    for command in (adapterctl.merge, adapterctl.remap_keys):
        with pytest.raises(adapterctl.AdapterctlError, match="architecture rwkv7"):
            command(adapter, base=other, output=tmp_path / "out.gguf")


def test_a_diffusion_model_takes_a_lora_as_diffusers_fuses_it(tmp_path):
    native = denoisers.single_file("wan")
    modules = [
        name.removesuffix(".weight")
        for name, t in native.items()
        if name.startswith("blocks.") and t.ndim == 2 and name.endswith(".weight")
    ]
    factors = {}
    for seed, module in enumerate(modules):
        rows, columns = native[f"{module}.weight"].shape
        factors[f"diffusion_model.{module}.lora_A.weight"] = random(2, columns, seed=seed)
        factors[f"diffusion_model.{module}.lora_B.weight"] = random(rows, 2, seed=seed + 99) / 10
    save_file(factors, tmp_path / "lora.safetensors")
    # ComfyUI's converter reshapes a weight whose rows are not whole blocks, and notes its shape.
    reshaped = [name for name, t in native.items() if "blocks" in name and t.ndim == 2 and not t.numel() % 32]
    tensors = {name: (t.reshape(-1, 32) if name in reshaped else t).numpy() for name, t in native.items()}
    shapes = {f"comfy.gguf.orig_shape.{name}": list(native[name].shape) for name in reshaped}
    base = write_gguf(
        tmp_path / "base.gguf", "wan", tensors, shapes, lambda n: "Q8_0" if n in reshaped else "F32"
    )
    report = adapterctl.merge(tmp_path / "lora.safetensors", base=base, output=tmp_path / "out.gguf")
    assert reshaped and report.updated == len(modules) and report.base_quantization == "q8_0"
    merged = read_values(tmp_path / "out.gguf")
    assert {name: t.shape for name, t in merged.items()} == {name: t.shape for name, t in tensors.items()}
    found = denoisers.convert("wan", {n: torch.tensor(t).reshape(native[n].shape) for n, t in merged.items()})
    expected = denoisers.fuse_with_diffusers("wan", tmp_path / "lora.safetensors")
    torch.testing.assert_close(found, dict(expected), atol=0.025, rtol=0)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("is_other", [False, True])
def test_quantization_alone_does_not_make_a_saved_embedding_another(kind, is_other, tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, "llama", lora(target_modules=["embed_tokens"]), kind)
    wrapped.get_input_embeddings().base_layer.weight.data *= 1 + is_other
    wrapped.save_pretrained(adapter, save_embedding_layers=True)
    assert read_stored(base)["token_embd.weight"][0] == kind
    codes = [finding.code for finding in adapterctl.check(adapter, base=base).findings]
    assert ("embedding-replaced" in codes) == is_other
