"""`make describe`: stores what the installed transformers says of each model type. Arguments name some."""

import importlib
import json
import sys
from pathlib import Path

import transformers as tf

from adapterctl.architectures.language import introspection
from tests.sweep.tiny import class_name_of, tiny_config

FILE = Path(introspection.__file__).with_name("families.jsonl")


def describe_type(model_type):
    """None where neither its default config nor a tiny one builds any class."""
    for make in (tf.CONFIG_MAPPING[model_type], lambda: tiny_config(model_type)):
        try:
            config = make()
            others = _classes_with_heads(config, getattr(tf, class_name_of(model_type)))
        except Exception:
            continue
        tasks, classes = introspection.list_tasks(config), {}
        for name in dict.fromkeys((tasks.get("AutoModel"), *tasks.values(), *others)):
            try:
                classes[name] = introspection.describe_class(config, name, is_exact=False)
            except Exception:
                continue
        if class_name_of(model_type) in classes:
            return {"parts": _list_parts(config), "tasks": tasks, **_without_repeats(classes)}
    return None


def _classes_with_heads(config, known):
    module = importlib.import_module(known.__module__)
    own = {type(part) for part in introspection.list_configs(config)}
    names = (name for name in module.__all__ if "PreTrainedModel" not in name)
    return [
        name
        for name in names
        if (found := getattr(getattr(module, name), "config_class", None)) is type(config)
        or (found in own and "For" in name)
    ]


def _list_parts(config, path=""):
    """The parts that may be of any type, with the type that this config gives them."""
    parts = {}
    for name, value in vars(config).items():
        if isinstance(value, tf.PreTrainedConfig):
            if config.sub_configs.get(name) in (tf.AutoConfig, tf.PreTrainedConfig, None):
                parts[path + name] = value.model_type
            parts |= _list_parts(value, f"{path}{name}.")
    return parts


def _without_repeats(classes):
    """A type's classes share most of their layers and rules."""
    rules = []
    for entry in classes.values():
        for rule in entry.get("rules", ()):
            rules += [] if rule in rules else [rule]
        if "rules" in entry:
            entry["rules"] = [rules.index(rule) for rule in entry["rules"]]
    first = next(iter(classes))
    for name, entry in classes.items():
        if name != first:
            _refer_to(entry, classes[first]["layers"])
    return {"rules": rules, "classes": classes}


def _refer_to(entry, first):
    """The first class is usually the bare backbone, which the others hold under their prefix."""
    prefix = f"{entry.get('prefix')}."
    inner = {(kind, (prefix + name).rstrip(".")) for kind, names in first.items() for name in names}
    own = {(kind, name) for kind, names in entry["layers"].items() for name in names}
    if len(inner - own) < len(inner & own):
        entry["backbone_lacks"] = sorted(name for _, name in inner - own)
        layers = {k: [n for n in names if (k, n) not in inner] for k, names in entry["layers"].items()}
        entry["layers"] = {kind: names for kind, names in layers.items() if names}


if __name__ == "__main__":
    tf.logging.set_verbosity(tf.logging.CRITICAL)
    lines = FILE.read_text().splitlines() if sys.argv[1:] else []
    entries = {key: entry for line in lines for key, entry in json.loads(line).items()}
    for model_type in sys.argv[1:] or filter(class_name_of, tf.CONFIG_MAPPING.keys()):
        if entry := describe_type(model_type):
            entries[model_type] = entry
        else:
            print(f"{model_type} is left to be described when it is met", flush=True)
    entries["*"] = {"transformers": tf.__version__, "rules": introspection.describe_common_rules()}
    lines = (json.dumps({key: entries[key]}, separators=(",", ":")) for key in sorted(entries))
    FILE.write_text("".join(f"{line}\n" for line in lines))
