"""`split-vit`: a vision-language fine-tune as an adapter and `vit.safetensors`, and back."""

import functools
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.adapters.update import Update
from adapterctl.architectures.language.towers import Towers, find_towers
from adapterctl.binding.bind import bind
from adapterctl.checks.faults import require_sound
from adapterctl.commands import options as shared
from adapterctl.commands.command import WriteReport, command
from adapterctl.commands.inputs import make_reader
from adapterctl.commands.options import WRITING, Flag, Names, list_names
from adapterctl.commands.output import make_destination, write_output
from adapterctl.containers.checkpoint import Checkpoint, Source
from adapterctl.containers.sources import open_in
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.peft.companions import COMPANIONS, VIT_NAME, open_companions
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.peft.writer import modules_to_save
from adapterctl.dialects.registry import detect
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.errors.findings import note
from adapterctl.execution.destination import Destination
from adapterctl.execution.pooled_folder import with_pooled_files
from adapterctl.models.model import Model, decode_if_known, open_base, open_local_base
from adapterctl.plan.plan import Plan
from adapterctl.plan.side_files import carry_adapters
from adapterctl.surgery.reader import Reader
from adapterctl.surgery.towers import TowerFinder, join_adapter, join_model, split_adapter, split_model
from adapterctl.surgery.verdict import NAMING, heed_adapter
from adapterctl.tensors import TensorRef


@dataclass(frozen=True)
class SplitVitOptions(shared.WriterOptions, shared.ReaderOptions):
    source: Annotated[Source, Flag("A training checkpoint, its shards, an adapter or a model.", "SOURCE")]
    _: KW_ONLY
    output: Annotated[Source, Flag("Write this folder.", "PATH", WRITING, "-o", is_output=True)]
    join: Annotated[bool, Flag("Do the reverse, and write one PEFT adapter that holds the tower.")] = False
    vision_prefix: Annotated[Names, Flag("Treat this module as a vision tower.", "PREFIX", repeats=True)] = ()
    aligner_prefix: Annotated[
        Names, Flag("Treat this module as the aligner (projector) of a tower.", "PREFIX", repeats=True)
    ] = ()
    base: shared.BaseModel = None
    tag: shared.Tag = None
    dtype: shared.Dtype = None
    max_shard_size: shared.MaxShardSize = None


@dataclass
class PartSize:
    prefixes: list[str] = field(default_factory=list)
    """The modules that make up this part. It is empty for the language model, which is all the rest."""
    tensors: int = 0
    """The number of its tensors in the output."""
    parameters: int = 0
    """The number of values in those tensors."""
    adapter_parameters: int = 0
    """How many of those values are in updates, such as LoRA's factors."""


@dataclass(kw_only=True)
class SplitReport(WriteReport):
    source: str = ""
    """The input's path or Hub id."""
    joined: bool = False
    """True after `--join`."""
    content: str = "adapter"
    """What is written beside the tower, or with it: `adapter` or `model`."""
    prefixes_from: str = ""
    """How the tower was found: by `flags`, by `model_type` or by `names`."""
    language: PartSize = field(default_factory=PartSize)
    """The size of the language model's part."""
    tower: PartSize = field(default_factory=PartSize)
    """The size of the towers."""
    aligner: PartSize = field(default_factory=PartSize)
    """The size of the aligners."""
    modules_to_save: list[str] = field(default_factory=list)
    """The `modules_to_save` of the adapter that is written."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Each input tensor that is not written, with the reason."""


@command(SplitVitOptions)
def split_vit(options: SplitVitOptions) -> SplitReport:
    """Write the tower of `source` to `vit.safetensors`, and the rest beside it. `join` is the reverse."""
    destination = make_destination(options)
    if destination.is_file:
        raise UsageError(f"{destination.label} names one file, and split-vit writes a folder")
    return with_pooled_files(options.source, destination, functools.partial(_split_source, options))


def _split_source(options: SplitVitOptions, source: Source, destination: Destination) -> SplitReport:
    reader = make_reader(options)
    checkpoint = _open_source(source, reader, options)
    report = SplitReport(source=checkpoint.label, joined=options.join)
    plan = destination.start_plan([checkpoint])
    is_model, companions = bool(checkpoint.tensors) and not detect(checkpoint), open_companions(checkpoint)
    if options.join and not (VIT_NAME in companions if is_model else companions):
        raise InputError(
            f"{checkpoint.label} has no {' or '.join(COMPANIONS)}, so there is nothing to join",
            code=Code.NO_COMPANION,
            hint="Name the folder that holds both parts. To split this one, leave out --join.",
        )
    if is_model:
        options.refuse_flags(["base"], f"{checkpoint.label} is a plain model")
        _add_model(plan, report, companions[VIT_NAME] if options.join else None, reader.selection, options)
    else:
        _add_adapter(plan, report, reader.read(checkpoint), options)
    reader.selection.require_all_used()
    return write_output(report, plan, destination)


def _open_source(source: Source, reader: Reader, options: SplitVitOptions) -> Checkpoint:
    """Open the input. To split, shards come first, as the adapter file beside them lacks the tower."""
    folder, name, _ = reader.locate_step(source)
    if options.tag or not (options.join or options.adapter_name in folder.folders()):
        checkpoint = open_in(folder, name, prefer="shards", tag=options.tag)
        if options.tag or name or detect(checkpoint):
            return checkpoint
    return reader.open_checkpoint(source)


def _make_finder(options: SplitVitOptions, label: str, model_type: str) -> TowerFinder:
    return functools.partial(
        find_towers,
        model_type=model_type or None,
        vision_prefixes=list_names(options.vision_prefix),
        aligner_prefixes=list_names(options.aligner_prefix),
        label=label,
    )


def _add_model(
    plan: Plan, report: SplitReport, vit: Checkpoint | None, selection: Selection, options: SplitVitOptions
) -> None:
    model = Model.of(plan.inputs[0]).stored
    find = _make_finder(options, model.label, model.model_type)
    if vit:
        tensors, towers = join_model(plan, model, vit, selection, find)
    else:
        tensors, towers = split_model(plan, model, selection, find)
    keys = (*(vit.tensors if vit else ()), *model.checkpoint.tensors)
    report.content = "model"
    report.left_out = {key: "left out on request" for key in keys if not selection.keeps(key)}
    _add_sizes(report, towers, tensors, {})


def _add_adapter(plan: Plan, report: SplitReport, adapter: Adapter, options: SplitVitOptions) -> None:
    require_sound(adapter, allow=[Code.RESIDUAL_BASE])
    given = None if options.base is None else open_base(options.base, [adapter], options.revision)
    base = given or open_local_base(adapter)
    part = base and decode_if_known(base.stored)
    model_type = Model.of(adapter.checkpoint).stored.model_type or (base.stored.model_type if base else "")
    find = _make_finder(options, adapter.label, model_type)
    if options.join:
        adapter, towers = join_adapter(adapter, part.stored if part else (), find)
    else:
        adapter, towers = split_adapter(adapter, given, find)
    heed_adapter(adapter, repairs=[*NAMING, *[Code.UNMATCHED, Code.SHAPE_MISMATCH] * bool(given)])
    if given and part:
        require_sound(adapter, bind(adapter, part).faults, given.label, allow=[Code.QUANTIZED_BASE])
    elif base:
        note(Code.INPUT_CHOSEN, f"the base is {base.label} (from adapter_config.json)")
    plan.add_adapter(PEFT.write(adapter, WriteOptions()), dtype=plan.dtype)
    carry_adapters(plan, [adapter.checkpoint])
    plan.inputs += [base.stored.checkpoint] if base else []
    copies = [name for name, saved in adapter.saved.items() if saved.role == "module" and not saved.companion]
    report.modules_to_save = modules_to_save(PeftConfig(adapter.config, adapter.label), copies, None)
    report.left_out = adapter.skipped
    _add_sizes(report, towers, {name: saved.tensor for name, saved in adapter.saved.items()}, adapter.updates)


def _add_sizes(
    report: SplitReport, towers: Towers, whole: dict[str, TensorRef], updates: dict[str, Update]
) -> None:
    report.prefixes_from = towers.source
    report.tower.prefixes, report.aligner.prefixes = list(towers.towers), list(towers.aligners)
    factors = [(name, tensor) for name, update in updates.items() for tensor in update.tensors().values()]
    for name, tensor in (*whole.items(), *factors):
        size = getattr(report, towers.part_of(name))
        size.tensors += 1
        size.parameters += tensor.numel
    for name, tensor in factors:
        getattr(report, towers.part_of(name)).adapter_parameters += tensor.numel
