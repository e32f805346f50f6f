"""A tiny random model of any type that transformers ships, made by shrinking its default config."""

import copy
import re

import torch
import transformers as tf
from transformers.models.auto import modeling_auto as auto

VOCABULARY = 96
_MOST_PARAMETERS = 25_000_000
_TASKS = (
    *(
        "IMAGE_TEXT_TO_TEXT",
        "SEQ_TO_SEQ_CAUSAL_LM",
        "SPEECH_SEQ_2_SEQ",
        "MULTIMODAL_LM",
        "MASKED_LM",
        "CAUSAL_LM",
    ),
    *("OBJECT_DETECTION", "SEMANTIC_SEGMENTATION", "IMAGE_CLASSIFICATION", "CTC"),
)
_DEPTH = re.compile(r"(^|_)(n_?layers?|layers|depths?|num_blocks)$|^num_layers|^n_layer")
_SIZES = (
    (r"vocab|num_embeddings", VOCABULARY),
    (r"codebook_size", 64),
    (r"per_tok|(?<!index_)top_?k", 2),
    (r"^(n|num)_groups?$|topk_group|shared_experts", 1),
    (r"(^|_)(n|num)_\w*experts$", 4),
    (r"(^|_)(n_?heads?|heads|num_head)(_kv)?$", 2),
    (r"rope_head_dim|rotary_dim", 8),
    (r"head_(dim|size)|d_head|d_kv|kv_channels|rank$|state_size|d_state", 16),
    (r"(moe|expert)_(intermediate|ffn)", 24),
    (r"intermediate|ffn|d_ff|d_inner|mlp_(dim|size)|feedforward", 48),
    (r"position|seq_len|n_ctx|max_length|context_length", 64),
)
_WIDTH = re.compile(r"hidden|dim|d_model|embd|embed|channels|width|features|filters|_size$")
_NOT_WIDTH = re.compile(r"image|patch|window|kernel|chunk|crop|grid|block_size|batch|input_size")

_DERIVED = ("out_features", "out_indices", "_out_features", "_out_indices", "stage_names", "per_layer_config")
_UNSET = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
    "head_dim": 16,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "prediction_length": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "vocabulary_map": {},
}

# Sizes that depend on one another in ways that no name shows.
SETTINGS = {
    "mamba2": {"num_heads": 4},
    **{name: {"mamba_d_head": 32} for name in ("bamba", "granitemoehybrid")},
    "falcon_h1": {"mamba_d_ssm": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "gemma3n": {"vision_config.architecture": "test_resnet"},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen2_5_omni": {"enable_audio_output": False},
    "ernie4_5_vl_moe": {"text_config.hidden_size": 256},
    "beit": {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4]},
    "dbrx": {"attn_config.rope_theta": 10000.0},
    "lw_detr": {"projector_scale_factors": [1.0], "num_feature_levels": 1},
    "mobilebert": {"embedding_size": 16},
    "dinov2": {"use_swiglu_ffn": True},
    "vision-encoder-decoder": {
        "encoder": {"model_type": "vit"},
        "decoder": {"model_type": "gpt2", "is_decoder": True, "add_cross_attention": True},
    },
    "encoder-decoder": {
        "encoder": {"model_type": "bert"},
        "decoder": {"model_type": "bert", "is_decoder": True, "add_cross_attention": True},
    },
    "speech-encoder-decoder": {
        "encoder": {"model_type": "wav2vec2"},
        "decoder": {"model_type": "bert", "is_decoder": True, "add_cross_attention": True},
    },
}


def class_name_of(model_type):
    """The class with the most parts."""
    tables = [getattr(auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}) for task in _TASKS]
    others = [table for name, table in vars(auto).items() if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name)]
    name = next((table[model_type] for table in (*tables, *others) if model_type in table), None)
    return name[0] if isinstance(name, tuple) else name


def tiny_config(model_type, tied=None):
    """Raises if no way of shrinking gives a small model that transformers builds."""
    failure = None
    for narrow, depth in ((True, 2), (True, None), (False, 2)):
        try:
            config = _config(model_type, narrow, depth, tied)
            with torch.device("meta"):
                model = getattr(tf, class_name_of(model_type))._from_config(copy.deepcopy(config))
            if model.num_parameters() <= _MOST_PARAMETERS:
                return config
            raise MemoryError(f"{model.num_parameters():,} parameters")
        except Exception as error:
            failure = failure or error
    raise failure


def tiny_model(model_type, tied=None):
    config = tiny_config(model_type, tied)
    torch.manual_seed(0)
    model = getattr(tf, class_name_of(model_type))._from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():  # Zeros and ones would hide a tensor in the wrong place.
            if parameter.is_floating_point():
                parameter.copy_(parameter.nan_to_num(0, 0, 0).clamp(-2, 2) + torch.randn_like(parameter) / 20)
        for tensor in model.state_dict().values():  # A real checkpoint fills such buffers.
            if tensor.is_floating_point() and tensor.dim() > 1 and not tensor.any():
                tensor.normal_()
    return model.eval()


def _config(model_type, narrow, depth, tied):
    config_class, settings = tf.CONFIG_MAPPING[model_type], copy.deepcopy(SETTINGS.get(model_type, {}))
    halves = {half: settings.pop(half) for half in ("encoder", "decoder") if half in settings}
    values = _shrunk(config_class(**halves).to_dict(), narrow, depth, tied)
    if tied and "tie_word_embeddings" in (values.get("text_config") or {}):
        values["tie_word_embeddings"] = True  # Some classes read it here, and their config has no default.
    for path, value in settings.items():
        *parents, field = path.split(".")
        part = values
        for parent in parents:
            part = part[parent]
        part[field] = value
    return config_class.from_dict(values)


def _shrunk(values, narrow, depth, tied):
    count = next((n for name, n in values.items() if _DEPTH.search(str(name)) and type(n) is int), None)
    kept = _kept_layers(values, count, depth) if count and depth else None
    result = {}
    for name, value in values.items():
        if name in _DERIVED:
            continue
        if name == "head_dim" and "mrope_section" in (values.get("rope_parameters") or {}):
            value = value or 128  # The sections add up to half of it.
        elif value is None and name in _UNSET:
            value = _UNSET[name]
        elif isinstance(value, dict) and name not in ("id2label", "label2id", "rope_parameters"):
            value = _shrunk(value, narrow, depth, tied)
        elif kept and isinstance(value, list) and len(value) == count > len(kept):
            value = [_size(name, value[layer], narrow, None) for layer in kept]
        elif kept and _DEPTH.search(str(name)) and value == count:
            value = len(kept)
        elif isinstance(value, (list, tuple)):
            value = [_size(name, item, narrow, depth) for item in value]
        elif name == "tie_word_embeddings" and tied is not None:
            value = tied
        else:
            value = _size(str(name), value, narrow, depth)
        result[name] = value
    return result


def _kept_layers(values, count, depth):
    """The first layer of each kind, and enough more to make `depth`."""
    lists = [value for value in values.values() if isinstance(value, list) and len(value) == count]
    kinds = [
        tuple(names[layer] for names in lists if isinstance(names[layer], str)) for layer in range(count)
    ]
    return sorted({*(kinds.index(kind) for kind in kinds), *range(min(count, depth))})


def _size(name, value, narrow, depth):
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)|_ids?$|pad\w*_(idx|index)", name):
        return value if value < VOCABULARY else value % 80 + 8
    if re.search(r"first_k_dense|num_dense_layers", name):
        return min(value, 1)
    if "shared_layers" in name and depth:
        return 0
    if _DEPTH.search(name):
        return min(value, depth or value)
    for pattern, size in _SIZES if narrow else _SIZES[:5]:
        if re.search(pattern, name):
            return min(value, size)
    return min(value, 32) if narrow and _WIDTH.search(name) and not _NOT_WIDTH.search(name) else value
