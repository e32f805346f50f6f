"""GGUF files, written and read by the gguf package. The interop tests have llama.cpp run these models."""

import gguf
import torch
import transformers as tf

from tests.support.models import _DECODER, disturb

LINEAR = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
_GEMMA = {"tie_word_embeddings": True, "query_pre_attn_scalar": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "llama": ("llama", "Llama", {}),
    "mistral": ("llama", "Mistral", {}),
    "mixtral": ("llama", "Mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", "Qwen2", {}),
    "qwen3": ("qwen3", "Qwen3", {}),
    "qwen2_moe": ("qwen2moe", "Qwen2Moe", {**_EXPERTS, "shared_expert_intermediate_size": 96}),
    "qwen3_moe": ("qwen3moe", "Qwen3Moe", {**_EXPERTS, "norm_topk_prob": True}),
    "gemma": ("gemma", "Gemma", {"tie_word_embeddings": True}),
    "gemma2": ("gemma2", "Gemma2", _GEMMA),
    "gemma3": ("gemma3", "Gemma3", {**_GEMMA, "num_hidden_layers": 6}),
}


def tiny_family(family, **changes):
    """llama.cpp's name for the architecture, and a random model of it."""
    architecture, stem, settings = FAMILIES[family]
    model_class = getattr(tf, f"{stem}ForCausalLM")
    sizes = {**_DECODER, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16, **settings, **changes}
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**sizes)).eval()
    disturb(model.parameters(), 0.05)
    return architecture, model


def write_gguf(path, architecture, tensors, entries=None, kind="F32", **writer_settings):
    """Matrices other than routers are stored as `kind`, which may also be a function of their name."""
    writer = gguf.GGUFWriter(path, architecture, **writer_settings)
    for key, value in (entries or {}).items():
        is_id = key.endswith(("_id", "_count", "_length", "_kv", "_window", "_size"))
        writer.add_key_value(
            key, value, gguf.GGUFValueType.UINT32 if is_id else gguf.GGUFValueType.get_type(value)
        )
    for name, values in tensors.items():
        own = (
            (kind(name) if callable(kind) else kind) if values.ndim > 1 and "gate_inp" not in name else "F32"
        )
        stored = gguf.GGMLQuantizationType[own]
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_gguf_model(model, architecture, path, kind="F32", entries=None, **writer_settings):
    """Most tests pass token ids, so the vocabulary is only numbered unless `entries` gives one."""
    config = model.config
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    sizes = {
        "block_count": config.num_hidden_layers,
        "vocab_size": config.vocab_size,
        "context_length": 256,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": _measure_head(config),
        "attention.value_length": _measure_head(config),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window if architecture in ("gemma2", "gemma3") else None,
        "rope.freq_base": float(rope["rope_theta"]),
        "expert_count": getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        "expert_shared_feed_forward_length": getattr(config, "shared_expert_intermediate_size", None),
    }
    stated = {f"{architecture}.{key}": size for key, size in sizes.items() if size} | {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [f"<{index}>" for index in range(config.vocab_size)],
        "tokenizer.ggml.eos_token_id": 0,
    }
    tensors = convert_tensors(model, architecture)
    return write_gguf(path, architecture, tensors, stated | (entries or {}), kind, **writer_settings)


def convert_tensors(model, architecture):
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(code, model.config.num_hidden_layers), {}
    for name, tensor in model.named_parameters():
        tensor = tensor.detach().float()
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor + 1
        if architecture == "llama" and name.rpartition(".")[0].endswith(("q_proj", "k_proj")):
            tensor = (
                tensor.unflatten(0, (-1, 2, _measure_head(model.config) // 2)).transpose(1, 2).flatten(0, 2)
            )
        parts = {name if name.endswith((".weight", ".bias")) else f"{name}.weight": tensor}
        if name.endswith("gate_up_proj"):
            halves = zip(("gate", "up"), tensor.chunk(2, 1), strict=True)
            parts = {f"{name.replace('gate_up', role)}.weight": half for role, half in halves}
        for own, part in parts.items():
            tensors[names.get_name(own, try_suffixes=(".weight", ".bias"))] = part.contiguous().numpy()
    return tensors


def _measure_head(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def read_values(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def read_stored(path):
    """Each tensor's type and bytes."""
    return {t.name: (t.tensor_type.name, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}


def read_entries(path):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}
