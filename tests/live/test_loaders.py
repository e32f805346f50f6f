import tempfile

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

from adapterctl import AdapterctlError, InputError, UnsupportedError, UsageError, live
from tests.support import multimodal
from tests.support.files import P, read_tensors
from tests.support.live_models import assert_equal_tensors, save_base, tokenizer, trainable
from tests.support.models import assert_same_logits, logits, lora, tiny_model, trained
from tests.support.prefixes import ENCODER, save_chatglm_run
from tests.support.quantized import with_plain_kernels

WIDE = {"hidden_size": 64, "intermediate_size": 128}
LAYER_CLASSES = {"nf4": "Linear4bit", "int8": "Linear8bitLt"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_base(folder)
    return folder


def save(folder, config, model=None, seed=1):
    wrapped = trained(model or tiny_model(), config, seed)
    wrapped.save_pretrained(folder)
    return wrapped


def relative_error(model, expected):
    return (logits(model) - logits(expected)).norm() / logits(expected).norm()


def test_a_base_comes_with_its_tokenizer_and_a_collator(base):
    model, words, collator = live.load_base(base)
    assert_same_logits(model, tiny_model(), 0)
    rows = [words(text, return_token_type_ids=False) for text in ("a b c", "d")]
    batch = collator([{**row, "labels": row["input_ids"]} for row in rows])
    assert batch["input_ids"].tolist() == [[3, 4, 5], [6, 2, 2]]
    assert batch["labels"].tolist() == [[3, 4, 5], [6, -100, -100]]
    assert model(**batch).loss.isfinite()


@pytest.mark.parametrize("dtype", ["float16", "bf16", torch.bfloat16])
def test_half_precision(base, dtype):
    model = live.load_base(base, dtype=dtype).model
    assert_same_logits(model, tf.LlamaForCausalLM.from_pretrained(base, dtype=model.dtype), 0)
    assert model.dtype == (torch.float16 if dtype == "float16" else torch.bfloat16)


@pytest.mark.parametrize("quantize", LAYER_CLASSES)
def test_quantized(quantize, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    plain = save_base(base, tiny_model(**WIDE))
    tuned = save(adapter, lora(), plain)
    for loaded, expected, other in (
        (live.load_base(base, quantize=quantize), plain, tuned),
        (live.load_merged(base, adapter, quantize=quantize), tuned, plain),
        (live.load_with_adapters(base, {"a": adapter}, active="a", quantize=quantize), tuned, plain),
    ):
        assert LAYER_CLASSES[quantize] in {type(module).__name__ for module in loaded.model.modules()}
        assert 0 < relative_error(loaded.model, expected) < relative_error(loaded.model, other) / 3
    with pytest.raises(UnsupportedError, match="quantized"):
        live.load_base_state_dict(loaded.model, plain.state_dict())

    model = live.load_with_prefix(base, length=3, quantize=quantize, dtype="bfloat16").model
    assert [parameter.dtype for parameter in trainable(model)] == [torch.float32]
    assert logits(model).isfinite().all()


def test_a_weight_that_the_base_lacks_is_an_error(tmp_path):
    save_base(tmp_path)
    tensors = {name: t.clone() for name, t in read_tensors(tmp_path).items() if name != "model.norm.weight"}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"(?s)lacks 1 weight.*model\.norm\.weight"):
        live.load_base(tmp_path)


def test_bad_arguments(base, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    for call, message in (
        (lambda: live.load_base(tmp_path), "holds no tokenizer"),
        (lambda: live.load_base(tmp_path / "absent"), "does not exist"),
        (lambda: live.load_base(base / "model.safetensors"), "not a model folder"),
        (lambda: live.load_base(base, quantize="int3"), "not known"),
        (lambda: live.load_base(base, dtype="int8"), "not known"),
        (lambda: live.load_with_adapters(base, {"a": base}, active="b"), "must name"),
        (lambda: live.load_with_adapters(base, {"a": base}, active=[]), "must name"),
        (lambda: live.load_with_adapters(base, {"a": base}, active="a"), "plain model"),
        (lambda: live.load_with_prefix(base), "length from 1 up"),
        (lambda: live.load_with_prefix(base, base, length=3), "its own length"),
    ):
        with pytest.raises(AdapterctlError, match=message):
            call()


def test_merged_keeps_what_pefts_merge_loses_and_leaves_no_files(tmp_path, monkeypatch):
    plain = save_base(tmp_path / "base", tiny_model(tie_word_embeddings=True))
    tuned = save(tmp_path / "adapter", lora(target_modules=["embed_tokens", "q_proj"]), plain)
    tokenizer("added").save_pretrained(tmp_path / "adapter")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    model, words, _ = live.load_merged(tmp_path / "base", tmp_path / "adapter")
    assert type(model) is tf.LlamaForCausalLM
    assert_same_logits(model, tuned)
    assert "added" in words.get_vocab()
    assert not list((tmp_path / "temporary").iterdir())


@pytest.mark.parametrize("active", [["a"], ["b"], ["a", "b"]])
def test_named_adapters_and_their_active_set(base, active, tmp_path):
    save(tmp_path / "a", lora(modules_to_save=["lm_head"]))
    save(tmp_path / "b", lora(r=3, target_modules=["q_proj", "embed_tokens"]), seed=2)
    expected = peft.PeftModel.from_pretrained(tiny_model(), tmp_path / "a", "a")
    expected.load_adapter(tmp_path / "b", "b")
    expected.base_model.set_adapter(active)
    adapters = {name: tmp_path / name for name in "ab"}
    model = live.load_with_adapters(base, adapters, active=active).model
    assert model.active_adapters == active
    assert_same_logits(model, expected, 0)
    assert not trainable(model)
    model = live.load_with_adapters(base, adapters, active=active, trainable=True).model
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad == any(adapter in name.split(".") for adapter in active), name


@pytest.mark.parametrize(
    "config",
    [
        lora(use_dora=True, rank_pattern={"up_proj": 3}, alpha_pattern={"q_proj": 1}),
        lora(trainable_token_indices=[3, 5]),
        peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
        peft.LoKrConfig(r=2, alpha=3, target_modules=["q_proj"]),
        peft.OFTConfig(oft_block_size=4, target_modules=["q_proj"]),
        peft.VeraConfig(r=2, target_modules=["q_proj"]),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_methods(base, config, tmp_path):
    tuned = save(tmp_path, config)
    assert_same_logits(live.load_with_adapters(base, {"a": tmp_path}, active="a").model, tuned, 1e-6)


def test_biases_and_a_saved_module_are_loaded_and_frozen(tmp_path):
    plain = save_base(tmp_path / "base", tiny_model("qwen2"))
    tuned = save(
        tmp_path / "a", lora(target_modules=["q_proj"], bias="all", modules_to_save=["v_proj"]), plain
    )
    model = live.load_with_adapters(tmp_path / "base", {"a": tmp_path / "a"}, active="a").model
    assert_same_logits(model, tuned, 0)
    assert not trainable(model)


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]},
        {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
    ],
)
def test_fused_experts(targets, tmp_path):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 12, "num_experts": 3, "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = tf.Qwen3MoeConfig(vocab_size=48, num_hidden_layers=1, **sizes, **heads)
    plain = save_base(tmp_path / "base", tf.Qwen3MoeForCausalLM(config))
    tuned = save(tmp_path / "a", lora(**targets), plain)
    model = live.load_with_adapters(tmp_path / "base", {"a": tmp_path / "a"}, active="a").model
    assert_same_logits(model, tuned, 1e-6)


def test_a_classifier_gets_its_head(base, tmp_path):
    classifier = tf.LlamaForSequenceClassification.from_pretrained(base, num_labels=5)
    tuned = save(tmp_path, lora(task_type="SEQ_CLS"), classifier)
    model, words, collator = live.load_with_adapters(base, {"a": tmp_path}, active="a")
    assert_same_logits(model, tuned, 0)
    assert collator([{**words("a b"), "label": 4}, {**words("c"), "label": 1}])["labels"].tolist() == [4, 1]


def test_a_key_that_peft_would_skip_is_an_error(base, tmp_path):
    save(tmp_path, lora(target_modules=["q_proj"]))
    tensors = {name.replace("layers.1", "layers.7"): t.clone() for name, t in read_tensors(tmp_path).items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(InputError, match=r"layers\.7\.self_attn\.q_proj\.lora_A\.weight is not in the model"):
        live.load_with_adapters(base, {"a": tmp_path}, active="a")


def test_a_tower_is_loaded_with_its_adapter_and_never_with_another(tmp_path):
    plain = save_base(tmp_path / "base", multimodal.tiny_multimodal("qwen2_vl"))
    tuned = multimodal.tuned(plain)
    adapters = {"sees": multimodal.save_with_tower(tuned, tmp_path / "sees"), "talks": tmp_path / "talks"}
    tuned.save_pretrained(adapters["talks"])
    for file in adapters["sees"].glob("*.safetensors"):  # As before transformers 4.52.
        multimodal.respell(file, (rf"{P}model\.visual", f"{P}visual"), (r"language_model\.", ""))
    multimodal.assert_sees_alike(
        live.load_with_adapters(tmp_path / "base", adapters, active="sees").model, tuned
    )
    with pytest.raises(InputError, match=r"(?s)different values.*sees: model\.visual"):
        live.load_with_adapters(tmp_path / "base", adapters, active="talks")


def test_two_saved_heads_cannot_be_active_together(base, tmp_path):
    adapters = {name: tmp_path / name for name in "ab"}
    for folder in adapters.values():
        save(folder, lora(modules_to_save=["lm_head"]))
    with pytest.raises(UsageError, match="a and b together"):
        live.load_with_adapters(base, adapters, active=["a", "b"])


@pytest.mark.parametrize(
    "config",
    [
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, prefix_projection=True),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=5),
        peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_a_saved_prefix(base, config, tmp_path):
    is_classifier = config.task_type == "SEQ_CLS"
    model = tf.LlamaForSequenceClassification.from_pretrained(base, num_labels=5) if is_classifier else None
    tuned = save(tmp_path, config, model)
    assert_same_logits(live.load_with_prefix(base, tmp_path).model, tuned, 1e-6)
    half = live.load_with_prefix(base, tmp_path, dtype="float16").model
    table = half.prompt_encoder["default"].embedding.weight
    assert table.requires_grad and half.get_input_embeddings().weight.dtype == torch.float16
    torch.testing.assert_close(table.data, read_tensors(tmp_path)["prompt_embeddings"], rtol=0, atol=0)


@pytest.mark.parametrize("projection", [False, True])
def test_a_fresh_prefix_trains_in_float32(base, projection):
    model = live.load_with_prefix(base, length=3, projection=projection, dtype="bfloat16").model
    tokens = torch.tensor([[3, 4, 5]])
    model(input_ids=tokens, labels=tokens).loss.backward()
    assert len(trainable(model)) == (5 if projection else 1)
    assert all(p.dtype == torch.float32 and p.grad.any() for p in trainable(model))
    assert live.adapter_state_dict(model)["prompt_embeddings"].shape == (3, 2 * 2 * 8)


@pytest.mark.parametrize(("version", "projection"), [(1, True), (2, False), (2, True)])
def test_chatglm_gets_its_own_encoder(version, projection, tmp_path):
    base, run, tuned = save_chatglm_run(tmp_path, version, projection)
    with pytest.raises(UnsupportedError, match="trust_remote_code"):
        live.load_with_prefix(base, run)
    assert_same_logits(live.load_with_prefix(base, run, trust_remote_code=True).model, tuned, 0)

    expected = {name: p for name, p in tuned.named_parameters() if name.startswith(ENCODER)}
    narrow = {"trust_remote_code": True, "dtype": "bfloat16", "quantize": "nf4" if version == 2 else None}
    saved = live.load_with_prefix(base, run, **narrow).model
    assert_equal_tensors({name: p for name, p in saved.named_parameters() if p.requires_grad}, expected)
    fresh = live.load_with_prefix(base, length=5, projection=projection, **narrow).model
    assert [(p.shape, p.dtype) for p in trainable(fresh)] == [(p.shape, p.dtype) for p in expected.values()]
    assert fresh.transformer.word_embeddings.weight.dtype == torch.bfloat16
    assert logits(with_plain_kernels(fresh)).isfinite().all()


def test_a_prefix_is_refused_on_a_base_that_differs_from_its_checkpoint(tmp_path):
    base, run, tuned = save_chatglm_run(tmp_path, whole=True)
    tensors = {name: tensor + ("output_layer" in name) for name, tensor in read_tensors(base).items()}
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(InputError, match="differ in 1 tensor") as raised:
        live.load_with_prefix(base, run, trust_remote_code=True)
    assert raised.value.code == "base-differs"
    assert_same_logits(live.load_with_prefix(run, run, trust_remote_code=True).model, tuned, 0)
