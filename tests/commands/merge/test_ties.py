"""Trainable tokens and heads on tied bases, against the live model."""

import itertools

import peft
import pytest
import torch
import transformers as tf

import adapterctl
from tests.support.files import P, factors, random, read_json, write_adapter, write_base
from tests.support.models import _DECODER, assert_same_logits, load, lora, save_pair, tiny_model, trained
from tests.sweep import tiny

Q = {"target_modules": ["q_proj"]}
TOKENS = {
    "head": ("llama", lora(trainable_token_indices={"lm_head": [5, 9]}, **Q)),
    "embedding": ("llama", lora(trainable_token_indices={"embed_tokens": [5, 9]}, **Q)),
    "both-alike": ("llama", lora(trainable_token_indices={"embed_tokens": [5], "lm_head": [5]}, **Q)),
    "both-apart": ("llama", lora(trainable_token_indices={"embed_tokens": [5], "lm_head": [9, 3]}, **Q)),
    "head-beside-lora": (
        "llama",
        lora(trainable_token_indices={"lm_head": [5]}, target_modules=["embed_tokens"]),
    ),
    "head-beside-copy": (
        "llama",
        lora(trainable_token_indices={"lm_head": [5]}, modules_to_save=["embed_tokens"], **Q),
    ),
    "alone": ("llama", peft.TrainableTokensConfig(token_indices=[5, 9])),
    "alone-on-head": ("llama", peft.TrainableTokensConfig(token_indices=[5, 9], target_modules=["lm_head"])),
    "bart": ("bart", lora(trainable_token_indices=[5, 9], **Q)),
    "bart-head": ("bart", lora(trainable_token_indices={"lm_head": [5, 9]}, **Q)),
    "bert": ("bert", lora(trainable_token_indices=[5, 9], target_modules=["query"])),
}


@pytest.mark.parametrize(("engine", "with_tables"), [("stream", False), ("stream", True), ("model", False)])
@pytest.mark.parametrize("case", TOKENS)
def test_trainable_tokens_reach_the_layers_that_peft_gives_them(case, with_tables, engine, tmp_path):
    architecture, config = TOKENS[case]
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(architecture, tie_word_embeddings=True), config)
    wrapped.save_pretrained(adapter, save_embedding_layers=with_tables)
    adapterctl.merge(adapter, base=base, output=tmp_path / "out", engine=engine)
    assert_same_logits(load(tmp_path / "out"), wrapped)


def test_weighted_tokens_add_up_in_any_order(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "base")
    table = model.lm_head.weight.data
    configs = {
        "a": lora(trainable_token_indices=[5, 9], **Q),
        "b": lora(trainable_token_indices=[9, 5, 3], **Q),
        "c": lora(target_modules=["embed_tokens"], ensure_weight_tying=True),
    }
    expected = table.clone()
    for seed, (name, config) in enumerate(configs.items()):
        wrapped = trained(model, config, seed)
        wrapped.save_pretrained(tmp_path / name)
        expected += 0.5 * (wrapped.get_input_embeddings()(torch.arange(len(table))) - table)
    for order in itertools.permutations(configs):
        adapters, output = [(tmp_path / name, 0.5) for name in order], tmp_path / "".join(order)
        assert adapterctl.merge(adapters, base=tmp_path / "base", output=output).warnings == []
        merged = load(output)
        torch.testing.assert_close([merged.lm_head.weight, merged.model.embed_tokens.weight], [expected] * 2)


def tiny_blip2():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.Blip2Config(
        vision_config={**sizes, "image_size": 8, "patch_size": 4},
        qformer_config={**sizes, "vocab_size": 48},
        text_config={
            **sizes,
            "model_type": "opt",
            "vocab_size": 48,
            "ffn_dim": 24,
            "word_embed_proj_dim": 16,
        },
    )
    return tf.Blip2ForConditionalGeneration(config)


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_nested_head_is_written_where_its_loader_reads_it(target, tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, tiny_blip2(), lora(target_modules=[target, "q_proj"]))
    adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    assert_same_logits(load(tmp_path / "out").language_model, wrapped.language_model)


def test_head_of_a_model_that_nothing_describes_is_not_written_twice(tmp_path):
    head = random(16, 8)
    base = write_base(tmp_path / "base", {"lm_head.weight": None, "head.weight": head}, model_type="homemade")
    tensors = factors("lm_head", 16) | {f"{P}lm_head.base_layer.weight": head}
    adapter = write_adapter(tmp_path / "a", tensors, target_modules=["lm_head"])
    with pytest.raises(adapterctl.UnsupportedError, match="needs a head of its own"):
        adapterctl.merge(adapter, base=base, output=tmp_path / "out")


def test_model_that_nothing_describes_merges_by_exact_names_and_is_not_quantized(tmp_path):
    base, adapter = write_base(tmp_path / "base", model_type="homemade"), write_adapter(tmp_path / "a")
    assert adapterctl.merge(adapter, base=base, output=tmp_path / "out").updated == 1
    with pytest.raises(adapterctl.UnsupportedError, match="transformers does not describe homemade"):
        adapterctl.merge(adapter, base=base, output=tmp_path / "nf4", quantize="nf4")


def test_classifier_on_a_text_half_gets_the_class_that_was_trained(tmp_path):
    tf.Gemma3ForCausalLM(tf.Gemma3TextConfig(**_DECODER, head_dim=4)).save_pretrained(tmp_path / "base")
    model = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    wrapped = trained(model, lora(task_type="SEQ_CLS", **Q))
    wrapped.save_pretrained(tmp_path / "adapter")
    adapterctl.merge(tmp_path / "adapter", base=tmp_path / "base", output=tmp_path / "out")
    assert read_json(tmp_path / "out/config.json")["architectures"] == [type(model).__name__]
    assert_same_logits(load(tmp_path / "out", allow_unexpected=["lm_head.weight"]), wrapped)


@pytest.mark.parametrize("with_tables", [False, True])
def test_head_is_written_for_a_class_that_is_named_like_a_backbone(with_tables, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    tiny.tiny_model("marian").save_pretrained(base)
    wrapped = trained(load(base), lora(target_modules=["embed_tokens"]))
    wrapped.save_pretrained(adapter, save_embedding_layers=with_tables)
    adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    assert_same_logits(load(tmp_path / "out"), wrapped)
