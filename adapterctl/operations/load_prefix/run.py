"""`load-prefix`: put a learned prefix together with its base."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from adapterctl.adapters.selection import Selection
from adapterctl.adapters.tasks import AUTO_CLASSES
from adapterctl.architectures.base import CONFIG_NAME, Base
from adapterctl.compute.devices import check_device
from adapterctl.containers.opening import Source
from adapterctl.dialects import chatglm
from adapterctl.dialects.chatglm import Prefix
from adapterctl.dialects.peft import prompts as peft_prompts
from adapterctl.dialects.peft.prompts import Prompt
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError, counted
from adapterctl.execution.destination import Destination
from adapterctl.operations.command import operation
from adapterctl.operations.inputs import Names, chosen, read_options
from adapterctl.operations.load_prefix.inputs import PrefixInputs, open_inputs
from adapterctl.operations.report import WriteReport
from adapterctl.operations.writing import write
from adapterctl.plan.carrying import carry_adapters, carry_model, leave_out_adapter
from adapterctl.plan.plan import Plan, parse_size
from adapterctl.plan.steps import Step, copy_step
from adapterctl.storage.text import json_bytes, read_text
from adapterctl.tensors.dtypes import F32


@dataclass(kw_only=True)
class LoadPrefixReport(WriteReport):
    dialect: str
    """The input's: `chatglm` or `peft`."""
    method: str
    """As peft's `peft_type`."""
    base: str
    base_from_config: bool
    length: int
    """Virtual tokens: `pre_seq_len`, or `num_virtual_tokens`."""
    width: int
    """The values that each of them gives the model."""
    projection: bool = False
    """Whether the input holds an MLP that makes those values."""
    folded: bool = False
    """Whether the output holds the MLP's result in its place."""
    layout: str | None = None
    """The output's: `model`, `adapter`, or `base and adapter`."""
    copied: int = 0
    """Tensors of the base."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Each input tensor that played no part, with the reason."""
    load_with: list[str] = field(default_factory=list)
    """Lines of Python that load the output."""
    generation: str | None = None
    """What the model wrote after `prompt`."""


@operation
def load_prefix(
    checkpoint: Source,
    *,
    output: Source | None = None,
    base: Source | None = None,
    to: str | None = None,
    fold_projection: bool = False,
    prompt: str | None = None,
    max_new_tokens: int = 32,
    trust_remote_code: bool = False,
    revision: str | None = None,
    adapter_name: str | None = None,
    config: Source | None = None,
    include: Names = (),
    exclude: Names = (),
    max_shard_size: str | int | None = None,
    device: str = "cpu",
    jobs: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    distributed: bool = False,
) -> LoadPrefixReport:
    """Check a prefix against `base`; write both to `output`, or generate from `prompt`, or both."""
    if output is None and prompt is None:
        raise UsageError(
            "there is nothing to do", hint="Name an output with -o, or try it with --prompt TEXT."
        )
    if prompt == "" or max_new_tokens < 1:
        raise UsageError("--prompt needs some text, and --max-new-tokens a number from 1 up")
    check_device(device)
    to = to and chosen("--to", to, ("model", "peft"))
    destination = None if output is None else Destination(output, force, dry_run, jobs, "cpu", distributed)
    shard_size = parse_size(max_shard_size)
    options = read_options(adapter_name, config=config)
    inputs = open_inputs(checkpoint, base, options, revision, Selection(include, exclude))
    report = _described(inputs)
    if not dry_run:
        _require_finite(inputs.learned)

    plan = Plan([inputs.checkpoint, inputs.base.checkpoint])
    if destination:
        if to == "peft":
            _add_adapter(plan, inputs, destination, report)
        elif isinstance(inputs.learned, Prefix) or (to and chatglm.is_chatglm(inputs.base.config)):
            _add_chatglm(plan, inputs, fold_projection, shard_size, destination, report)
        else:
            _add_pair(plan, inputs, shard_size, destination, report)
        report.warnings.append(
            "a prefix is not part of the weights: runtimes other than the loader shown here, such as vLLM "
            "and llama.cpp, may ignore it and give the base's outputs"
        )
    if prompt is not None and not dry_run:
        if destination:
            write(plan, replace(destination, dry_run=True), WriteReport())  # Its refusals come first.
        report.generation = _generate(inputs, prompt, max_new_tokens, device, revision, trust_remote_code)
    if destination:
        write(plan, destination, report)
    return report


def _described(inputs: PrefixInputs) -> LoadPrefixReport:
    learned = inputs.learned
    return LoadPrefixReport(
        dialect="chatglm" if isinstance(learned, Prefix) else "peft",
        method="PREFIX_TUNING" if isinstance(learned, Prefix) else learned.method,
        base=inputs.base.label,
        base_from_config=inputs.base_from_config,
        length=learned.length,
        width=learned.width,
        projection=isinstance(learned, Prefix) and learned.projection,
        left_out=inputs.left_out,
        notes=inputs.notes,
        warnings=inputs.warnings,
    )


def _generate(
    inputs: PrefixInputs, prompt: str, limit: int, device: str, revision: str | None, trust_remote_code: bool
) -> str:
    from adapterctl.integrations.generation import generate_with_prefix
    from adapterctl.integrations.loading import Loading

    # A revision belongs to the checkpoint if that is on the Hub.
    loading = Loading(
        revision=revision if inputs.checkpoint.local_paths() else None, trust_remote_code=trust_remote_code
    )
    folder = inputs.base.checkpoint.folder
    base = folder.label if folder else inputs.base.label
    return generate_with_prefix(base, inputs.learned, loading, prompt, limit, device)


def _require_finite(learned: Prefix | Prompt) -> None:
    from adapterctl.compute.statistics import is_finite

    if broken := [name for name, t in learned.tensors.items() if t.dtype.is_float and not is_finite(t)]:
        raise InputError(
            f"{learned.label}: NaN or infinite values in {counted(len(broken), 'tensor')}",
            code=Code.NOT_FINITE,
            details=broken,
            hint="Training diverged before this save. Use an earlier checkpoint.",
        )


def _add_chatglm(
    plan: Plan,
    inputs: PrefixInputs,
    fold: bool,
    shard_size: int | None,
    destination: Destination,
    report: LoadPrefixReport,
) -> None:
    base, prefix = inputs.base, _as_prefix(inputs.learned)
    if fold and prefix.projection:
        prefix, report.folded = prefix.folded(), True
    kept = {name: tensor for name, tensor in base.tensors.items() if chatglm.encoder_name(name) is None}
    if len(kept) < len(base.tensors):
        report.notes.append(f"{base.label} has a prefix of its own, which this one replaces")
    steps = [copy_step(f"{chatglm.ENCODER}.{name}", tensor, F32) for name, tensor in prefix.tensors.items()]
    _add_base(plan, replace(base, tensors=kept), steps, shard_size, "", report)
    if inputs.checkpoint.folder is not base.checkpoint.folder:
        leave_out_adapter(plan, inputs.checkpoint, "ChatGLM's loaders use the base's")
    plan.files[CONFIG_NAME] = json_bytes(base.config | prefix.config_fields())
    report.notes += [
        f"{name} is corrected from {base.config[name]} to {value}".lower()
        for name, value in prefix.config_fields().items()
        if base.config.get(name) not in (None, value)
    ]
    folder = base.checkpoint.folder
    code = [name for name in plan.carried if name.startswith("modeling") and name.endswith(".py")]
    if folder and code and not any("prefix_encoder" in read_text(folder.file(name)) for name in code):
        report.warnings.append(
            f"{code[0]} of {base.label} has no prefix encoder and would ignore the prefix; "
            "use the revision of the base that it was trained on"
        )
    report.layout = "model"
    report.load_with = [
        "from transformers import AutoModel",
        f"model = AutoModel.from_pretrained({destination.label!r}, trust_remote_code=True)",
    ]


def _as_prefix(learned: Prefix | Prompt) -> Prefix:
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


def _add_adapter(
    plan: Plan, inputs: PrefixInputs, destination: Destination, report: LoadPrefixReport
) -> None:
    base, learned = inputs.base, inputs.learned
    if isinstance(learned, Prefix):
        learned = peft_prompts.as_prompt(learned, chatglm.cache_shape(base.config, base.label))
        report.folded = report.projection
        report.warnings.append(
            "peft passes keys and values with the batch first, and ChatGLM's own code expects the tokens "
            "first; use this adapter with a port of the model that takes transformers' cache"
        )
    plan.add_adapter(learned.spelled(base.label))
    carry_adapters(plan, [inputs.checkpoint])
    report.layout, report.load_with = "adapter", _peft_lines(learned, base, base.label, destination.label)


def _add_pair(
    plan: Plan,
    inputs: PrefixInputs,
    shard_size: int | None,
    destination: Destination,
    report: LoadPrefixReport,
) -> None:
    """In one folder, transformers would take the adapter for its own, and it has no prompt methods."""
    prompt = inputs.learned
    assert isinstance(prompt, Prompt)
    _add_base(plan, inputs.base, [], shard_size, "base/", report)
    plan.add_adapter(prompt.spelled(str(destination.path / "base")), folder="adapter/")
    carry_adapters(plan, [inputs.checkpoint], "adapter/")
    root = destination.label.rstrip("/")
    report.layout = "base and adapter"
    report.load_with = _peft_lines(prompt, inputs.base, f"{root}/base", f"{root}/adapter")


def _add_base(
    plan: Plan, base: Base, added: list[Step], shard_size: int | None, folder: str, report: LoadPrefixReport
) -> None:
    if not base.tensors:
        raise InputError(
            f"{base.label} holds no weight file",
            code=Code.NO_WEIGHTS,
            hint="Pass the whole model with --base, or write only an adapter with --to peft.",
        )
    steps = [copy_step(name, tensor) for name, tensor in base.tensors.items()]
    plan.add_model([*steps, *added], like=base.checkpoint, max_shard_size=shard_size, folder=folder)
    carry_model(plan, base.checkpoint, folder)
    if base.config and folder + CONFIG_NAME not in plan.files:
        plan.files[folder + CONFIG_NAME] = json_bytes(base.config)
    report.copied = len(steps)


def _peft_lines(prompt: Prompt, base: Base, base_path: str, adapter_path: str) -> list[str]:
    model_class = AUTO_CLASSES.get(prompt.config.get("task_type") or "", "AutoModel")
    trust = ", trust_remote_code=True" * ("auto_map" in base.config)
    return [
        "from peft import PeftModel",
        f"from transformers import {model_class}",
        f"base = {model_class}.from_pretrained({base_path!r}{trust})",
        f"model = PeftModel.from_pretrained(base, {adapter_path!r})",
    ]
