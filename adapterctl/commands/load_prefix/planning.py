"""The three layouts that `load-prefix` writes."""

from __future__ import annotations

from dataclasses import replace

from adapterctl.adapters.adapter import AUTO_CLASSES
from adapterctl.architectures.part import Part
from adapterctl.commands.load_prefix.inputs import PAIRED_BASE, PrefixInputs
from adapterctl.commands.load_prefix.options import LoadPrefixOptions
from adapterctl.commands.load_prefix.report import LoadPrefixReport
from adapterctl.dialects import chatglm
from adapterctl.dialects.chatglm import Prefix
from adapterctl.dialects.peft import prompts as peft_prompts
from adapterctl.dialects.peft.prompts import Prompt
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.errors.findings import note, warn
from adapterctl.execution.destination import Destination
from adapterctl.plan.layouts import copy_weights, write_model
from adapterctl.plan.plan import Plan
from adapterctl.plan.side_files import carry_adapters, leave_out_adapter
from adapterctl.plan.steps import Step, copy_step
from adapterctl.storage.text import read_text
from adapterctl.tensors.dtypes import F32
from adapterctl.text import counted


def plan_output(
    inputs: PrefixInputs, options: LoadPrefixOptions, shard_size: int | None, destination: Destination
) -> tuple[Plan, LoadPrefixReport]:
    plan = Plan([inputs.checkpoint, inputs.base.checkpoint])
    if options.to == "peft":
        report = _add_adapter(plan, inputs, destination)
    elif isinstance(inputs.learned, Prefix) or (options.to and chatglm.is_chatglm(inputs.base.config)):
        report = _add_chatglm(plan, inputs, options.fold_projection, shard_size, destination)
    else:
        report = _add_pair(plan, inputs, shard_size, destination)
    warn(
        Code.PROMPT_METHOD,
        "a prefix is not part of the weights: runtimes other than the loader shown here, such as vLLM "
        "and llama.cpp, may ignore it and give the base's outputs",
    )
    return plan, report


def _add_chatglm(
    plan: Plan, inputs: PrefixInputs, fold: bool, shard_size: int | None, destination: Destination
) -> LoadPrefixReport:
    base, prefix = inputs.base, _convert_to_prefix(inputs.learned)
    report = LoadPrefixReport(layout="model")
    if fold and prefix.projection:
        prefix, report.folded = prefix.folded(), True
    kept = {name: tensor for name, tensor in base.tensors.items() if chatglm.encoder_name(name) is None}
    if len(kept) < len(base.tensors):
        note(Code.CONFIG_UPDATED, f"{base.label} has a prefix of its own, which this one replaces")
    steps = [copy_step(f"{chatglm.ENCODER}.{name}", tensor, F32) for name, tensor in prefix.tensors.items()]
    _add_base(
        plan, replace(base, tensors=kept, config=base.config | prefix.config_fields()), steps, shard_size, ""
    )
    if inputs.checkpoint.folder is not base.checkpoint.folder:
        leave_out_adapter(plan, inputs.checkpoint, "ChatGLM's loaders use the base's")
    for name, value in prefix.config_fields().items():
        if base.config.get(name) not in (None, value):
            note(Code.CONFIG_UPDATED, f"{name} is corrected from {base.config[name]} to {value}".lower())
    folder = base.checkpoint.folder
    code = [name for name in plan.carried if name.startswith("modeling") and name.endswith(".py")]
    if folder and code and not any("prefix_encoder" in read_text(folder.file(name)) for name in code):
        warn(
            Code.RUNTIME_IGNORES,
            f"{code[0]} of {base.label} has no prefix encoder and would ignore the prefix; "
            "use the revision of the base that it was trained on",
        )
    report.copied = len(kept)
    report.load_with = [
        "from transformers import AutoModel",
        f"model = AutoModel.from_pretrained({destination.label!r}, trust_remote_code=True)",
    ]
    return report


def _convert_to_prefix(learned: Prefix | Prompt) -> Prefix:
    if isinstance(learned, Prefix):
        return learned
    if not learned.fills_cache or len(learned.tensors) > 1:
        raise UnsupportedError(
            f"{learned.label} is {learned.method} with {counted(len(learned.tensors), 'tensor')}, and "
            "ChatGLM's prefix encoder holds only keys and values",
            code=Code.LOSSY_CONVERSION,
            hint="Leave out --to, to write the base and the adapter side by side.",
        )
    return Prefix(learned.label, {chatglm.TABLE: learned.table})


def _add_adapter(plan: Plan, inputs: PrefixInputs, destination: Destination) -> LoadPrefixReport:
    base, learned = inputs.base, inputs.learned
    report = LoadPrefixReport(layout="adapter")
    if isinstance(learned, Prefix):
        report.folded = learned.projection
        learned = peft_prompts.as_prompt(learned, chatglm.cache_shape(base.config, base.label))
        warn(
            Code.RUNTIME_REFUSES,
            "peft passes keys and values with the batch first, and ChatGLM's own code expects the tokens "
            "first; use this adapter with a port of the model that takes transformers' cache",
        )
    plan.add_adapter(learned.spelled(base.label))
    carry_adapters(plan, [inputs.checkpoint])
    report.load_with = _write_peft_lines(learned, base, base.label, destination.label)
    return report


def _add_pair(
    plan: Plan, inputs: PrefixInputs, shard_size: int | None, destination: Destination
) -> LoadPrefixReport:
    """In one folder, transformers would take the adapter for its own, and it has no prompt methods."""
    prompt = inputs.learned
    assert isinstance(prompt, Prompt)
    _add_base(plan, inputs.base, [], shard_size, "base/")
    # No path of this machine goes into the config, so that the folder can be moved.
    folder = inputs.base.checkpoint.folder
    is_hub_id = folder and folder.repository == inputs.base.label and folder.revision in (None, "main")
    plan.add_adapter(prompt.spelled(inputs.base.label if is_hub_id else PAIRED_BASE), folder="adapter/")
    carry_adapters(plan, [inputs.checkpoint], "adapter/")
    root = destination.label.rstrip("/")
    lines = _write_peft_lines(prompt, inputs.base, f"{root}/base", f"{root}/adapter")
    return LoadPrefixReport(layout="base and adapter", copied=len(inputs.base.tensors), load_with=lines)


def _add_base(plan: Plan, base: Part, added: list[Step], shard_size: int | None, folder: str) -> None:
    if not base.tensors:
        raise InputError(
            f"{base.label} holds no weight file",
            code=Code.NO_WEIGHTS,
            hint="Pass the whole model with --base, or write only an adapter with --to peft.",
        )
    steps = [*copy_weights(base.tensors, None), *added]
    write_model(plan, base.checkpoint, steps, base.config, max_shard_size=shard_size, folder=folder)


def _write_peft_lines(prompt: Prompt, base: Part, base_path: str, adapter_path: str) -> list[str]:
    model_class = AUTO_CLASSES.get(prompt.config.get("task_type") or "", "AutoModel")
    trust = ", trust_remote_code=True" if "auto_map" in base.config else ""
    return [
        "from peft import PeftModel",
        f"from transformers import {model_class}",
        f"base = {model_class}.from_pretrained({base_path!r}{trust})",
        f"model = PeftModel.from_pretrained(base, {adapter_path!r})",
    ]
