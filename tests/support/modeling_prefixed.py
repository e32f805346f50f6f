"""Model code with ChatGLM's config fields and prefix encoder, on Llama's layers, to copy into a base."""

import torch
from torch import nn
from transformers import (
    DynamicCache,
    GenerationMixin,
    LlamaConfig,
    LlamaModel,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutput


class PrefixedConfig(PretrainedConfig):
    model_type = "chatglm"
    attribute_map = {"num_hidden_layers": "num_layers"}  # noqa: RUF012

    def __init__(self, pre_seq_len=None, prefix_projection=False, **fields):
        super().__init__(**fields)
        self.pre_seq_len, self.prefix_projection = pre_seq_len, prefix_projection


def key_heads(config):
    """Heads and channels: ChatGLM2 and 3 state them, and ChatGLM-6B has one for each attention head."""
    heads = config.num_attention_heads
    return getattr(config, "multi_query_group_num", heads), getattr(
        config, "kv_channels", config.hidden_size // heads
    )


def llama_config(config):
    heads, channels = key_heads(config)
    return LlamaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=24,
        num_hidden_layers=config.num_layers,
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=heads,
        head_dim=channels,
    )


class Encoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.layout = (config.pre_seq_len, config.num_layers, 2, *key_heads(config))
        hidden, width = config.hidden_size, torch.Size(self.layout[1:]).numel()
        narrow = config.prefix_projection and not hasattr(config, "kv_channels")
        self.embedding = nn.Embedding(config.pre_seq_len, hidden if narrow else width)
        self.trans = nn.Identity()
        if config.prefix_projection:
            first = nn.Linear(self.embedding.embedding_dim, hidden)
            self.trans = nn.Sequential(first, nn.Tanh(), nn.Linear(hidden, width))

    def forward(self):
        """[layer, key or value, head, token, channel]."""
        return self.trans(self.embedding.weight).view(self.layout).permute(1, 2, 3, 0, 4)


class Prefixed(PreTrainedModel, GenerationMixin):
    config_class = PrefixedConfig
    base_model_prefix = "transformer"

    def __init__(self, config):
        super().__init__(config)
        self.transformer = nn.ModuleDict(
            {
                "word_embeddings": nn.Embedding(config.vocab_size, config.hidden_size),
                "encoder": LlamaModel(llama_config(config)),
                "output_layer": nn.Linear(config.hidden_size, config.vocab_size, bias=False),
            }
        )
        if config.pre_seq_len:
            self.transformer["prefix_encoder"] = Encoder(config)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, **unused):
        parts, cache = self.transformer, DynamicCache()
        for layer, pair in enumerate(parts.prefix_encoder() if self.config.pre_seq_len else ()):
            cache.update(*(t.to(self.dtype).expand(len(input_ids), -1, -1, -1) for t in pair), layer)
        hidden = parts.encoder(inputs_embeds=parts.word_embeddings(input_ids), past_key_values=cache)
        return CausalLMOutput(logits=parts.output_layer(hidden.last_hidden_state))

    def generate(self, input_ids, **settings):
        return super().generate(input_ids=input_ids, use_cache=False, **settings)
