"""Runs Megatron-Bridge's LoRA on a CPU: `python megatron_training.py FOLDER`.

Each run is saved beside the changes that Megatron's own layers compute, under transformers' names.
"""

import sys
import types
import typing
import warnings
from pathlib import Path
from unittest import mock

import torch
import typing_extensions
import yaml
from safetensors.torch import save_file

# Megatron expects Python 3.12 and a GPU.
typing.override = typing_extensions.override
warnings.warn = torch.cuda.synchronize = lambda *arguments, **settings: None
torch.cuda.current_device = lambda: "cpu"


def import_lora():
    """Without the package's own __init__, which imports every model, and without Transformer Engine."""
    import megatron.core

    bridge = sys.modules["megatron.bridge"] = types.ModuleType("megatron.bridge")
    bridge.__path__ = [str(Path(megatron.core.__path__[0]).with_name("bridge"))]
    from megatron.bridge.peft import utils

    utils.HAVE_TE = False
    packed = types.SimpleNamespace(NVFP4GroupedLinear=type("Unused", (), {}))
    sys.modules["megatron.bridge.models.common.nvfp4_grouped_linear"] = packed
    sys.modules.update(dict.fromkeys(("transformer_engine", "transformer_engine.pytorch"), mock.MagicMock()))
    from megatron.bridge.peft.lora import LoRA

    return LoRA


@torch.no_grad()
def measure_weights(model):
    def probe(width):
        return torch.eye(width)[:, None]

    weights = {}
    for index, block in enumerate(model.decoder.layers):
        attention, mlp = block.self_attention, block.mlp
        outputs = [*attention.get_query_key_value_tensors(probe(16)), attention.linear_proj(probe(32))[0]]
        outputs += [*mlp.linear_fc1(probe(16))[0].chunk(2, dim=-1), mlp.linear_fc2(probe(24))[0]]
        names = [*(f"self_attn.{part}" for part in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
        for name, output in zip(names, outputs, strict=True):
            weights[f"model.layers.{index}.{name}_proj.weight"] = output.flatten(1).T.contiguous()
    return weights


def main(root):
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    sizes = {"num_attention_heads": 4, "num_query_groups": 2, "kv_channels": 8, "gated_linear_unit": True}
    sizes |= {"num_layers": 2, "hidden_size": 16, "ffn_hidden_size": 24, "add_bias_linear": False}
    config = TransformerConfig(**sizes, normalization="RMSNorm", use_cpu_initialization=True)
    model = GPTModel(
        config, get_gpt_layer_local_spec(normalization="RMSNorm"), 48, 16, position_embedding_type="none"
    )
    before = measure_weights(model)
    lora = import_lora()(dim=2, alpha=6, lora_B_init_method="xavier")
    model = lora(model, training=True)
    lora.set_params_to_save(model)
    save_file(
        {name: w - before[name] for name, w in measure_weights(model).items()}, root / "changes.safetensors"
    )
    run = {"model": sizes, "peft": {name: getattr(lora, name) for name in ("dim", "alpha", "dropout")}}
    for name, metadata in (("stacked", {}), ("numbered", {"non_homogeneous_layers": True})):
        state = model.sharded_state_dict(metadata=metadata | {"dp_cp_group": torch.distributed.group.WORLD})
        state = {
            key: value
            for key, value in state.items()
            if lora.adapter_key_filter(key) and "_extra_state" not in key
        }
        (root / name).mkdir()
        dist_checkpointing.save({"model": state, "iteration": 1}, str(root / name))
        (root / name / "run_config.yaml").write_text(yaml.safe_dump(run))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
