"""`load-prefix`: put a learned prefix together with its base."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated

from adapterctl.adapters.adapter import AUTO_CLASSES, Adapter, Fault
from adapterctl.architectures.part import Part
from adapterctl.checks.faults import require_sound
from adapterctl.commands import options as shared
from adapterctl.commands.command import WriteReport, command
from adapterctl.commands.inputs import make_reader
from adapterctl.commands.options import WRITING, Flag
from adapterctl.commands.output import make_destination, write_output
from adapterctl.compute.statistics import is_finite
from adapterctl.compute.worker import check_device
from adapterctl.containers.checkpoint import Source
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.prompts import ENCODER, ENCODER_TABLE, cache_shape, encoder_name, is_chatglm
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.errors.findings import doubt, note, warn
from adapterctl.execution.runner import execute
from adapterctl.plan.layouts import write_model
from adapterctl.plan.plan import Plan, Step, copy_step, parse_size
from adapterctl.plan.side_files import carry_adapters, leave_out_adapter
from adapterctl.storage.text import read_text
from adapterctl.surgery.prefixes import PAIRED_BASE, FittedPrefix, fit_prefix
from adapterctl.tensors import F32
from adapterctl.text import counted


@dataclass(frozen=True)
class LoadPrefixOptions(shared.WriterOptions, shared.SourceOptions):
    source: Annotated[
        Source, Flag("A ChatGLM P-tuning v2 checkpoint, or a PEFT prompt folder.", "CHECKPOINT")
    ]
    _: KW_ONLY
    output: Annotated[Source | None, Flag("Write this folder.", "PATH", WRITING, "-o", is_output=True)] = None  # type: ignore[assignment]
    base: shared.BaseModel = None
    checkpoint: shared.RunCheckpoint = None
    to: Annotated[
        str | None,
        Flag("model writes the base with the prefix, and peft only an adapter.", choices=("model", "peft")),
    ] = None
    fold_projection: Annotated[bool, Flag("Store the result of the prefix's MLP in place of the MLP.")] = (
        False
    )
    prompt: Annotated[str | None, Flag("Load the model, and print how it continues this text.", "TEXT")] = (
        None
    )
    max_new_tokens: Annotated[int, Flag("Generate at most this many tokens. The default is 32.", "N")] = 32
    dtype: Annotated[
        str | None,
        Flag(
            "With --prompt, load the base in this type. By default it keeps its own.",
            choices=("bfloat16", "float16", "float32"),
            more_in_python=True,
        ),
    ] = None
    trust_remote_code: shared.TrustRemoteCode = False
    max_shard_size: shared.MaxShardSize = None
    device: shared.Device = "cpu"

    def validate(self) -> None:
        if self.output is None and self.prompt is None:
            raise UsageError(
                "there is nothing to do", hint="Name an output with -o, or try it with --prompt TEXT."
            )
        if self.prompt is None:
            self.refuse_flags(["dtype"], "only --prompt loads the base", "Add --prompt TEXT.")
        if self.prompt == "" or self.max_new_tokens < 1:
            raise UsageError("--prompt needs some text, and --max-new-tokens a number from 1 up")


@dataclass(kw_only=True)
class LoadPrefixReport(WriteReport):
    dialect: str = ""
    """The dialect of the input: `chatglm` or `peft`."""
    method: str = ""
    """The method, as peft's `peft_type` names it."""
    base: str = ""
    """The base's path or Hub id."""
    base_from_config: bool = False
    """True if the checkpoint's config named the base."""
    length: int = 0
    """The number of virtual tokens, which configs call `pre_seq_len` or `num_virtual_tokens`."""
    width: int = 0
    """The number of values that each of those tokens gives the model."""
    projection: bool = False
    """True if the input holds an MLP that makes those values."""
    folded: bool = False
    """True if the output holds the MLP's result in its place."""
    layout: str | None = None
    """What was written: `model`, `adapter`, or `base and adapter`."""
    copied: int = 0
    """The number of tensors that were copied from the base."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Each input tensor that played no part, with the reason."""
    load_with: list[str] = field(default_factory=list)
    """Lines of Python that load the output."""
    generation: str | None = None
    """What the model wrote after the text of `--prompt`."""


@command(LoadPrefixOptions)
def load_prefix(options: LoadPrefixOptions) -> LoadPrefixReport:
    """Check a prefix against `base`; write both to `output`, or generate from `prompt`, or both."""
    check_device(options.device)
    # Here, --dtype is that of the loaded model and not of the output.
    destination = None if options.output is None else make_destination(replace(options, dtype=None))
    shard_size, reader = parse_size(options.max_shard_size), make_reader(options)
    inputs = fit_prefix(reader.open_checkpoint(options.source), reader)
    learned = inputs.learned
    report = LoadPrefixReport(
        dialect="chatglm" if learned.encoder else "peft",
        method=learned.method,
        base=inputs.base.label,
        base_from_config=inputs.base_from_config,
        length=learned.length,
        width=learned.width,
        projection=learned.projection,
        left_out=inputs.left_out,
    )
    if not options.dry_run:
        stored = learned.encoder or learned.tensors
        broken = [
            Fault(Code.NOT_FINITE, n) for n, t in stored.items() if t.dtype.is_float and not is_finite(t)
        ]
        require_sound(Adapter(inputs.checkpoint, PEFT), broken)
    prompt = None if options.dry_run else options.prompt
    if destination is None:
        return replace(report, generation=prompt and _generate_text(inputs, prompt, options))
    plan = Plan([inputs.checkpoint, inputs.base.checkpoint], max_shard_size=shard_size)
    if options.to == "peft":
        report.layout, report.folded = "adapter", learned.projection
        _add_adapter(plan, inputs)
        report.load_with = _write_peft_lines(inputs, inputs.base.label, destination.label)
    elif learned.encoder or (options.to and is_chatglm(inputs.base.config)):
        report.layout, report.folded = "model", options.fold_projection and learned.projection
        report.copied = _add_chatglm(plan, inputs, report.folded)
        report.load_with = [
            "from transformers import AutoModel",
            f"model = AutoModel.from_pretrained({destination.label!r}, trust_remote_code=True)",
        ]
    else:
        report.layout, report.copied = "base and adapter", len(inputs.base.tensors)
        _add_pair(plan, inputs)
        root = destination.label.rstrip("/")
        report.load_with = _write_peft_lines(inputs, f"{root}/base", f"{root}/adapter")
    note(
        Code.PROMPT_METHOD,
        "a prefix is not part of the weights: runtimes other than the loader shown here, such as vLLM "
        "and llama.cpp, may ignore it and give the base's outputs",
    )
    if prompt:
        execute(plan, replace(destination, dry_run=True))  # Its refusals come first.
        report.generation = _generate_text(inputs, prompt, options)
    return write_output(report, plan, destination)


def _generate_text(inputs: FittedPrefix, prompt: str, options: LoadPrefixOptions) -> str:
    from adapterctl.integrations.prefixes import generate_with_prefix
    from adapterctl.integrations.pretrained import Loading

    # A revision belongs to the checkpoint if that is on the Hub.
    revision = None if inputs.checkpoint.revision_applies else options.revision
    loading = Loading(options.dtype, revision=revision, trust_remote_code=options.trust_remote_code)
    folder = inputs.base.checkpoint.folder
    base = folder.label if folder else inputs.base.label
    return generate_with_prefix(base, inputs.learned, loading, prompt, options.max_new_tokens, options.device)


def _add_chatglm(plan: Plan, inputs: FittedPrefix, fold: bool) -> int:
    """Plan the base with the prefix in its own encoder. Returns the number of tensors that are copied."""
    base, learned = inputs.base, inputs.learned
    if not learned.fills_cache or len(learned.tensors) > 1:
        raise UnsupportedError(
            f"{learned.label} is {learned.method} with {counted(len(learned.tensors), 'tensor')}, and "
            "ChatGLM's prefix encoder holds only keys and values",
            code=Code.LOSSY_CONVERSION,
            hint="Leave out --to, to write the base and the adapter side by side.",
        )
    keeps_mlp = learned.projection and not fold
    encoder = learned.encoder if keeps_mlp else {ENCODER_TABLE: learned.table}
    fields = {"pre_seq_len": learned.length, "prefix_projection": keeps_mlp}
    kept = {name: tensor for name, tensor in base.tensors.items() if encoder_name(name) is None}
    if len(kept) < len(base.tensors):
        note(Code.CONFIG_UPDATED, f"{base.label} has a prefix of its own, which this one replaces")
    steps = [copy_step(f"{ENCODER}.{name}", tensor, F32) for name, tensor in encoder.items()]
    _add_base(plan, replace(base, tensors=kept, config=base.config | fields), steps, "")
    if inputs.checkpoint.folder is not base.checkpoint.folder:
        leave_out_adapter(plan, inputs.checkpoint, "ChatGLM's loaders use the base's")
    for name, value in fields.items():
        if base.config.get(name) not in (None, value):
            note(Code.CONFIG_UPDATED, f"{name} is corrected from {base.config[name]} to {value}".lower())
    folder = base.checkpoint.folder
    code = [name for name in plan.carried if name.startswith("modeling") and name.endswith(".py")]
    if folder and code and not any("prefix_encoder" in read_text(folder.file(name)) for name in code):
        doubt(
            Code.RUNTIME_IGNORES,
            f"{code[0]} of {base.label} has no prefix encoder and would ignore the prefix",
            "Use the revision of the base that it was trained on.",
        )
    return len(kept)


def _add_adapter(plan: Plan, inputs: FittedPrefix) -> None:
    base, learned = inputs.base, inputs.learned
    if learned.encoder:
        learned = learned.for_peft(cache_shape(base.config, base.label))
        warn(
            Code.RUNTIME_REFUSES,
            "peft passes keys and values with the batch first, and ChatGLM's own code expects the tokens "
            "first; use this adapter with a port of the model that takes transformers' cache",
        )
    plan.add_adapter(learned.spelled(base.label))
    carry_adapters(plan, [inputs.checkpoint])


def _add_pair(plan: Plan, inputs: FittedPrefix) -> None:
    """Plan two folders. In one, transformers would take the adapter for its own, and it has no prompts."""
    _add_base(plan, inputs.base, [], "base/")
    # No path of this machine goes into the config, so that the folder can be moved.
    folder = inputs.base.checkpoint.folder
    is_hub_id = folder and folder.repository == inputs.base.label and folder.revision in (None, "main")
    plan.add_adapter(
        inputs.learned.spelled(inputs.base.label if is_hub_id else PAIRED_BASE), folder="adapter/"
    )
    carry_adapters(plan, [inputs.checkpoint], "adapter/")


def _add_base(plan: Plan, base: Part, added: list[Step], folder: str) -> None:
    if not base.tensors:
        raise InputError(
            f"{base.label} holds no weight file",
            code=Code.NO_WEIGHTS,
            hint="Pass the whole model with --base, or write only an adapter with --to peft.",
        )
    steps = [*(copy_step(name, tensor) for name, tensor in base.tensors.items()), *added]
    write_model(plan, base.checkpoint, steps, base.config, folder)


def _write_peft_lines(inputs: FittedPrefix, base_path: str, adapter_path: str) -> list[str]:
    model_class = AUTO_CLASSES.get(inputs.learned.config.get("task_type") or "", "AutoModel")
    trust = ", trust_remote_code=True" if "auto_map" in inputs.base.config else ""
    return [
        "from peft import PeftModel",
        f"from transformers import {model_class}",
        f"base = {model_class}.from_pretrained({base_path!r}{trust})",
        f"model = PeftModel.from_pretrained(base, {adapter_path!r})",
    ]
