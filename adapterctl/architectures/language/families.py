"""The model families whose ties and linear layers are tested against transformers' own classes."""

from __future__ import annotations

from adapterctl.architectures.base import Base, text_configs

_COMMON = """
albert bart bert bert-generation big_bird biogpt bloom camembert clip codegen cohere cohere2 convbert
data2vec-text deberta deberta-v2 deepseek_v2 deepseek_v3 deepseek_v32 deit dinov2 distilbert electra ernie
ernie4_5 exaone4 falcon_h1 falcon_mamba flaubert fnet gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4
gemma4_text git glm glm4 glm4_moe gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese gpt_oss gptj granite
idefics2 idefics3 internvl jamba layoutlm lfm2 llama llava llava_next llava_onevision longformer longt5
m2m_100 mamba mamba2 marian mbart megatron-bert minimax_m2 ministral3 mistral mistral3 mixtral mobilebert
modernbert modernbert-decoder moonshine mpnet mpt mra mt5 nystromformer olmo olmo2 olmo3 olmoe opt paligemma
pegasus phi phi3 qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text
qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe roberta roberta-prelayernorm roc_bert roformer rwkv seed_oss
siglip smollm3 smolvlm squeezebert stablelm starcoder2 swin t5 t5gemma tapas trocr umt5 vit wav2vec2 whisper
xglm xlm xlm-roberta xlm-roberta-xl xlnet xmod yoso
"""
KNOWN_TIES = frozenset(
    (*_COMMON.split(), "falcon", "granitemoe", "granitemoehybrid", "llama4_text", "phimoe")
)
"""Those in which we know which weights are tied, and under which name the loader reads the head."""
KNOWN_LINEARS = frozenset((*_COMMON.split(), "mllama", "nemotron_h"))
"""Those in which we know which layers are linear, and which of them transformers loads quantized."""


def is_among(base: Base, families: frozenset[str]) -> bool:
    """A model with a language model inside it counts only if that one does too."""
    inner = {str(config.get("model_type") or "").lower() for config in text_configs(base.config)}
    # Some families give their text half a type that is no model by itself.
    halves = (f"{base.model_type}_text", "t5_gemma_module")
    foreign = {name for name in inner if name and not name.startswith(halves)}
    return {base.model_type, *foreign} <= families
