"""Learn from llama.cpp's converter how it stores each model type, and keep the layouts that merge rightly.

The converter is shown tensors whose values are their own indices. Then "convert, and merge with adapterctl"
must equal "merge with peft, and convert", also with --fuse-qkv and for the adapter in GGUF.
"""

import contextlib
import copy
import importlib
import itertools
import json
import logging
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import peft
import tokenizers
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

import adapterctl
from adapterctl.architectures.language import gguf as ours
from adapterctl.containers.sources import open_checkpoint
from adapterctl.dialects.gguf import _find_rule
from adapterctl.tensors.floats import read_floats
from tests.support.models import disturb
from tests.support.runtimes import find_llama_checkout
from tests.sweep.tiny import VOCABULARY, tiny_config

# Sizes that differ, so that no two arrangements coincide. A type that refuses them gets the next set.
_HEADS = {"num_attention_heads": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
_CHANGES = (
    _HEADS | {"num_key_value_heads": 2},
    _HEADS | {"num_key_value_heads": 4},
    {},
    {"tie_word_embeddings": True},
)
_FIRST = ("llama", "mixtral", "qwen2", "qwen3", "deepseek_v3", "granite", "gemma4_text")


def convert(folder, name, is_fused=False):
    conversion, gguf = map(importlib.import_module, ("conversion", "gguf"))
    own = conversion.get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    path = folder.with_name(name)
    own.no_mtp = own.supports_mtp_export  # transformers does not build those layers.
    with torch.inference_mode():
        model = own(folder, gguf.LlamaFileType.ALL_F32, path, eager=True, fuse_qkv=is_fused)
        if not is_fused:
            model._SHARED_INPUT_MERGES = ()  # As in files from before it began to fuse these.
        model.set_vocab = lambda: None
        model.write()
    return path


def read_tensors(path):
    return {name: read_floats(one).reshape(one.shape) for name, one in open_checkpoint(path).tensors.items()}


def save(model, folder):
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0")
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return folder


def build(model_type, changes):
    values = tiny_config(model_type, tied=False).to_dict()
    values |= {field: size for field, size in changes.items() if field in values}
    values.pop("per_layer_config", None)
    torch.manual_seed(0)
    config = tf.CONFIG_MAPPING[model_type].from_dict(values)
    model = getattr(tf, CLASSES[model_type])._from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.1)
    return model.eval()


def generalise(name):
    return re.sub(r"(?<=\.)\d+(?=\.)", "#", re.sub(r"(?<=\.)\d+(?=\.)", "*", name, count=1), count=1)


def learn(model, folder):
    file = save(model, folder / "probe") / "model.safetensors"
    saved = load_file(file)
    starts = np.cumsum([1, *(tensor.numel() for tensor in saved.values())])
    assert starts[-1] < 1 << 23, "too large for float32 to count"
    # Even values, so that an added 1 does not look like the next index.
    saved = {
        name: (torch.arange(one.numel()) + start).reshape(one.shape).float() * 2
        for (name, one), start in zip(saved.items(), starts, strict=False)
    }
    save_file(saved, file, {"format": "pt"})
    converted, names, holders = (
        open_checkpoint(convert(file.parent, "probe.gguf")),
        list(saved),
        defaultdict(list),
    )
    for stored, tensor in converted.tensors.items():
        values = read_floats(tensor).ravel()
        if (values % 1 == 0).all() and 2 <= values.min() <= values.max() < 2 * starts[-1]:
            for owner in np.unique(np.searchsorted(starts, values // 2, "right") - 1):
                holders[names[owner]].append(stored)
    tried = defaultdict(set)
    for name, stored in holders.items():
        if name.count(".experts.") == 0 or "#" not in generalise(name) or ".experts.0." in name:
            tried[generalise(name), frozenset(map(generalise, stored))].add(
                find_rule(name, stored, saved, converted)
            )
    rules = [rule for (rule, *others) in tried.values() if rule and not others]
    claims = Counter(stored for rule in rules for stored in rule.stored)
    rules = [rule for rule in rules if all(claims[stored] == 1 for stored in rule.stored)]
    for rule in list(rules):  # Many types have biases only if their config asks.
        bias = rule.stored[0].replace(".weight", ".bias")
        is_projection = re.search(r"\.(attn_([qkv]|output)|ffn_(up|gate|down))\.bias", bias)
        if is_projection and rule.kind in ("same", "rotary") and rule.name.endswith(".weight"):
            name = rule.name.replace(".weight", ".bias")
            rules += [] if name in map(generalise, saved) else [ours.Rule(name, rule.kind, (bias,))]
    assert any(rule.stored == (ours.EMBEDDING,) for rule in rules), "the embedding is not understood"
    header = converted.header
    has_sections = f"{header.architecture}.rope.dimension_sections" in header.entries
    return ours.Layout(
        model.config.model_type, type(model).__name__, header.architecture, has_sections, sorted(rules)
    )


def find_rule(name, stored, saved, converted):
    layers = [re.search(r"\.(\d+)\.|$", one)[1] for one in (name, *stored)]
    if len(stored) > 2 or len(set(layers)) > 1:
        return None
    sizes = ours.read_sizes(converted.header, int(layers[0] or 0))
    kinds = ours.KINDS[-3:] if len(stored) == 2 else ours.KINDS[:-3]
    kinds = ["one_row"] if saved[name].shape[:-1] == (1,) and len(stored) == 1 else kinds
    for kind, order in itertools.product(kinds, itertools.permutations(stored)):
        rule = ours.Rule(generalise(name), kind, tuple(map(generalise, order)))
        with contextlib.suppress(ValueError, IndexError):
            _, origin = next(rule.locate([ours.Origin(one, converted.tensors[one]) for one in order], sizes))
            is_same = np.array_equal(read_floats(origin.view).reshape(origin.view.shape), saved[name])
            if is_same and ("#" in rule.name) == (kind == "experts"):
                return rule
    return None


def judge(model, layout, folder):
    """Raises unless the merges agree. Returns what the layout does not reach, such as a linear layer."""
    base = save(model, folder / "base")
    known, everything = (
        {rule.name for rule in layout.rules},
        set(map(generalise, load_file(base / "model.safetensors"))),
    )
    linear = [n for n, one in model.named_modules() if isinstance(one, torch.nn.Linear) and n != "lm_head"]
    missed = [name for name in linear if generalise(f"{name}.weight") in everything - known]
    stacks = [n for n, one in model.named_parameters() if one.ndim == 3 and ".experts." in n]
    reaches_experts = any(rule.kind == "experts" for rule in layout.rules) or known.issuperset(
        map(generalise, stacks)
    )
    targets = {"target_modules": [name for name in linear if name not in missed]}
    # peft refuses two layers of Mamba by their names.
    if re.search("mamba|falcon_h1|nemotron_h", layout.model_type):
        targets["target_modules"] = [n for n in targets["target_modules"] if not n.endswith("out_proj")]
    experts = {"target_parameters": stacks} if stacks and reaches_experts else {}
    config = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **targets, **experts)
    wrapped = peft.get_peft_model(copy.deepcopy(model), config)
    wrapped.save_pretrained(folder / "adapter", save_embedding_layers=False)
    merged = save(wrapped.merge_and_unload(), folder / "merged")
    for is_fused in (True, False):
        converted = convert(base, "base.gguf", is_fused)
        expected = read_tensors(convert(merged, "merged.gguf", is_fused))
        assert_merges(folder / "adapter", converted, expected)
    audited = adapterctl.check(folder / "adapter", base=base, merged=folder / "merged.gguf")
    failures = [
        f"the audit ({one.code} {one.details[:2]})" for one in audited.findings if one.severity == "error"
    ]
    if names := [f"*{name}.*" for name in targets["target_modules"] if _find_rule(name, layout)]:
        file = folder / "adapter.gguf"
        adapterctl.remap_keys(folder / "adapter", base=base, output=file, include=names)
        factors, before = read_tensors(file), read_tensors(converted)
        for name, values in before.items():
            if f"{name}.lora_a" in factors:
                product = 1.5 * factors[f"{name}.lora_b"] @ factors[f"{name}.lora_a"]
                np.testing.assert_allclose(values + product, expected[name], atol=1e-5, err_msg=name)
            else:
                expected[name] = values
        assert_merges(file, converted, expected)
    return failures + sorted(
        {name.rpartition(".")[2] for name in missed} | ({"experts"} if stacks and not experts else set())
    )


def assert_merges(adapter, base, expected):
    adapterctl.merge(adapter, base=base, output=base.with_name("ours.gguf"), force=True)
    found = read_tensors(base.with_name("ours.gguf"))
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-5, err_msg=name)


def sweep(model_type, layouts):
    """Put the type's layout in `layouts`, which the product reads, if it is right. Returns a verdict."""
    failure = None
    for changes in _CHANGES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                model = build(model_type, changes)
                layout = learn(model, Path(folder))
            except Exception as error:
                failure = failure or error
                continue
            others = dict(layouts)
            layouts.clear()
            layouts[model_type] = layout
            try:
                missed = judge(model, layout, Path(folder))
                others[model_type] = layout
                return f"right as {layout.architecture}" + f", without {' '.join(missed)}" * bool(missed)
            except Exception as error:
                others.pop(model_type, None)
                failure = error
                if not isinstance(error, adapterctl.AdapterctlError):  # A refusal may be one of these sizes.
                    return f"WRONG: {' '.join(repr(error).split()):.300}"
            finally:
                layouts.clear()
                layouts.update(others)
    return f"left out: {failure!r:.200}"


def store(layouts):
    """A file does not say its model type, so types of one architecture must agree on each tensor."""
    kinds = defaultdict(set)
    for one in layouts.values():
        for rule in one.rules:
            kinds[one.architecture, one.has_sections, rule.name].add((rule.kind, tuple(rule.stored)))
    lines = []
    for one in sorted(layouts.values(), key=lambda one: (one.model_type not in _FIRST, one.model_type)):
        agreed = [
            r
            for r in one.rules
            if len({k for k, _ in kinds[one.architecture, one.has_sections, r.name]}) == 1
        ]
        lines.append(json.dumps(one._replace(rules=agreed)._asdict(), separators=(",", ":")) + "\n")
    ours.LAYOUTS.write_text("".join(lines))


def verify(model_type):
    """Hold the stored layouts, all together, against other kinds of adapter."""
    model = build(model_type, _CHANGES["deepseek" in model_type])
    layers = [name for name, one in model.named_modules() if isinstance(one, torch.nn.Linear)][:-1]
    layers = [name for name in layers if ".layers." in name and "altup" not in name]
    plain = [name for name in layers if not name.endswith("kv_b_proj")]
    by_rows = [name for name in plain if not name.endswith("out_proj")]
    configs = (
        peft.LoraConfig(r=2, init_lora_weights=False, target_modules=layers),
        peft.LoraConfig(r=2, init_lora_weights=False, target_modules=plain, use_dora=True),
        peft.LoraConfig(r=2, init_lora_weights=False, target_modules=layers[:1], modules_to_save=layers[1:]),
        peft.LoHaConfig(r=2, init_weights=False, target_modules=by_rows),
    )
    for config in configs:
        with tempfile.TemporaryDirectory() as name:
            folder, wrapped = Path(name), peft.get_peft_model(copy.deepcopy(model), config)
            disturb([one for one in wrapped.parameters() if one.requires_grad], 0.05)
            wrapped.save_pretrained(folder / "adapter", save_embedding_layers=False)
            if config is configs[0] and model_type.endswith("_text"):  # As if trained with its towers.
                file = folder / "adapter/adapter_model.safetensors"
                renamed = {
                    k.replace(".layers.", ".language_model.layers."): v for k, v in load_file(file).items()
                }
                save_file(renamed, file)
            expected = read_tensors(
                convert(save(wrapped.merge_and_unload(), folder / "merged"), "m.gguf", True)
            )
            assert_merges(folder / "adapter", convert(save(model, folder / "base"), "b.gguf", True), expected)


def import_converter():
    """It needs the gguf package of its own checkout, so nothing may have imported another."""
    checkout = find_llama_checkout()
    sys.path[:0] = [str(checkout), str(checkout / "gguf-py")]
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    return importlib.import_module("conversion")


def main(types):
    conversion, layouts = import_converter(), ours.list_layouts()
    for model_type in types or [name for name, own in CLASSES.items() if own in conversion.TEXT_MODEL_MAP]:
        print(f"{model_type}: {sweep(model_type, layouts)}", flush=True)
        store(layouts)


if __name__ == "__main__":
    main(sys.argv[1:])
