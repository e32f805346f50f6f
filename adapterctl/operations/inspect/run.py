"""`inspect`: what a checkpoint is, from its headers."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import layer_of, number_ranges, pattern_of
from adapterctl.architectures.base import stored_base
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import Source
from adapterctl.diagnoses.faults import explain
from adapterctl.diagnoses.finding import Finding
from adapterctl.dialects.peft.companions import open_companions
from adapterctl.dialects.peft.keys import adapter_names
from adapterctl.dialects.registry import detect, read_adapter
from adapterctl.errors import Code, UsageError
from adapterctl.operations.command import operation
from adapterctl.operations.inputs import Names, open_named, read_options
from adapterctl.operations.report import Report


@dataclass
class ModuleGroup:
    """Modules that differ only in their layer."""

    pattern: str
    count: int
    layers: str
    kind: str
    rank: int | None
    alpha: float | None
    scale: float | None


@dataclass
class TensorInfo:
    name: str
    dtype: str
    shape: list[int]


@dataclass
class BaseFit:
    path: str
    modules: int
    bound: int
    moves: list[str]
    """The changes of prefix that binding needed."""


@dataclass
class UpdateSize:
    module: str
    group: str
    layer: int | None
    norm: float | None
    """Frobenius; null where the update depends on the base, or is not finite."""


@dataclass(kw_only=True)
class InspectReport(Report):
    path: str
    format: str
    content: str = "model"
    """`model`, `adapter`, or `wrapped model` for both in one."""
    dialect: str | None = None
    method: str | None = None
    base_model: str | None = None
    task_type: str | None = None
    model_type: str | None = None
    architectures: list[str] = field(default_factory=list)
    quantization: str | None = None
    adapter_names: list[str] = field(default_factory=list)
    alpha_source: str | None = None
    weight_files: list[str] = field(default_factory=list)
    tensor_count: int = 0
    parameters: int = 0
    size_bytes: int = 0
    dtypes: dict[str, int] = field(default_factory=dict)
    """The number of tensors of each."""
    layers: str = ""
    targets: list[str] = field(default_factory=list)
    groups: list[ModuleGroup] = field(default_factory=list)
    extra_tensors: list[TensorInfo] = field(default_factory=list)
    """Saved whole, beside the updates."""
    companions: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    base: BaseFit | None = None
    keys: list[TensorInfo] | None = None
    stats: list[UpdateSize] | None = None


@operation
def inspect(
    path: Source,
    *,
    base: Source | None = None,
    keys: bool = False,
    stats: bool = False,
    revision: str | None = None,
    adapter_name: str | None = None,
    alpha: float | None = None,
    config: Source | None = None,
    ignore_field: Names = (),
) -> InspectReport:
    """Describe an adapter or a model. Only `stats` reads tensor values."""
    checkpoint, options = open_named(path, read_options(adapter_name, alpha, config, ignore_field), revision)
    is_model = checkpoint.tensors and detect(checkpoint) is None
    report = _describe_files(checkpoint, [] if is_model else list(open_companions(checkpoint).values()), keys)
    if is_model:
        if base is not None or stats:
            raise UsageError(
                f"{checkpoint.label} is a plain model, and --base and --stats are for adapters",
                hint="`adapterctl diff` compares two models.",
            )
        _describe_model(checkpoint, report)
        return report
    report.adapter_names = adapter_names(checkpoint.tensors)
    if len(report.adapter_names) > 1 and options.adapter_name is None:
        options = replace(options, adapter_name=report.adapter_names[0])
        report.notes.append(
            f"this describes the adapter {options.adapter_name}; --adapter-name picks another"
        )
    adapter = read_adapter(checkpoint, options)
    _describe_adapter(adapter, report)
    if base is not None:
        _describe_fit(adapter, base, revision, report)
    if stats:
        _measure(adapter, report)
    return report


def _describe_files(checkpoint: Checkpoint, companions: list[Checkpoint], with_keys: bool) -> InspectReport:
    tensors = [entry for part in (checkpoint, *companions) for entry in part.tensors.items()]
    return InspectReport(
        path=checkpoint.label,
        format=checkpoint.format,
        weight_files=[name for part in (checkpoint, *companions) for name in part.shards],
        tensor_count=len(tensors),
        parameters=sum(tensor.numel for _, tensor in tensors),
        size_bytes=sum(tensor.nbytes for _, tensor in tensors),
        dtypes=dict(Counter(tensor.dtype.name for _, tensor in tensors).most_common()),
        keys=[TensorInfo(name, t.dtype.name, list(t.shape)) for name, t in tensors] if with_keys else None,
    )


def _describe_model(checkpoint: Checkpoint, report: InspectReport) -> None:
    base = stored_base(checkpoint)
    classes = base.config.get("architectures") or [base.config.get("_class_name")]
    quantization = base.config.get("quantization_config")
    report.model_type = base.model_type or None
    report.architectures = [str(name) for name in classes if name] if isinstance(classes, list) else []
    report.quantization = (
        str(quantization.get("quant_method", "unknown")) if isinstance(quantization, dict) else None
    )
    report.layers = number_ranges(
        layer for name in checkpoint.tensors if (layer := layer_of(name)) is not None
    )
    if empty := [name for name, tensor in checkpoint.tensors.items() if tensor.shape == (0,)]:
        message = f"{len(empty):,} of {len(checkpoint.tensors):,} tensors are empty"
        hint = "It was saved under ZeRO-3 without gathering. Only the run's shards hold the values."
        report.findings.append(Finding(Code.EMPTY_TENSOR, checkpoint.label, message, empty, hint))


def _describe_adapter(adapter: Adapter, report: InspectReport) -> None:
    report.content = "wrapped model" if adapter.holds_base else "adapter"
    report.dialect, report.method, report.base_model = (
        adapter.dialect.name,
        adapter.method,
        adapter.base_model,
    )
    report.task_type, report.alpha_source = adapter.config.get("task_type"), adapter.alpha_source
    report.notes += adapter.notes
    report.findings = explain(adapter)
    report.targets = sorted({_short_name(module) for module in adapter.updates})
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


def _short_name(module: str) -> str:
    segments = module.split(".")
    return ".".join(segments[-2:]) if segments[-1].isdigit() else segments[-1]


def _describe_fit(adapter: Adapter, base: Source, revision: str | None, report: InspectReport) -> None:
    from adapterctl.operations.bases import bind_everywhere

    label, bound = bind_everywhere(adapter, base, revision)
    bindings = [binding for _, binding in bound]
    count = sum(module in binding.names for binding in bindings for module in binding.adapter.updates)
    moves = [str(move) for binding in bindings for move in binding.moves]
    report.base = BaseFit(label, sum(len(binding.adapter.updates) for binding in bindings), count, moves)
    report.findings += explain(adapter, [fault for binding in bindings for fault in binding.faults], label)


def _measure(adapter: Adapter, report: InspectReport) -> None:
    from adapterctl.compute.statistics import update_norm
    from adapterctl.diagnoses.values import value_faults
    from adapterctl.execution.workers import parallel_map

    adapter.checkpoint.download()
    norms = parallel_map(update_norm, list(adapter.updates.values()))
    report.stats = [
        UpdateSize(module, pattern_of(module), layer_of(module), norm)
        for module, norm in zip(adapter.updates, norms, strict=True)
    ]
    report.findings += explain(adapter, value_faults(adapter))
