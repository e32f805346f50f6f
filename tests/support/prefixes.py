"""Bases and checkpoints in ChatGLM's layout, and a tokenizer for tiny models."""

import json
import shutil

import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import modeling_prefixed
from tests.support.modeling_prefixed import Prefixed, PrefixedConfig
from tests.support.models import VOCABULARY, disturb

ENCODER = "transformer.prefix_encoder."
VERSIONS = {1: {}, 2: {"kv_channels": 6, "multi_query_group_num": 2}}


def save_tokenizer(folder):
    """Its words are `w0` to `w47`."""
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="w0").save_pretrained(folder)


def chatglm_like(version=2, **fields):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_layers": 3, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = Prefixed(PrefixedConfig(**sizes, **VERSIONS[version], **fields))
    disturb(model.parameters(), 0.3)
    return model.eval()


def save_chatglm_run(folder, version=2, projection=False, whole=False):
    """Saves `base`, with its code, and `run`, with a prefix of 5 tokens. Returns both, and the live model."""
    live = chatglm_like(version, pre_seq_len=5, prefix_projection=projection)
    state = live.state_dict()
    frozen = {name: tensor for name, tensor in state.items() if not name.startswith(ENCODER)}
    base, run = folder / "base", folder / "run"
    chatglm_like(version).save_pretrained(base, state_dict=dict(frozen))
    shutil.copy(modeling_prefixed.__file__, base)
    save_tokenizer(base)
    config = json.loads((base / "config.json").read_text())
    config["auto_map"] = {
        "AutoConfig": "modeling_prefixed.PrefixedConfig",
        "AutoModel": "modeling_prefixed.Prefixed",
    }
    (base / "config.json").write_text(json.dumps(config))

    shutil.copytree(base, run, ignore=shutil.ignore_patterns("*.safetensors"))
    (run / "config.json").write_text(json.dumps(config | {"_name_or_path": str(base), "pre_seq_len": 5}))
    torch.save(
        {name: t for name, t in state.items() if whole or name not in frozen}, run / "pytorch_model.bin"
    )
    return base, run, live
