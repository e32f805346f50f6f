"""`inspect`: what a checkpoint is, from its headers."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import layer_of, number_ranges, pattern_of
from adapterctl.architectures.diffusion.registry import is_denoiser_module
from adapterctl.architectures.diffusion.rules import find_owner
from adapterctl.architectures.part import Part
from adapterctl.checks.faults import explain
from adapterctl.checks.model import check_empty_tensors
from adapterctl.checks.values import find_value_faults
from adapterctl.commands.command import command
from adapterctl.commands.inputs import make_read_options, open_named
from adapterctl.commands.inspect.options import InspectOptions
from adapterctl.commands.inspect.report import (
    BaseFit,
    Component,
    InspectReport,
    ModuleGroup,
    TensorInfo,
    UpdateSize,
)
from adapterctl.commands.inspect.runs import describe_run
from adapterctl.compute.statistics import measure_update_norm
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.gguf import list_block_types
from adapterctl.containers.runs import list_steps
from adapterctl.containers.sources import Located, Source, has_weights, locate
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.diffusion.keys import split_prefix
from adapterctl.dialects.diffusion.names import names_a_denoiser, standardise_names
from adapterctl.dialects.peft.companions import open_companions
from adapterctl.dialects.peft.keys import adapter_names
from adapterctl.dialects.registry import detect, read_adapter
from adapterctl.errors import Code, UsageError
from adapterctl.errors.findings import log, note
from adapterctl.execution.threads import parallel_map
from adapterctl.models.model import Model, is_pipeline_folder, open_base, open_model
from adapterctl.models.networks import find_networks
from adapterctl.storage.names import PIPELINE_INDEX
from adapterctl.storage.text import read_json_object
from adapterctl.surgery.receipts import hash_adapter, review_receipt
from adapterctl.surgery.targets import bind_everywhere


@command(InspectOptions)
def inspect(options: InspectOptions) -> InspectReport:
    """Describe an adapter, a model or a run folder. Only `stats` and a run's rows read tensor values."""
    reading = make_read_options(options)
    folder, file_name = locate(options.path, options.revision)
    source = Located(options.path, folder, file_name)
    if is_pipeline_folder(folder, file_name):
        _refuse_adapter_flags(folder.label, options)
        return _describe_pipeline(open_model(source), options.keys)
    steps = [] if file_name or reading.checkpoint else list_steps(folder)
    if not steps:
        return _describe_checkpoint(source, reading, options)
    if has_weights(folder) or reading.adapter_name in folder.folders():
        report = _describe_checkpoint(source, reading, options)
    elif options.keys:
        raise UsageError(
            f"{folder.label} is a run, and --keys is for one checkpoint", hint="Add --checkpoint last."
        )
    else:
        report = InspectReport(path=folder.label, content="run")
    return report.including(describe_run(folder, steps, reading, options))


def _describe_checkpoint(source: Source, reading: ReadOptions, options: InspectOptions) -> InspectReport:
    checkpoint, reading = open_named(source, reading, options.revision)
    if checkpoint.tensors and detect(checkpoint) is None:
        _refuse_adapter_flags(checkpoint.label, options)
        return _describe_files(checkpoint, [], options.keys).including(
            _describe_model(Model.of(checkpoint).stored)
        )
    report = _describe_files(checkpoint, list(open_companions(checkpoint).values()), options.keys)
    report.adapter_names = adapter_names(checkpoint.tensors)
    if len(report.adapter_names) > 1 and reading.adapter_name is None:
        reading = replace(reading, adapter_name=report.adapter_names[0])
        note(
            Code.INPUT_CHOSEN,
            f"this describes the adapter {reading.adapter_name}; --adapter-name picks another",
        )
    adapter = read_adapter(checkpoint, reading)
    report = report.including(_describe_adapter(adapter))
    if options.base is not None:
        report = report.including(_describe_fit(adapter, options.base, options.revision))
    if options.stats:
        report = report.including(_measure_updates(adapter))
    return report


def _refuse_adapter_flags(label: str, options: InspectOptions) -> None:
    if options.base is not None or options.stats or options.scale:
        raise UsageError(
            f"{label} is a plain model, and --base, --stats and --scale are for adapters",
            hint="`adapterctl diff` compares two models.",
        )


def _describe_pipeline(model: Model, with_keys: bool) -> InspectReport:
    assert model.folder is not None
    report = _describe_files(model.as_checkpoint(), [], with_keys)
    report.content = "pipeline"
    report.architectures = [str(read_json_object(model.folder.file(PIPELINE_INDEX)).get("_class_name"))]
    report.families = list(dict.fromkeys(family.name for one in model.networks for family in one.families))
    for part in model.parts:
        classes, files = _describe_model(part).architectures, _describe_files(part.checkpoint, [], False)
        name = part.folder.rstrip("/")
        report.components.append(
            Component(name, next(iter(classes), None), files.parameters, files.size_bytes)
        )
    return report


def _describe_files(checkpoint: Checkpoint, companions: list[Checkpoint], with_keys: bool) -> InspectReport:
    tensors = [entry for part in (checkpoint, *companions) for entry in part.tensors.items()]
    stored = checkpoint.header.stored if checkpoint.header else {}
    packed = [stored.get(name, tensor) for name, tensor in tensors]
    keys = (
        TensorInfo(name, own.dtype.name, list(t.shape))
        for (name, t), own in zip(tensors, packed, strict=True)
    )
    return InspectReport(
        path=checkpoint.label,
        format=checkpoint.format,
        weight_files=[name for part in (checkpoint, *companions) for name in part.shards],
        tensor_count=len(tensors),
        parameters=sum(tensor.numel for _, tensor in tensors),
        size_bytes=sum(tensor.nbytes for tensor in packed),
        dtypes=dict(Counter(tensor.dtype.name for tensor in packed).most_common()),
        keys=list(keys) if with_keys else None,
    )


def _describe_model(base: Part) -> InspectReport:
    checkpoint, report = base.checkpoint, InspectReport()
    classes = base.config.get("architectures") or [base.config.get("_class_name")]
    quantization = base.config.get("quantization_config")
    report.model_type = base.model_type or None
    report.architectures = [str(name) for name in classes if name] if isinstance(classes, list) else []
    report.quantization = (
        str(quantization.get("quant_method", "unknown")) if isinstance(quantization, dict) else None
    )
    if checkpoint.header:
        report.model_type = report.model_type or checkpoint.header.architecture or None
        report.quantization = ", ".join(list_block_types(checkpoint.header)) or None
    report.layers = number_ranges(
        layer for name in checkpoint.tensors if (layer := layer_of(name)) is not None
    )
    if not base.model_type and any(
        is_denoiser_module(split_prefix(find_owner(name))[1]) for name in checkpoint.tensors
    ):
        report.families = [family.name for model in find_networks(base, "") for family in model.families]
    report.receipt = review_receipt(checkpoint)
    log(check_empty_tensors(checkpoint))
    return report


def _describe_adapter(adapter: Adapter) -> InspectReport:
    report = InspectReport(content="wrapped model" if adapter.holds_base else "adapter")
    report.dialect, report.method, report.base_model = (
        adapter.dialect.name,
        adapter.method,
        adapter.base_model,
    )
    report.task_type, report.alpha_source = adapter.config.get("task_type"), adapter.alpha_source
    if adapter.dialect.for_diffusion or names_a_denoiser(adapter):
        report.families = list(adapter.families or standardise_names(adapter).families)
    log(explain(adapter))
    report.targets = sorted({_shorten_name(module) for module in adapter.updates})
    report.layers = number_ranges(
        layer for module in adapter.updates if (layer := layer_of(module)) is not None
    )
    report.companions = sorted({saved.companion for saved in adapter.saved.values() if saved.companion})
    report.extra_tensors = [
        TensorInfo(name, saved.tensor.dtype.name, list(saved.tensor.shape))
        for name, saved in adapter.saved.items()
        if saved.role == "module" or not adapter.holds_base
    ]
    groups = defaultdict(list)
    for module, update in adapter.updates.items():
        groups[pattern_of(module), update.label, update.rank, update.alpha, update.scale].append(
            layer_of(module)
        )
    scale_known = all(fault.code != Code.NO_ALPHA for fault in adapter.faults)
    for (pattern, kind, rank, alpha, scale), layers in groups.items():
        ranges = number_ranges(layer for layer in layers if layer is not None)
        strength = (alpha, scale) if scale_known else (None, None)
        report.groups.append(ModuleGroup(pattern, len(layers), ranges, kind, rank, *strength))
    report.groups.sort(key=lambda group: group.pattern)
    return report


def _shorten_name(module: str) -> str:
    segments = module.split(".")
    return ".".join(segments[-2:]) if segments[-1].isdigit() else segments[-1]


def _describe_fit(adapter: Adapter, base: Source, revision: str | None) -> InspectReport:
    model = open_base(base, [adapter], revision)
    label, bound = model.label, bind_everywhere(adapter, model)
    bindings = [binding for _, binding in bound]
    count = sum(module in binding.names for binding in bindings for module in binding.adapter.updates)
    moves = [str(move) for binding in bindings for move in binding.moves]
    fit = BaseFit(label, sum(len(binding.adapter.updates) for binding in bindings), count, moves)
    faults = [fault for binding in bindings for fault in binding.faults]
    log(explain(adapter, faults, label))
    return InspectReport(base=fit)


def _measure_updates(adapter: Adapter) -> InspectReport:
    norms = parallel_map(measure_update_norm, list(adapter.updates.values()))
    stats = [
        UpdateSize(module, pattern_of(module), layer_of(module), norm)
        for module, norm in zip(adapter.updates, norms, strict=True)
    ]
    log(explain(adapter, find_value_faults(adapter)))
    return InspectReport(stats=stats, hash=hash_adapter(adapter))
