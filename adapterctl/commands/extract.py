"""`extract`: a loadable adapter out of a training checkpoint, its shards, or two full models."""

import functools
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated

from adapterctl.adapters.adapter import Adapter, is_whole_model
from adapterctl.commands import options as shared
from adapterctl.commands.command import WriteReport, command
from adapterctl.commands.inputs import make_reader
from adapterctl.commands.options import Flag
from adapterctl.commands.output import make_destination, refuse_gguf, write_output
from adapterctl.commands.ranks import FitReport, RankOptions
from adapterctl.containers.checkpoint import Checkpoint, Source
from adapterctl.containers.sources import open_in
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.registry import DIALECTS, READABLE, detect
from adapterctl.errors import Code, UsageError
from adapterctl.errors.findings import note
from adapterctl.execution.destination import Destination
from adapterctl.execution.pooled_folder import with_pooled_files
from adapterctl.execution.runner import execute
from adapterctl.models.model import Model, open_local_base, open_model, open_pipeline
from adapterctl.plan.side_files import carry_adapters
from adapterctl.plan.trained_config import doubt_tuned_config
from adapterctl.surgery.factorise import Factoriser
from adapterctl.surgery.reader import Reader
from adapterctl.surgery.separate import add_separated, explain_left_out, plan_base, read_adapters, remove_base
from adapterctl.surgery.subtract import Subtraction, plan_difference, subtract
from adapterctl.surgery.verdict import heed_adapter

_FOR_ADAPTERS = ("bias", "base_out", "adapter_name", "alpha", "config")


@dataclass(frozen=True)
class ExtractOptions(RankOptions):
    source: Annotated[
        Source, Flag("A training checkpoint, a ZeRO or DCP folder, or a tuned model.", "SOURCE")
    ]
    _: KW_ONLY
    tag: shared.Tag = None
    bias: Annotated[
        str | None,
        Flag(
            "Take these biases of the base. The default is the trained ones.",
            choices=("none", "all", "lora_only"),
        ),
    ] = None
    base_out: Annotated[
        Source | None, Flag("Also write the unwrapped base model here.", "DIR", is_output=True)
    ] = None
    base: shared.BaseModel = None
    embeddings: Annotated[
        str,
        Flag(
            "Store a changed embedding and head as lora factors, or whole. "
            "The default, auto, stores them whole if they are tied.",
            choices=("auto", "lora", "whole"),
        ),
    ] = "auto"
    to: Annotated[
        str | None,
        Flag("Write this dialect. The default is peft, and diffusers for a pipeline.", choices=READABLE),
    ] = None
    factors_only: Annotated[bool, Flag("Leave out the changes of norms, biases and other whole tensors.")] = (
        False
    )
    max_shard_size: shared.MaxShardSize = None

    def validate(self) -> None:
        super().validate()
        if not self.goal:
            if self.to not in (None, "peft") or self.factors_only or self.embeddings != "auto":
                raise UsageError(
                    "--to, --embeddings and --factors-only apply to two full models",
                    hint="Add --base, and --rank or --keep. `adapterctl remap-keys` converts an adapter.",
                )
        elif self.base is None:
            raise UsageError(
                "--rank and --keep factorise the difference between two models",
                hint="Pass the untuned model with --base. `adapterctl resize` lowers an adapter's rank.",
            )
        else:
            hint = "That is for a checkpoint that holds an adapter. Drop one or the other."
            self.refuse_flags(_FOR_ADAPTERS, "--rank and --keep are for two plain models", hint)


@dataclass
class ExtractedAdapter:
    name: str | None
    """The adapter's name, as the input's keys spell it."""
    folder: str
    """Its subfolder in the output. It is empty for the output itself."""
    modules: int
    """The number of modules that it updates."""
    ranks: list[int]
    """The different ranks that those modules have."""
    alpha_source: str | None
    """Where its alpha was taken from."""
    saved_whole: list[str]
    """The biases, saved modules and other trained tensors that it holds whole."""


@dataclass(kw_only=True)
class ExtractReport(FitReport):
    source: str = ""
    """The input's path or Hub id."""
    format: str = ""
    """The container that holds the input's tensors, such as `safetensors` or `zero`."""
    mode: str = ""
    """What the adapter was taken from: `checkpoint`, `shards` or `difference`."""
    step: str | None = None
    """The folder that the shards were read from."""
    base: str | None = None
    """The model that the input was compared with: that of `--base`, or the one that its config names."""
    adapters: list[ExtractedAdapter] = field(default_factory=list)
    """The adapters that were written."""
    base_tensors: int = 0
    """The number of input tensors that are the base's own and unchanged, and so no part of an adapter."""
    training_tensors: int = 0
    """The number of tensors of optimizer state and the like, in the same files as the weights."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Any other tensor that the output lacks, with the reason."""
    base_output: str | None = None
    """The path that `--base-out` wrote to."""


@command(ExtractOptions)
def extract(options: ExtractOptions) -> ExtractReport:
    """Write the adapter in `source` for peft. With `rank` or `keep`, factorise its change from `base`."""
    destination = make_destination(options)
    refuse_gguf(destination)
    work = _extract_difference if options.goal else _extract_trained
    return with_pooled_files(options.source, destination, functools.partial(work, options))


def _extract_difference(options: ExtractOptions, source: Source, destination: Destination) -> ExtractReport:
    reader = make_reader(options)
    open_whole = open_model if DIALECTS[options.to or "peft"].for_diffusion else open_pipeline
    if not (tuned := open_whole(source, options.revision)):
        folder, name, _ = reader.locate_step(source)
        tuned = Model.of(open_in(folder, name, prefer="model", tag=options.tag))
    to = DIALECTS[options.to or _choose_dialect(tuned, destination.is_file)]
    family, component = reader.reading.family, reader.reading.component
    adapter = Adapter(tuned.as_checkpoint(decoded=True), to, family=family, component=component)
    base = reader.open_base(adapter)
    found = Subtraction(tuned, base, adapter, to, reader, options.embeddings, options.factors_only)
    destination.check_early(found.inputs)
    subtract(found, options.jobs)
    report = _describe_source(adapter.checkpoint, base)
    report.mode, report.left_out, report.base_tensors = "difference", found.left_out, found.unchanged
    terms = {module: [(found.adapter.updates[module], 1.0)] for module in found.layers}
    with Factoriser(destination, options.goal, layers=found.layers).fill(found.adapter, terms) as fits:
        plan = plan_difference(found, destination)
        report.add_fits(fits)
        report.adapters.append(_describe_adapter(found.adapter))
        return write_output(report, plan, destination)


def _choose_dialect(tuned: Model, is_file: bool) -> str:
    """Choose the dialect that the model's own loader reads."""
    if tuned.is_pipeline:
        return "diffusers"
    denoiser = next((network for network in tuned.networks if network.families), None)
    if denoiser and denoiser.is_native:
        return "comfy"
    return "diffusers" if denoiser and is_file else "peft"


def _extract_trained(options: ExtractOptions, source: Source, destination: Destination) -> ExtractReport:
    reader = make_reader(options)
    checkpoint = _open_trained(source, reader, options.tag)
    plan = destination.start_plan([checkpoint])
    base = None if options.base is None else reader.open_base(Adapter(checkpoint, PEFT))
    read = read_adapters(checkpoint, reader)
    if base is None and checkpoint.trainable is None and is_whole_model(read[0]):
        base = open_local_base(read[0])
    plan.inputs += [base.stored.checkpoint] if base else []
    if base and not options.base_out and is_whole_model(read[0]):
        doubt_tuned_config(checkpoint, base.stored)
    report = _describe_source(checkpoint, base)
    adapters = [remove_base(whole, options.bias, base) for whole in read]
    for adapter, whole in zip(adapters, read, strict=True):
        # peft keeps `default` in the folder itself, and each other adapter in a subfolder.
        folder = "" if len(read) == 1 or adapter.name == "default" else str(adapter.name)
        heed_adapter(adapter, repairs=[Code.MAYBE_MERGED, Code.ALREADY_MERGED])
        add_separated(plan, adapter, whole, folder)
        report.adapters.append(_describe_adapter(adapter, folder))
    used = {source for adapter in adapters for source in adapter.list_sources()}
    report.left_out = explain_left_out(read, used, options.bias, base)
    report.base_tensors = len(checkpoint.tensors.keys() - used - report.left_out.keys())
    if checkpoint.has_master_weights and plan.dtype is None:
        note(
            Code.MASTER_WEIGHTS,
            "the values are the optimizer's master weights; --dtype rounds them as training did",
        )
    carry_adapters(plan, [checkpoint])
    if options.base_out is not None:
        beside = _make_base_destination(options.base_out, destination)
        base_plan = plan_base(read[0], base, beside)
        # The adapter's output is checked first, so that neither is written if the other cannot be.
        execute(plan, replace(destination, dry_run=True))
        report.base_output = beside.label
        report.replaced_paths = write_output(WriteReport(), base_plan, beside).replaced_paths
    return write_output(report, plan, destination)


def _make_base_destination(base_out: Source, adapter_out: Destination) -> Destination:
    destination = replace(adapter_out, output=base_out)
    first, second = destination.path, adapter_out.path
    if first.is_relative_to(second) or second.is_relative_to(first):
        raise UsageError(
            f"--base-out {destination.label} and -o {adapter_out.label} overlap",
            hint="Name two folders side by side.",
        )
    return destination


def _describe_source(checkpoint: Checkpoint, base: Model | None) -> ExtractReport:
    step = next(iter(checkpoint.shards), "").rpartition("/")[0] if checkpoint.is_sharded else ""
    return ExtractReport(
        source=checkpoint.label,
        format=checkpoint.format,
        mode="shards" if checkpoint.is_sharded else "checkpoint",
        step=step or None,
        base=base.label if base else None,
        training_tensors=len(checkpoint.beside),
    )


def _describe_adapter(adapter: Adapter, folder: str = "") -> ExtractedAdapter:
    ranks = sorted({update.rank for update in adapter.updates.values() if update.rank})
    return ExtractedAdapter(
        adapter.name, folder, len(adapter.updates), ranks, adapter.alpha_source, list(adapter.saved)
    )


def _open_trained(source: Source, reader: Reader, tag: str | None) -> Checkpoint:
    """Open shards, or else a whole model: the adapter file beside them is often the broken one."""
    folder, name, _ = reader.locate_step(source)
    checkpoint = open_in(folder, name, prefer="shards", tag=tag)
    if name is None and not checkpoint.is_sharded and detect(checkpoint) is None:
        return open_in(folder, prefer="adapter")
    return checkpoint
