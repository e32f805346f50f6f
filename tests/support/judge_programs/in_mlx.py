"""What mlx-lm computes."""

import json
import pkgutil
from pathlib import Path

import mlx.core as mx
import mlx.nn
import mlx_lm
from mlx.utils import tree_flatten
from mlx_lm.models import gpt_oss
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import MODEL_REMAPPING, load_adapters, load_model, quantize_model, save_config, save_model


def version():
    return mlx_lm.__version__


def list_types():
    return sorted({*MODEL_REMAPPING, *(one.name for one in pkgutil.iter_modules(mlx_lm.models.__path__))})


def _as_released(model, weights, sanitize=gpt_oss.Model.sanitize):
    """mlx-lm reads gpt-oss's experts only as the packed release has them, which is [experts, out, in]."""
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weights[f"{name}.weight"] = weights.pop(name).swapaxes(1, 2)
    return sanitize(model, weights)


gpt_oss.Model.sanitize = _as_released


def _load(base):
    """Weights that mlx-lm wants in a released model's form stay random, and alike in each load."""
    mx.random.seed(0)
    return load_model(Path(base), strict=False)[0]


def load_strictly(base):
    load_model(Path(base))


def logits(base, tokens, adapter=None):
    model = _load(base)
    model = load_adapters(model, adapter) if adapter else model
    model.eval()
    return model(mx.array([tokens]))[0].astype(mx.float32).tolist()


def tune(base, file):
    """Saves a full fine-tune as mlx-lm does, with random changes."""
    weights = tree_flatten(_load(base).parameters())
    mx.save_safetensors(file, {k: v + mx.random.normal(v.shape) / 20 for k, v in weights if ".layers." in k})


def list_keys(base):
    """Of the layers that mlx-lm adapts by default, and of the embedding."""
    model = _load(base)
    tables = [name for name, module in model.named_modules() if isinstance(module, mlx.nn.Embedding)]
    linear_to_lora_layers(model, -1, {"rank": 2, "scale": 1, "dropout": 0})
    inner = {name for block in model.layers for name, one in block.named_modules() if "lora_a" in one}
    return sorted({*tables, *inner})


def train(base, keys, folder):
    """Saves an adapter as mlx-lm does, with random values."""
    model, parameters = _load(base), {"rank": 2, "scale": 3, "dropout": 0, "keys": keys}
    linear_to_lora_layers(model, -1, parameters)
    mx.random.seed(0)
    tensors = {
        k: mx.random.normal(v.shape) / 10 for k, v in tree_flatten(model.parameters()) if ".lora_" in k
    }
    Path(folder).mkdir(parents=True)
    mx.save_safetensors(f"{folder}/adapters.safetensors", tensors)
    Path(folder, "adapter_config.json").write_text(
        json.dumps({"num_layers": -1, "lora_parameters": parameters})
    )


def quantize(base, folder):
    model, config = quantize_model(*load_model(Path(base)), group_size=32, bits=8)
    save_model(folder, model)
    save_config(config, Path(folder, "config.json"))
