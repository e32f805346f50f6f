"""`make sweep-mlx`: stores which modules of each model type convert to and from MLX. Arguments name types.

A module is right if mlx-lm computes the same with the converted adapter as with the model that peft merged,
and if merging the converted adapter gives that model too.
"""

import contextlib
import json
import re
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file

import adapterctl
from adapterctl.dialects import mlx
from tests.support.files import read_json
from tests.support.judges import Refused, ask_mlx
from tests.support.models import _DECODER, disturb, lora, trained
from tests.sweep.tiny import class_name_of, tiny_config

TOKENS = list(range(3, 9))
_UNPROVEN = {"allow": ["unsupported-architecture"]}
# mlx-lm reads the configs of released models, which have fields that transformers no longer writes.
_OLDER_NAMES = {
    **{
        name: name for name in ("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok")
    },
    **{name: name for name in ("head_dim", "num_key_value_heads", "num_attention_heads", "n_group")},
    "n_ctx": "n_positions",
    "num_layers": "num_hidden_layers",
    "layer_norm_epsilon": "rms_norm_eps",
    "block_dim": "hidden_size",
    "block_ff_dim": "intermediate_size",
    "shared_intermediate_size": "intermediate_size",
}
_OLDER_VALUES = {
    "rope_theta": 10000.0,
    "rotary_emb_base": 10000,
    "rotary_pct": 0.25,
    "rotary_dim": 8,
    "head_dim": 16,
    "mlp_bias": False,
    "post_norm": False,
    "qk_norm": True,
    "rope_scaling": None,
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
_IN_FILE = {
    "deepseek_v2": {"rope_scaling": _YARN, "topk_method": "greedy"},
    "gemma3_text": {"sliding_window_pattern": 2},
    "gemma3": {"sliding_window_pattern": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    **{name: {"full_attention_interval": 3} for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next")},
    **{name: {"tie_word_embeddings": False, "norm_topk_prob": True} for name in ("qwen3_vl", "qwen3_vl_moe")},
    "cohere2": {"sliding_window_pattern": 3},
    "exaone4": {"sliding_window_pattern": "LLG"},
    "lfm2": {"full_attn_idxs": [1]},
    "mamba2": {"intermediate_size": 64},
    "minicpm3": {"rope_scaling": {"long_factor": 1.0, "short_factor": 1.0}},
}
_SIZES = {
    "ernie4_5_moe": {"moe_k": 2},
    "gpt_bigcode": {"n_inner": 48},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"interleave_moe_layer_step": 2, "moe_layers": [1]},
    **{name: {"head_dim": 16} for name in ("exaone4", "glm4_moe")},
    **{name: {"first_k_dense_replace": 1} for name in ("dots1", "deepseek_v2", "mistral4")},
}


def _make_falcon_h1():
    sizes = {"mamba_d_ssm": 64, "mamba_n_heads": 2, "mamba_d_head": 32, "mamba_d_state": 32, "head_dim": 16}
    return tf.FalconH1Config(**_DECODER, **sizes)


def _make_base(model_type, tied, folder):
    config = tiny_config(model_type, tied) if model_type != "falcon_h1" else _make_falcon_h1()
    text = config.get_text_config()
    text.update(_SIZES.get(model_type, {}))
    for field, value in text.to_dict().items():  # A multiplier of 1 would hide one that is folded in.
        if re.search(r"(?<!ffn_dim_)multipliers?$", field) and isinstance(value, (float, list, tuple)):
            setattr(text, field, 0.7 if isinstance(value, float) else [0.7] * len(value))
    torch.manual_seed(0)
    model = getattr(tf, class_name_of(model_type))._from_config(config, dtype=torch.float32)
    disturb((one for one in model.parameters() if one.is_floating_point()), 0.1)
    model.save_pretrained(folder)
    values = read_json(folder / "config.json")
    inner = values.get("text_config", values)
    older = _OLDER_VALUES | {
        f: v for f, v in (inner.get("rope_parameters") or {}).items() if type(v) is float
    }
    for field, name in _OLDER_NAMES.items():
        with contextlib.suppress(Exception):
            older[field] = getattr(text, name)
    inner |= older | inner | _IN_FILE.get(model_type, {})
    values.setdefault("vocab_size", inner.get("vocab_size"))
    (folder / "config.json").write_text(json.dumps(values))
    return model.eval()


def _list_groups(model):
    """Linear layers, experts and tables. Each group has lists of names that differ only in numbers."""
    tables, groups = (model.get_input_embeddings(), model.get_output_embeddings()), [{}, {}, {}]
    inside = {id(module) for module in model.get_decoder().modules()}
    for name, module in model.named_modules():
        if module in tables:
            groups[2][name] = [name]
        elif id(module) in inside and isinstance(module, (torch.nn.Linear, tf.pytorch_utils.Conv1D)):
            groups[0].setdefault(re.sub(r"\.\d+\.", ".", name), []).append(name)
        elif name.endswith(".experts"):
            own = [f"{name}.{last}" for last, one in module.named_parameters() if one.ndim == 3]
            groups[1].setdefault("experts", []).extend(own)
    return [[names for names in group.values() if names] for group in groups]


def _is_same(found, expected):
    theirs = {}
    for file in found.glob("*.safetensors"):
        theirs |= load_file(file)
    ours = load_file(expected / "model.safetensors")
    return ours.keys() == theirs.keys() and all(torch.allclose(ours[k], theirs[k], atol=1e-4) for k in ours)


def _is_merged(ask, base, folder):
    """Whether mlx-lm computes the same with the adapter and with the merged model."""
    found = torch.tensor(ask("logits", base, TOKENS, folder / "mlx"))
    expected, plain = (torch.tensor(ask("logits", one, TOKENS)) for one in (folder / "merged", base))
    return (found - expected).norm() < (plain - expected).norm() / 500


def _judge_own(ask, base, key, folder):
    """The same for an adapter that mlx-lm makes, which may have names that no conversion gives."""
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(Refused, adapterctl.AdapterctlError):
        ask("train", base, [key], folder / "mlx")
        adapterctl.merge(folder / "mlx", base=base, output=folder / "merged", **_UNPROVEN)
        if _is_merged(ask, base, folder):
            return set(map(mlx.generalise, load_file(folder / "mlx" / mlx.WEIGHTS_NAME)))
    return set()


def _judge(ask, model, base, names, folder):
    """MLX's keys for the modules `names`, if all of them are right."""
    shutil.rmtree(folder, ignore_errors=True)
    is_bare = names[0] in dict(model.named_parameters())
    config = lora(target_modules=[], target_parameters=names) if is_bare else lora(target_modules=names)
    try:
        wrapped = trained(model, config)
        wrapped.save_pretrained(folder / "peft", save_embedding_layers=False)
        adapterctl.remap_keys(folder / "peft", to="mlx", base=base, output=folder / "mlx", **_UNPROVEN)
        wrapped.merge_and_unload().save_pretrained(folder / "merged")
        shutil.copy(base / "config.json", folder / "merged")
        if not _is_merged(ask, base, folder):
            return set()
        adapterctl.merge(folder / "mlx", base=base, output=folder / "ours", **_UNPROVEN)
    except (Refused, adapterctl.AdapterctlError, ValueError):
        return set()
    keys = load_file(folder / "mlx" / mlx.WEIGHTS_NAME)
    return set(map(mlx.generalise, keys)) if _is_same(folder / "ours", folder / "merged") else set()


def _judge_whole(ask, base, folder):
    """The same for a full fine-tune."""
    (folder / "mlx").mkdir(parents=True)
    (folder / "mlx/adapter_config.json").write_text('{"fine_tune_type": "full"}')
    ask("tune", base, folder / "mlx" / mlx.WEIGHTS_NAME)
    with contextlib.suppress(Refused, adapterctl.AdapterctlError):
        adapterctl.merge(folder / "mlx", base=base, output=folder / "merged", **_UNPROVEN)
        return _is_merged(ask, base, folder)
    return False


def find_right_keys(ask, model_type, folder):
    base, right = folder / "base", set()
    try:
        model = _make_base(model_type, False, base)
        ask("load_strictly", base)
    except Refused:  # mlx-lm ties some families, whatever the config says.
        model = _make_base(model_type, True, base)
        try:
            ask("load_strictly", base)
        except Refused:
            model = _make_base(model_type, False, base)
    ask("logits", base, TOKENS)
    for group in filter(None, _list_groups(model)):
        together = _judge(ask, model, base, [name for names in group for name in names], folder / "case")
        right |= together
        for names in group if len(group) > 1 and not together else ():
            right |= _judge(ask, model, base, names, folder / "case")
    for key in ask("list_keys", base):
        right |= set() if key in right else _judge_own(ask, base, key, folder / "case")
    return sorted(right | ({mlx.WHOLE} if _judge_whole(ask, base, folder / "full") else set()))


def main(chosen):
    warnings.simplefilter("ignore")
    tf.logging.set_verbosity(tf.logging.CRITICAL)
    tf.logging.disable_progress_bar()
    stored = read_json(mlx.PROVEN)["families"] if chosen else {}
    with ask_mlx() as ask:
        for model_type in chosen or [name for name in ask("list_types") if name in tf.CONFIG_MAPPING]:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    stored[model_type] = find_right_keys(ask, model_type, Path(folder))
                    print(model_type, *stored[model_type], flush=True)
                except Exception as error:
                    print(
                        model_type,
                        "was not judged:",
                        str(error).strip().rpartition("\n")[2][:150],
                        flush=True,
                    )
        types = json.dumps(ask("list_types"))
        lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(stored.items()) if v)
        mlx.PROVEN.write_text(
            f'{{"mlx-lm": "{ask("version")}", "types": {types},\n"families": {{\n{lines}\n}}}}\n'
        )


if __name__ == "__main__":
    main(sys.argv[1:])
