"""GGUF adapters, read by the gguf package and, under `interop`, run by llama.cpp."""

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers as tf

import adapterctl
from adapterctl.architectures.language.gguf import list_layouts
from tests.support.files import P, Q, factors, random, read_tensors, write_adapter, write_base
from tests.support.gguf_files import FAMILIES, LINEAR, read_values, tiny_family, write_gguf, write_gguf_model
from tests.support.models import assert_same_logits, lora, save_pair, tiny_model, trained
from tests.support.peft_loading import delta_weights
from tests.support.runtimes import llama_cpp

UNEVEN = {"use_rslora": True, "rank_pattern": {"k_proj": 3}, "alpha_pattern": {"up_proj": 2.5}}


def updates_in(path):
    """Each weight's update by llama.cpp's rule: the file's alpha over the tensor's own rank."""
    reader = gguf.GGUFReader(path)
    values = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    alpha = reader.fields["adapter.lora.alpha"].contents()
    pairs = {n.removesuffix(".lora_a"): (a, values[n[:-1] + "b"]) for n, a in values.items() if n[-1] == "a"}
    return {
        name: (a @ b.T if name.startswith("token_embd") else b @ a) * alpha / b.shape[1]
        for name, (a, b) in pairs.items()
    }


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_each_update_is_what_merging_changes_in_a_gguf_base(architecture, tmp_path):
    model = tiny_model(architecture)
    config = lora(target_modules=[*LINEAR, "embed_tokens", "lm_head"], **UNEVEN)
    base, adapter, wrapped = save_pair(tmp_path, model, config)
    report = adapterctl.remap_keys(adapter, base=base, output=tmp_path / "a.gguf")
    assert list(report.inputs[0].left_out.values()) == ["equal to the base's own"] * 2
    count = len(delta_weights(wrapped))
    before, after = (
        {t.name: t.data for t in gguf.GGUFReader(write_gguf_model(m, architecture, tmp_path / name)).tensors}
        for name, m in (("before", model), ("after", wrapped.merge_and_unload()))
    )
    updates = updates_in(tmp_path / "a.gguf")
    assert len(updates) == count
    for name, update in updates.items():
        np.testing.assert_allclose(update, after[name] - before[name], atol=1e-5)
    fields = gguf.GGUFReader(tmp_path / "a.gguf").fields
    stated = [fields[name].contents() for name in ("general.type", "adapter.type", "general.architecture")]
    assert stated == ["adapter", "lora", architecture]


@pytest.mark.parametrize(("dtype", "kind"), [(None, "BF16"), ("float16", "F16"), ("float32", "F32")])
def test_the_base_defaults_to_the_configs_and_the_type_to_the_inputs(dtype, kind, tmp_path):
    tensors = {key: tensor.bfloat16() for key, tensor in factors().items()}
    base = write_base(tmp_path / "base", model_type="qwen2")
    source = write_adapter(tmp_path / "in", tensors, base_model_name_or_path=str(base))
    adapterctl.remap_keys(source, to="gguf", dtype=dtype, output=tmp_path / "out")
    path = tmp_path / "out/adapter.gguf"
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} == {kind}
    a, b = (tensor.float() for tensor in tensors.values())
    np.testing.assert_allclose(updates_in(path)["blk.0.attn_q.weight"], 2 * b @ a, atol=1e-5)


def test_each_architecture_is_one_that_gguf_knows():
    assert (
        len({one.architecture for one in list_layouts().values()} & set(gguf.MODEL_ARCH_NAMES.values())) >= 40
    )


def test_all_that_would_be_lost_is_listed_at_once(cli, tmp_path):
    extra = {f"{P}lm_head.weight": random(16, 8), f"{P}{Q}.lora_magnitude_vector": random(8)}
    source = write_adapter(tmp_path / "in", factors() | extra, use_dora=True)
    run = cli("remap-keys", source, "--base", write_base(tmp_path / "base"), "-o", tmp_path / "a.gguf")
    assert run.status == 1 and "lm_head.weight is a whole tensor" in run.err and "is DoRA" in run.err
    assert not (tmp_path / "a.gguf").exists()


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({}, {"model_type": "rwkv"}, "model_type is rwkv"),
        ({}, {"num_attention_heads": 3}, "do not divide"),
        ({"lm_head.weight": None}, {"tie_word_embeddings": True}, "one tensor for both"),
    ],
)
def test_bases_that_would_be_misread_are_refused(changes, config, message, tmp_path):
    base = write_base(tmp_path / "base", changes, **config)
    source = write_adapter(tmp_path / "in", factors() | factors("lm_head", outputs=16))
    with pytest.raises(adapterctl.AdapterctlError, match=message):
        adapterctl.remap_keys(source, base=base, output=tmp_path / "a.gguf")


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_an_adapter_for_a_gguf_base_converts_back_to_peft(family, tmp_path):
    architecture, model = tiny_family(family)
    targets = LINEAR if model.config.tie_word_embeddings else [*LINEAR, "embed_tokens", "lm_head"]
    _, adapter, wrapped = save_pair(tmp_path, model, lora(target_modules=targets, **UNEVEN))
    base = write_gguf_model(model, architecture, tmp_path / "base.gguf")
    adapterctl.remap_keys(adapter, base=base, output=tmp_path / "a.gguf")
    assert adapterctl.inspect(tmp_path / "a.gguf").dialect == "gguf"
    adapterctl.remap_keys(tmp_path / "a.gguf", output=tmp_path / "back")
    assert_same_logits(peft.PeftModel.from_pretrained(model, tmp_path / "back"), wrapped)


def write_foreign(path, tensors, architecture="llama", **entries):
    """As llama.cpp's converter writes it, with no head counts."""
    stated = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 4.0} | entries
    return write_gguf(path, architecture, {name: tensor.numpy() for name, tensor in tensors.items()}, stated)


def test_llamas_rows_need_the_base_where_the_file_has_no_head_count(cli, tmp_path):
    a, b = random(2, 8), random(8, 2, seed=1)
    path = write_foreign(
        tmp_path / "a.gguf", {"blk.0.attn_q.weight.lora_a": a, "blk.0.attn_q.weight.lora_b": b}
    )
    run = cli("remap-keys", path, "-o", tmp_path / "back")
    assert run.status == 1 and "--base" in run.err
    base = write_base(tmp_path / "base", num_attention_heads=2)
    adapterctl.remap_keys(path, base=base, output=tmp_path / "back")
    assert torch.equal(read_tensors(tmp_path / "back")[f"{P}{Q}.lora_B.weight"], b[[0, 2, 1, 3, 4, 6, 5, 7]])


def test_stacked_factors_are_one_update_for_each_expert(tmp_path):
    architecture, model = tiny_family("qwen3_moe")
    base = write_gguf_model(model, architecture, tmp_path / "base.gguf")
    name, a, b = "blk.1.ffn_up_exps.weight", random(4, 2, 64), random(4, 32, 2, seed=1)
    path = write_foreign(tmp_path / "a.gguf", {f"{name}.lora_a": a, f"{name}.lora_b": b}, architecture)
    adapterctl.merge(path, base=base, output=tmp_path / "out.gguf")
    change = read_values(tmp_path / "out.gguf")[name] - read_values(base)[name]
    np.testing.assert_allclose(change, 2 * b @ a, atol=1e-5)


@pytest.mark.parametrize(
    ("extra", "settings", "code"),
    [
        ("blk.0.attn_k.weight.lora_a", {}, "unpaired-tensor"),
        ("blk.0.attn_v.bias", {}, "unknown-tensor"),
        (None, {"architecture": "falcon"}, "unsupported-architecture"),
        (None, {"adapter.alora.invocation_tokens": [3]}, "unknown-field"),
    ],
)
def test_what_is_not_understood_is_shown_and_not_converted(extra, settings, code, tmp_path):
    tensors = {"blk.0.attn_v.weight.lora_a": random(2, 8), "blk.0.attn_v.weight.lora_b": random(8, 2)}
    path = write_foreign(tmp_path / "a.gguf", tensors | ({extra: random(2, 8)} if extra else {}), **settings)
    assert [finding.code for finding in adapterctl.inspect(path).findings] == [code]
    with pytest.raises(adapterctl.AdapterctlError) as caught:
        adapterctl.remap_keys(path, output=tmp_path / "back")
    assert caught.value.code == code


@pytest.mark.interop
@pytest.mark.parametrize(
    "family", [name for name, (_, _, own) in FAMILIES.items() if "num_experts_per_tok" not in own]
)
def test_llama_cpp_gives_pefts_probabilities(family, tmp_path):
    architecture, model = tiny_family(family)
    targets = LINEAR if model.config.tie_word_embeddings else [*LINEAR, "embed_tokens", "lm_head"]
    base, adapter, wrapped = save_pair(tmp_path, model, lora(target_modules=targets, **UNEVEN))
    adapterctl.remap_keys(adapter, base=base, output=tmp_path / "a.gguf")
    prompt = list(range(3, 15))
    with llama_cpp(write_gguf_model(model, architecture, tmp_path / "base.gguf"), tmp_path / "a.gguf") as run:
        for reference, strength in ((model, 0), (wrapped, 1)):
            expected = reference(torch.tensor([prompt])).logits[0, -1].log_softmax(0).tolist()
            found = {entry["id"]: entry["logprob"] for entry in run(prompt, 1, strength)[0]["top_logprobs"]}
            # llama.cpp looks GELU up in a float16 table.
            tolerance = 5e-3 if family.startswith("gemma") else 2e-4
            assert found == pytest.approx({token: expected[token] for token in found}, abs=tolerance)
            assert len(found) == 8


@pytest.mark.interop
def test_llama_cpp_agrees_with_pefts_greedy_tokens_on_smollm2(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    wrapped = trained(model, lora(r=4, lora_alpha=0.5, **UNEVEN | {"alpha_pattern": {"q_proj": 3}}))
    wrapped.save_pretrained(tmp_path / "adapter")
    assert len(read_tensors(tmp_path / "adapter")) == 420
    adapterctl.remap_keys(tmp_path / "adapter", output=tmp_path / "a.gguf")
    prompt = tf.AutoTokenizer.from_pretrained(name)("The history of the city begins", return_tensors="pt")
    plain, tuned = (
        m.generate(**prompt, max_new_tokens=24, do_sample=False)[0, -24:].tolist() for m in (model, wrapped)
    )
    assert plain != tuned
    with llama_cpp(write_gguf_model(model, "llama", tmp_path / "base.gguf"), tmp_path / "a.gguf") as run:
        assert [step["id"] for step in run(prompt.input_ids[0].tolist(), 24)] == tuned
