"""One model type, adapted in one way: what `merge`, `check` and `remap-keys --base` make of it.

The oracle is peft's own merge of the reloaded adapter, and the loader is transformers.
"""

import copy
import inspect
import random
import re
from collections import Counter
from typing import NamedTuple

import bitsandbytes as bnb
import peft
import torch
import transformers as tf
from transformers.integrations import replace_with_bnb_linear
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer

import adapterctl
from tests.support.files import read_json
from tests.support.models import disturb
from tests.sweep.tiny import tiny_model

WAYS = ("linear", "tied", "untied", "experts", "classifier", "subset", "subset-tables", "nf4", "fp8")
FAULTS = ("wrong", "refused", "false alarm")
_HEAD = re.compile(r"(^|[._])head\.|classifier|score|qa_outputs|^(timm_model\.)?fc\.")
"""adapterctl leaves heads in floating point."""


class Verdict(NamedTuple):
    outcome: str
    """`right`, one of FAULTS, or why the type was not judged in this way."""
    cause: str = ""


class Case(NamedTuple):
    base: object
    adapter: object
    load: object
    """Opens a folder as the class that was trained."""
    live: object
    expected: object


class NotApplicable(Exception):
    pass


def judge(model_type, folder, ways=WAYS):
    verdicts, cases = {}, {}
    for way in ways:
        source = "linear" if way in ("nf4", "fp8") else way
        try:
            if source not in cases:
                cases[source] = _make_case(model_type, source, folder)
        except NotApplicable:
            cases[source] = Verdict("no such layers")
        except Exception as error:
            cases[source] = Verdict("not built or reloaded", _brief(error))
        case = cases[source]
        verdicts[way] = case if isinstance(case, Verdict) else _judge_case(case, way, folder / f"{way}-out")
    return verdicts


def _make_case(model_type, way, folder):
    tied = {"tied": True, "untied": False}.get(way)
    if (
        way == "classifier"
        and model_type not in tf.models.auto.modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    ):
        raise NotApplicable
    base, adapter = folder / f"base-{tied}", folder / way
    if not base.exists():
        tiny_model(model_type, tied).save_pretrained(base)
    model_class, settings = getattr(tf, read_json(base / "config.json")["architectures"][0]), {}
    if way == "classifier":
        model_class, settings = tf.AutoModelForSequenceClassification, {"num_labels": 3}
    model, info = model_class.from_pretrained(base, output_loading_info=True, **settings)
    config = _config(model, way)
    if way == "classifier":  # Whatever starts at random must be trained and saved.
        prefix = f"{model.base_model_prefix}."
        config.modules_to_save = sorted(
            {key.removeprefix(prefix).partition(".")[0] for key in info["missing_keys"]}
        )
    trained = peft.get_peft_model(model, config)
    disturb(parameter for parameter in trained.parameters() if parameter.requires_grad)
    trained.save_pretrained(adapter, save_embedding_layers=tied is not None or way == "subset-tables")

    def load(path=base):
        return model_class.from_pretrained(path, **settings)

    live = peft.PeftModel.from_pretrained(load(), adapter).eval()
    _assert_same_weights(live.state_dict(), trained.state_dict())
    for module in trained.modules():  # peft would add the updates of tied layers to their one weight.
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(parameter.detach().clone(), requires_grad=False))
    return Case(base, adapter, load, live, trained.merge_and_unload().eval())


def _config(model, way):
    modules = dict(model.named_modules())
    if way == "experts":
        names = [
            name for name, tensor in model.named_parameters() if tensor.dim() == 3 and "experts." in name
        ]
        targets = sorted({".".join(name.split(".")[-2:]) for name in names if "bias" not in name})
        settings = {"target_modules": [], "target_parameters": targets}
    elif way in ("tied", "untied"):
        tables = _tables(model)
        if len(tables) < 2 or (tables[0].weight is tables[1].weight) != (way == "tied"):
            raise NotApplicable
        targets = [name for name, module in modules.items() if module in tables]
        settings = {"target_modules": "|".join(targets)}
    elif way.startswith("subset"):
        targets = _draw_layers(model, random.Random(f"{model.config.model_type} {way}"))
        settings = {"target_modules": "|".join(map(re.escape, targets))}
    else:
        targets = [module for module in modules.values() if isinstance(module, (torch.nn.Linear, Conv1D))]
        settings = {"target_modules": "all-linear", "task_type": "SEQ_CLS" if way == "classifier" else None}
        settings["exclude_modules"] = _list_untrainable(model) or None
    if not targets:
        raise NotApplicable
    return peft.LoraConfig(r=2, lora_alpha=6, **settings)


def _list_untrainable(model):
    """The layers that the model never calls, and those that peft refuses in a Mamba model."""
    modules = dict(model.named_modules())
    names = [
        f"{name}.out_proj" for name, one in modules.items() if isinstance(one, torch.nn.MultiheadAttention)
    ]
    if any(name.endswith("A_log") for name in model.state_dict()):
        names += [name for name in modules if name.endswith((".out_proj", ".conv1d", ".dt_proj"))]
    return names


def _draw_layers(model, draws):
    """Some of the layers that share a weight, and some of the other linear layers."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) or isinstance(module, torch.nn.Embedding)
    }
    uses = Counter(id(module.weight) for module in layers.values())
    tied = [name for name, module in layers.items() if uses[id(module.weight)] > 1]
    untrainable = _list_untrainable(model)
    others = [
        name
        for name, module in layers.items()
        if name not in (*tied, *untrainable) and not isinstance(module, torch.nn.Embedding)
    ]
    return [
        name
        for names in (tied, others)
        if names
        for name in draws.sample(names, draws.randint(1, len(names)))
    ]


def _tables(model):
    try:
        tables = model.get_input_embeddings(), model.get_output_embeddings()
    except (NotImplementedError, AttributeError):
        return []
    return [table for table in tables if isinstance(table, (torch.nn.Embedding, torch.nn.Linear))]


def _judge_case(case, way, output):
    try:
        if way in ("nf4", "fp8"):
            return _judge_quantized(case, way, output)
        adapterctl.merge(case.adapter, base=case.base, output=output)
        merged = _load_strictly(output, case, is_same_class=way != "classifier")
        _assert_same_weights(merged.state_dict(), case.expected.state_dict())
        _assert_same_outputs(merged, case)
        adapterctl.remap_keys(case.adapter, base=case.base, output=output / "remapped")
        remapped = peft.PeftModel.from_pretrained(case.load(), output / "remapped")
        _assert_same_weights(remapped.state_dict(), case.live.state_dict())
        report = adapterctl.check(case.adapter, base=case.base, merged=output)
    except adapterctl.AdapterctlError as error:
        return Verdict("refused", f"{error.message} {error.details[:2]}")
    except Exception as error:
        return Verdict("wrong", _brief(error))
    errors = [f"{f.code}: {f.details[:2]}" for f in report.findings if f.severity == "error"]
    return Verdict("false alarm", "; ".join(errors)) if errors else Verdict("right")


def _load_strictly(folder, case, is_same_class=True):
    """As the class that its config names. A new class may leave the base's old head unused."""
    config, settings = read_json(folder / "config.json"), {}
    if config.get("quantization_config", {}).get("quant_method") == "compressed-tensors":
        settings["quantization_config"] = tf.CompressedTensorsConfig(dequantize=True)
    name = config["architectures"][0]
    assert name == type(case.expected).__name__, f"the config names {name}"
    model, info = getattr(tf, name).from_pretrained(folder, output_loading_info=True, **settings)
    faults = [*info["missing_keys"], *info["mismatched_keys"]]
    if is_same_class and info["unexpected_keys"]:
        own = type(model).from_pretrained(case.base, output_loading_info=True)[1]
        faults += set(info["unexpected_keys"]) - set(own["unexpected_keys"])
    assert not faults, f"keys do not load: {sorted(faults)[:3]}"
    return model.eval()


def _assert_same_weights(found, expected):
    assert found.keys() == expected.keys(), f"other names: {sorted(found.keys() ^ expected.keys())[:3]}"
    for name, tensor in expected.items():
        if ".original_module." not in name:  # A head that the base lacks starts at random.
            assert found[name].shape == tensor.shape, f"{name} has another shape"
            assert torch.allclose(found[name], tensor, 1e-4, 1e-5, equal_nan=True), f"{name} differs"


def _assert_same_outputs(merged, case):
    """Equal weights leave the config to be wrong. Many tiny models cannot run on token ids alone."""
    accepted = inspect.signature(merged.forward).parameters
    inputs = {
        name: torch.arange(3, 9)[None] for name in ("input_ids", "decoder_input_ids") if name in accepted
    }
    try:
        with torch.no_grad():
            expected = case.expected(**inputs)[0]
            assert torch.equal(expected, case.expected(**inputs)[0])
    except Exception:
        return
    with torch.no_grad():
        found = merged(**inputs)[0]
        # peft's merge unties the config, which rescales some models; its live layers are bypassed in others.
        references = (model(**inputs)[0] for model in (case.expected, case.live))
        assert any(torch.allclose(found, one, 1e-2, 1e-3) for one in references), "the outputs differ"


def _judge_quantized(case, way, output):
    outline = copy.deepcopy(case.expected)
    skipped = HfQuantizer.get_modules_to_not_convert(
        case.load(), None, list(outline._keep_in_fp32_modules or ())
    )
    before = dict(outline.named_modules())
    try:
        if way == "fp8":
            replace_with_fp8_linear(outline, skipped, tf.FineGrainedFP8Config())
        else:
            replace_with_bnb_linear(outline, skipped, tf.BitsAndBytesConfig(load_in_4bit=True))
    except Exception as error:  # transformers cannot quantize it either.
        return Verdict("not built or reloaded", _brief(error))
    quantizable = {name for name, module in outline.named_modules() if before.get(name) is not module}
    if all(_HEAD.search(f"{name}.") for name in quantizable):
        return Verdict("no such layers")
    report = adapterctl.merge(case.adapter, base=case.base, output=output, quantize=way)
    is_partial = any("left in floating point" in note for note in report.notes)
    try:
        model = _load_strictly(output, case)
    except ValueError as error:
        # transformers stumbles over the family's own conversions, before it reads any file.
        if "you can only have one to many" in str(error):
            return Verdict("not built or reloaded", _brief(error))
        raise
    found = model.state_dict()
    for name, module in model.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            weight = bnb.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
            found[f"{name}.weight"] = weight.T if isinstance(before.get(name), Conv1D) else weight
    for name, module in model.named_modules():
        if type(module).__name__ == "SequentialLlama4TextExperts":  # It was fused in the base.
            quantizable.add(name)
            for fused, roles in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
                experts = [
                    [found[f"{name}.{n}.{role}_proj.weight"] for role in roles] for n in range(len(module))
                ]
                found[f"{name}.{fused}"] = torch.stack([torch.cat(expert).T for expert in experts])
    for name, expected in case.expected.state_dict().items():
        if expected.is_floating_point() and expected.isfinite().all():
            error = (found[name].float() - expected).norm() / (expected.norm() + 1e-9)
            allowed = 0.16 if name.rpartition(".")[0] in quantizable else 1e-4
            assert error <= allowed, f"{name} is off by {error:.2g} of its size"
            is_weight = name.removesuffix(".weight") in quantizable and not _HEAD.search(name)
            assert error > 1e-4 or is_partial or not is_weight or expected.numel() < 2, (
                f"{name} is not quantized"
            )
    return Verdict("right")


def _brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
