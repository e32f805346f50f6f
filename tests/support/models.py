"""Tiny random models and adapters, made by transformers and peft. Unequal sides expose a transpose."""

import copy

import peft
import torch
import transformers as tf

VOCABULARY = 48
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
_ENCODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_HALVES = {
    **{
        f"{half}_{field}": size
        for half in ("encoder", "decoder")
        for field, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
    },
    "vocab_size": VOCABULARY,
    "d_model": 16,
    "decoder_start_token_id": 1,
    **_SPECIAL_TOKENS,
}
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", {**_DECODER, "head_dim": 8}),
    "gpt2": (
        "GPT2LMHeadModel",
        {
            "vocab_size": VOCABULARY,
            "n_embd": 16,
            "n_layer": 2,
            "n_head": 2,
            "n_positions": 32,
            **_SPECIAL_TOKENS,
        },
    ),
    "gpt_neox": ("GPTNeoXForCausalLM", {**_ENCODER, "vocab_size": VOCABULARY}),
    "bert": ("BertForMaskedLM", {**_ENCODER, "vocab_size": VOCABULARY, "max_position_embeddings": 32}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2},
    ),
    "bart": ("BartForConditionalGeneration", {**_HALVES, "max_position_embeddings": 32}),
    "vit": ("ViTForImageClassification", {**_ENCODER, "image_size": 8, "patch_size": 4, "num_labels": 3}),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**_HALVES, "num_mel_bins": 6, "max_source_positions": 5, "max_target_positions": 16},
    ),
}


def tiny_model(architecture="llama", dtype=torch.float32, model_class=None, **settings):
    class_name, defaults = ARCHITECTURES[architecture]
    model_class = model_class or getattr(tf, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**{**defaults, **settings}))
    disturb(model.parameters(), 0.05)  # Biases start at zero, which would hide a lost one.
    return model.to(dtype).eval()


def disturb(parameters, size=0.1):
    with torch.no_grad():
        for parameter in parameters:
            parameter.add_(torch.randn_like(parameter) * size)


def trained(model, config, seed=1, adapter_name="default", size=0.1):
    """A peft model on a copy of `model`, with every trainable tensor moved from where it starts."""
    torch.manual_seed(seed)
    wrapped = peft.get_peft_model(copy.deepcopy(model), config, adapter_name=adapter_name)
    disturb((parameter for parameter in wrapped.parameters() if parameter.requires_grad), size)
    return wrapped.eval()


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": "all-linear", **settings})


def save_pair(folder, model, config):
    """Saves `model` as `base` and a trained adapter as `adapter`. Returns both, and the peft model."""
    model.save_pretrained(folder / "base")
    wrapped = trained(model, config)
    wrapped.save_pretrained(folder / "adapter")
    return folder / "base", folder / "adapter", wrapped


def logits(model):
    generator = torch.Generator().manual_seed(2)
    config = model.config
    tokens = torch.arange(3, 15).reshape(2, 6)
    inputs = {"input_ids": tokens}
    if config.model_type == "vit":
        inputs = {"pixel_values": torch.randn(2, 3, 8, 8, generator=generator).to(model.dtype)}
    elif config.model_type == "whisper":
        inputs = {"input_features": torch.randn(2, 6, 10, generator=generator).to(model.dtype)}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    with torch.no_grad():
        return model(**inputs).logits.float()


def load(folder, model_class=None, allow_unexpected=(), **arguments):
    """The model in `folder` as the class that its config names, having checked that every key loaded."""
    model_class = model_class or getattr(tf, tf.AutoConfig.from_pretrained(folder).architectures[0])
    model, info = model_class.from_pretrained(folder, output_loading_info=True, **arguments)
    assert not info["missing_keys"] and not info["mismatched_keys"]
    assert set(info["unexpected_keys"]) <= set(allow_unexpected)
    return model.eval()


def assert_same_logits(model, expected, tolerance=1e-4):
    torch.testing.assert_close(logits(model), logits(expected), atol=tolerance, rtol=tolerance)
