"""GGUF adapters, read by the gguf package and, under `interop`, run by llama.cpp."""

import gguf
import numpy as np
import pytest
import torch
import transformers as tf

import adapterctl
from adapterctl.dialects.gguf import ARCHITECTURES
from tests.support.files import P, Q, factors, random, read_tensors, write_adapter, write_base
from tests.support.models import _DECODER, disturb, lora, save_pair, tiny_model, trained
from tests.support.peft_loading import delta_weights
from tests.support.runtimes import llama_cpp, write_gguf_model

UNEVEN = {"use_rslora": True, "rank_pattern": {"k_proj": 3}, "alpha_pattern": {"up_proj": 2.5}}
LINEAR = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
GEMMA = {"tie_word_embeddings": True, "query_pre_attn_scalar": 16}
FAMILIES = {
    "llama": ("llama", tf.LlamaForCausalLM, {}),
    "mistral": ("llama", tf.MistralForCausalLM, {}),
    "qwen2": ("qwen2", tf.Qwen2ForCausalLM, {}),
    "qwen3": ("qwen3", tf.Qwen3ForCausalLM, {}),
    "gemma": ("gemma", tf.GemmaForCausalLM, {"tie_word_embeddings": True}),
    "gemma2": ("gemma2", tf.Gemma2ForCausalLM, GEMMA),
    "gemma3": ("gemma3", tf.Gemma3ForCausalLM, {**GEMMA, "num_hidden_layers": 6}),
}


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
    assert set(ARCHITECTURES.values()) <= set(gguf.MODEL_ARCH_NAMES.values())


def test_all_that_would_be_lost_is_listed_at_once(cli, tmp_path):
    extra = {f"{P}lm_head.weight": random(16, 8), f"{P}{Q}.lora_magnitude_vector": random(8)}
    source = write_adapter(tmp_path / "in", factors() | extra, use_dora=True)
    run = cli("remap-keys", source, "--base", write_base(tmp_path / "base"), "-o", tmp_path / "a.gguf")
    assert run.status == 1 and "lm_head.weight is a whole tensor" in run.err and "is DoRA" in run.err
    assert not (tmp_path / "a.gguf").exists()


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({}, {"model_type": "phi3"}, "model_type is phi3"),
        ({}, {"num_attention_heads": 3}, "do not divide"),
        ({"lm_head.weight": None}, {"tie_word_embeddings": True}, "one tensor for both"),
    ],
)
def test_bases_that_would_be_misread_are_refused(changes, config, message, tmp_path):
    base = write_base(tmp_path / "base", changes, **config)
    source = write_adapter(tmp_path / "in", factors() | factors("lm_head", outputs=16))
    with pytest.raises(adapterctl.AdapterctlError, match=message):
        adapterctl.remap_keys(source, base=base, output=tmp_path / "a.gguf")


@pytest.mark.interop
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_pefts_probabilities(family, tmp_path):
    architecture, model_class, settings = FAMILIES[family]
    sizes = {**_DECODER, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16, **settings}
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**sizes)).eval()
    disturb(model.parameters(), 0.05)
    targets = LINEAR + ["embed_tokens", "lm_head"] * (not sizes["tie_word_embeddings"])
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
