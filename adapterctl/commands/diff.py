"""`diff`: how two checkpoints differ."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, TypeVar

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.adapters.update import Update
from adapterctl.checks.faults import require_sound
from adapterctl.commands import options as shared
from adapterctl.commands.command import Report, command
from adapterctl.commands.inputs import make_reader
from adapterctl.commands.options import Flag
from adapterctl.compute.statistics import measure_tensor_distance, measure_update_distance
from adapterctl.containers.checkpoint import Checkpoint, Source
from adapterctl.dialects.diffusion.names import standardise_names
from adapterctl.dialects.peft.config import IRRELEVANT
from adapterctl.dialects.registry import detect
from adapterctl.errors import Code, UsageError
from adapterctl.errors.findings import note, warn
from adapterctl.execution.threads import map_with_progress, parallel_map
from adapterctl.models.model import Model, decode_if_known, open_pipeline
from adapterctl.surgery.reader import Reader
from adapterctl.tensors import TensorRef, has_same_bytes, views
from adapterctl.text import as_argument, command_line


@dataclass(frozen=True)
class DiffOptions(shared.SelectionOptions, shared.ReaderOptions):
    a: Annotated[Source, Flag("A model or an adapter, in any supported form.", "A")]
    b: Annotated[Source, Flag("The model or adapter to compare it with.", "B")]
    _: KW_ONLY
    atol: Annotated[float, Flag("Allow this absolute difference. The default is 0.", "X")] = 0.0
    rtol: Annotated[
        float | None,
        Flag("Allow this difference relative to B. The default is 0 for models and 1e-6 for adapters.", "X"),
    ] = None
    jobs: shared.ReadingJobs = None

    def validate(self) -> None:
        if not all(0 <= tolerance < math.inf for tolerance in (self.atol, self.rtol or 0)):
            raise UsageError("--atol and --rtol must be finite and not negative")


# Folding a scale into float32 factors moves an update by less than this.
_UPDATE_RTOL = 1e-6
# The most embedding tables that peft saves with an adapter alone.
_SAVED_TABLES = 4
_OPAQUE = (Code.PROMPT_METHOD, Code.NO_FORMULA, Code.NOT_MERGEABLE)

Value = TypeVar("Value")
TensorPair = tuple[dict[str, TensorRef], dict[str, TensorRef]]


@dataclass
class TensorChange:
    name: str
    """The tensor, module or config field that differs."""
    largest: float | None = None
    """The largest difference between two elements."""
    relative: float | None = None
    """The norm of the difference, divided by the norm of the larger tensor."""
    cause: str | None = None
    """The change of shape, dtype or setting, if there is one."""


@dataclass
class UpdateChange:
    module: str
    """The module that both adapters update."""
    norm_a: float
    """The Frobenius norm of its update in A."""
    norm_b: float
    """The Frobenius norm of its update in B."""
    relative: float
    """The norm of the difference, divided by the norm of the larger update."""
    cosine: float
    """The cosine of the angle between the two updates."""
    differs: bool
    """True if the difference exceeds the tolerances."""


@dataclass(kw_only=True)
class DiffReport(Report):
    a: str = ""
    """The path or Hub id of A."""
    b: str = ""
    """The path or Hub id of B."""
    mode: str = "tensors"
    """What was compared: `updates` for two adapters, and otherwise `tensors`."""
    same: int = 0
    """The number of tensors and updates that agree within the tolerances."""
    added: list[str] = field(default_factory=list)
    """The names that only B has."""
    removed: list[str] = field(default_factory=list)
    """The names that only A has."""
    changed: list[TensorChange] = field(default_factory=list)
    """The tensors and settings that differ."""
    updates: list[UpdateChange] = field(default_factory=list)
    """Every module that both adapters update."""

    @property
    def ok(self) -> bool:
        return not (self.added or self.removed or self.changed or any(u.differs for u in self.updates))


@command(DiffOptions)
def diff(options: DiffOptions) -> DiffReport:
    """Compare two models tensor by tensor, or two adapters by each module's effective update."""
    reader = make_reader(options, one_of_several=True)
    a, b = (_open_input(source, reader) for source in (options.a, options.b))
    reader.require_run([a, b])
    report, selection = DiffReport(a=a.label, b=b.label), reader.selection
    adapters = [reader.read(a), reader.read(b)] if detect(a) and detect(b) else []
    if adapters and not any(fault.code in _OPAQUE for adapter in adapters for fault in adapter.faults):
        for adapter in adapters:
            require_sound(adapter, allow=[Code.RESIDUAL_BASE, Code.MISSING_HEAD, Code.ZERO_ALPHA])
        selection.require_all_used()
        tensors = _compare_updates(report, adapters[0], adapters[1], options)
    else:
        _warn_of_adapter_beside_model([a, b])
        tensors = _pair_weights(a, b, selection)
        report.changed += _compare_settings(*adapters) if adapters else []
        selection.require_all_used()
    reader.reading.reweighting.require_all_used()
    _compare_tensors(report, tensors, options)
    return report


def _choose_rtol(options: DiffOptions, for_updates: bool) -> float:
    return _UPDATE_RTOL if options.rtol is None and for_updates else options.rtol or 0.0


def _open_input(source: Source, reader: Reader) -> Checkpoint:
    pipeline = open_pipeline(source, reader.revision)
    return pipeline.as_checkpoint(decoded=True) if pipeline else reader.open_checkpoint(source)


def _warn_of_adapter_beside_model(checkpoints: list[Checkpoint]) -> None:
    """Warn of an adapter beside a model. A whole model that peft has wrapped counts as a model."""
    adapters, models = ([c for c in checkpoints if bool(detect(c)) == kind] for kind in (True, False))
    if len(adapters) != 1 or sum(".base_layer." in key for key in adapters[0].tensors) > _SAVED_TABLES:
        return
    adapter, model = (as_argument(side[0].label) for side in (adapters, models))
    warn(
        Code.ADAPTER_AND_MODEL,
        f"{adapter} is an adapter and {model} is a model. To see whether the model holds its update, run: "
        + command_line("check", adapter, "--base", "BASE", "--merged", model),
    )


def _pair_weights(a: Checkpoint, b: Checkpoint, selection: Selection) -> TensorPair:
    bases = [decode_if_known(Model.of(checkpoint).stored) for checkpoint in (a, b)]
    first, second = (
        {n: t for n, t in base.tensors.items() if selection.keeps(n) and selection.keeps_layer(n)}
        for base in bases
    )
    if first.keys() != second.keys():
        # A tied head is the same weight, whether or not a file holds it.
        for own, other, base in ((first, second, bases[0]), (second, first, bases[1])):
            stored = filter(None, (base.stored.get(base.memory_name(name)) for name in other))
            own.update({name: base.all_tensors[name] for name in stored if name not in base.tensors})
        second = _align_names(first, second, bases[0].memory_name, bases[1].memory_name)
    return first, second


def _align_names(
    first: Mapping[str, Value],
    second: Mapping[str, Value],
    first_key: Callable[[str], str],
    second_key: Callable[[str], str],
) -> dict[str, Value]:
    """`second`, under `first`'s names wherever the keys say that two names mean the same."""
    spare = {first_key(name): name for name in first if name not in second}
    names = {name: name if name in first else spare.pop(second_key(name), name) for name in second}
    moved = [(old, new) for old, new in names.items() if old != new]
    for old, new in moved[:1]:
        note(Code.NAMES_MOVED, f"{len(moved):,} names are spelled differently, as in {new} and {old}")
    return {names[name]: value for name, value in second.items()}


def _compare_tensors(report: DiffReport, pair: TensorPair, options: DiffOptions) -> None:
    (first, second), rtol = pair, _choose_rtol(options, bool(report.updates))
    shared = _list_shared(report, first, second)

    def compare(name: str) -> TensorChange | None:
        return _compare_tensor(name, first[name], second[name], options.atol, rtol)

    sizes = [first[name].nbytes for name in shared]
    changes = list(filter(None, map_with_progress("comparing", compare, shared, sizes, options.jobs)))
    if recast := sum(first[name].dtype != second[name].dtype for name in shared):
        note(Code.OTHER_DTYPE, f"{recast:,} tensors have another dtype, and are compared by value")
    report.changed += changes
    report.same += len(shared) - len(changes)


def _list_shared(report: DiffReport, first: Collection[str], second: Collection[str]) -> list[str]:
    """List the names that both have, and report the others."""
    report.added += [name for name in second if name not in first]
    report.removed += [name for name in first if name not in second]
    return [name for name in first if name in second]


def _compare_tensor(name: str, a: TensorRef, b: TensorRef, atol: float, rtol: float) -> TensorChange | None:
    if a.shape != b.shape:
        return TensorChange(name, cause=f"{list(a.shape)} → {list(b.shape)}")
    if has_same_bytes(a, b):
        return None
    cause = None if a.dtype == b.dtype else f"{a.dtype.name} → {b.dtype.name}"
    if min(a.dtype.bits, b.dtype.bits) < 8:
        return TensorChange(name, cause=cause or "other bytes")
    distance = measure_tensor_distance(a, b, atol, rtol)
    return (
        None if distance.within_tolerance else TensorChange(name, distance.largest, distance.relative, cause)
    )


def _compare_updates(report: DiffReport, a: Adapter, b: Adapter, options: DiffOptions) -> TensorPair:
    """Compare each module's effective update, and return what is left to compare as tensors."""
    report.mode = "updates"
    if a.dialect.for_diffusion != b.dialect.for_diffusion:
        a, b = standardise_names(a), standardise_names(b)
    first, second = a.updates, b.updates
    if first.keys().isdisjoint(second) and a.dialect != b.dialect:  # Only one names its component.
        second = _align_names(first, second, _strip_component, _strip_component)
    tensors = [{name: saved.tensor for name, saved in adapter.saved.items()} for adapter in (a, b)]
    comparable = {}
    for module in _list_shared(report, first, second):
        pair = first[module], second[module]
        if len({update.token_indices for update in pair if update.token_indices}) > 1:
            report.changed.append(TensorChange(module, cause="other token indices"))
        elif not all(map(_has_product, pair)):
            for side, update in zip(tensors, pair, strict=True):
                side |= {f"{module}.{role}": tensor for role, tensor in update.tensors().items()}
        elif not pair[0].fits(pair[1].shape):
            report.changed.append(
                TensorChange(module, cause=f"{list(pair[0].shape)} → {list(pair[1].shape)}")
            )
        else:
            comparable[module] = pair
            for side, update in zip(tensors, pair, strict=True):
                side |= _list_extra_tensors(module, update)
    _measure_updates(report, comparable, options)
    if a.initialisation != b.initialisation and any(
        f.code == Code.RESIDUAL_BASE for x in (a, b) for f in x.faults
    ):
        report.changed.append(
            TensorChange("init_lora_weights", cause=f"{a.initialisation} → {b.initialisation}")
        )
    return tensors[0], tensors[1]


def _measure_updates(
    report: DiffReport, pairs: dict[str, tuple[Update, Update]], options: DiffOptions
) -> None:
    distances = parallel_map(lambda pair: measure_update_distance(*pair), list(pairs.values()), options.jobs)
    for module, (norm_a, norm_b, distance, cosine) in zip(pairs, distances, strict=True):
        differs = not distance <= options.atol + _choose_rtol(options, True) * norm_b
        relative = distance / max(norm_a, norm_b) if distance else 0.0
        report.updates.append(UpdateChange(module, norm_a, norm_b, relative, cosine, differs))
        report.same += not differs


def _compare_settings(a: Adapter, b: Adapter) -> list[TensorChange]:
    """Compare two configs. Where an effect cannot be computed, equal tensors prove nothing without that."""

    def value(adapter: Adapter, field: str) -> object:
        stated = adapter.config.get(field) or None
        is_names = isinstance(stated, list) and all(isinstance(item, str) for item in stated)
        return sorted(stated) if stated and is_names else stated

    ignored = (*IRRELEVANT, "base_model_name_or_path", "revision", "peft_version", "auto_mapping")
    return [
        TensorChange(field, cause=f"{value(a, field)!r:.60} → {value(b, field)!r:.60}")
        for field in a.config | b.config
        if field not in ignored and value(a, field) != value(b, field)
    ]


def _strip_component(module: str) -> str:
    return module.removeprefix("transformer.").removeprefix("unet.")


def _has_product(update: Update) -> bool:
    return update.is_additive or update.as_lora() is not None


def _list_extra_tensors(module: str, update: Update) -> dict[str, TensorRef]:
    extras = {}
    if (lora := update.as_lora()) and lora.magnitude is not None:
        extras[f"{module}.magnitude"] = lora.magnitude
    if (on_bias := update.on_bias()) and (dense := on_bias.as_dense()):
        extras[f"{module}.bias update"] = dense
    return {name: views.reshape(tensor, (tensor.numel,)) for name, tensor in extras.items()}
