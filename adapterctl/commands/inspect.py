"""`inspect`: what a checkpoint is, from its headers."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import layer_of, number_ranges, pattern_of
from adapterctl.architectures.diffusion.registry import is_denoiser_module, name_release
from adapterctl.architectures.diffusion.rules import find_owner
from adapterctl.architectures.part import Part
from adapterctl.checks.adapter import find_value_faults
from adapterctl.checks.faults import explain
from adapterctl.checks.model import check_empty_tensors
from adapterctl.commands import options as shared
from adapterctl.commands.command import Report, command, reading_files
from adapterctl.commands.inputs import make_reader
from adapterctl.commands.options import Flag
from adapterctl.compute.statistics import measure_update_norm
from adapterctl.containers.checkpoint import Checkpoint, Source
from adapterctl.containers.gguf import list_block_types
from adapterctl.containers.sources import (
    Located,
    SavedStep,
    find_best_step,
    has_weights,
    list_library,
    list_steps,
    locate,
    open_in,
)
from adapterctl.dialects.diffusion.names import (
    is_for_diffusion,
    list_families,
    split_prefix,
    standardise_names,
)
from adapterctl.dialects.peft.companions import open_companions
from adapterctl.dialects.peft.keys import adapter_names
from adapterctl.dialects.registry import detect, is_plain_model, read_adapter
from adapterctl.errors import AdapterctlError, Code, InputError, UsageError
from adapterctl.errors.findings import Finding, convert_error, keep_log, log, note
from adapterctl.execution.threads import parallel_map
from adapterctl.models.model import Model, find_networks, open_local_base, open_pipeline
from adapterctl.plan.provenance import (
    ReceiptMerge,
    find_training_base,
    find_training_steps,
    list_trigger_words,
)
from adapterctl.storage.files import Folder
from adapterctl.storage.names import ADAPTER_CONFIG, PIPELINE_INDEX
from adapterctl.storage.text import read_json_object
from adapterctl.surgery.reader import Reader
from adapterctl.surgery.receipts import hash_adapter, hash_tensor, review_receipt
from adapterctl.surgery.targets import bind_everywhere
from adapterctl.surgery.verdict import bind_to_named_base

# One file's alphas say nothing of another's.
_IN_VALUES = (Code.NOT_FINITE, Code.ZERO_ALPHA)
_SETTINGS = ("lora_adapter_metadata", "adapter_config")
_READ_ENTRIES = ("modelspec.architecture", "ss_base_model_version", *_SETTINGS)


@dataclass
class LibraryRow:
    path: str
    """The file's path in the folder."""
    model: str | None = None
    """The model that it fits."""
    kind: str | None = None
    """The kind of its updates, or `model` if it is no adapter."""
    ranks: list[int] = field(default_factory=list)
    """The different ranks that its modules have."""
    size_bytes: int = 0
    """The size of its tensors."""
    trigger_words: list[str] = field(default_factory=list)
    """The words that its header gives for prompts."""
    faults: list[str] = field(default_factory=list)
    """The codes of the errors that its header shows. `check` explains them."""
    duplicates: list[str] = field(default_factory=list)
    """The other files that hold the same tensors and settings."""


def name_model(adapter: Adapter) -> str | None:
    """Name the released model that an adapter's names and shapes fit."""
    if not (is_for_diffusion(adapter)):
        return adapter.base_model
    standard = adapter if adapter.families else standardise_names(adapter)
    shapes = {module: update.shape for module, update in standard.updates.items() if len(update.shape) > 1}
    names = {family.title: name_release(family, shapes) for family in list_families(standard)}
    return " or ".join([name for title, name in names.items() if name != title] or names) or None


def describe_library(members: Mapping[str, Located], reader: Reader) -> list[LibraryRow]:
    """Most files of a library have the names and shapes of some other, so each such table is read once."""
    rows: dict[str, LibraryRow] = {}
    known: dict[Hashable, LibraryRow] = {}
    alike: dict[Hashable, list[str]] = defaultdict(list)
    for path, member in members.items():
        try:
            with reading_files(), keep_log():
                checkpoint = open_in(member.folder, member.name)
                table = hash(
                    frozenset((name, t.dtype.code, t.shape) for name, t in checkpoint.tensors.items())
                )
                key = table, member.name is None and path, *map(checkpoint.metadata.get, _READ_ENTRIES)
                known[key] = known.get(key) or _describe_table(checkpoint, reader)
                rows[path] = replace(
                    known[key], path=path, trigger_words=list_trigger_words(checkpoint.metadata)
                )
                config = member.name is None and str(checkpoint.read_side_json(ADAPTER_CONFIG))
                settings = config, *map(checkpoint.metadata.get, _SETTINGS)
                alike[table, settings, _sample_values(checkpoint)].append(path)
        except AdapterctlError as error:
            rows[path] = LibraryRow(path, faults=[error.code])
    for paths in (paths for paths in alike.values() if len(paths) > 1):
        hashes = {path: _hash_values(members[path]) for path in paths}
        for path in paths:
            rows[path].duplicates = [
                other for other in paths if other != path and hashes[other] == hashes[path]
            ]
    return list(rows.values())


def _describe_table(checkpoint: Checkpoint, reader: Reader) -> LibraryRow:
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    if is_plain_model(checkpoint):
        return LibraryRow("", kind="model", size_bytes=size)
    adapter = reader.read(checkpoint)
    updates, codes = adapter.updates.values(), dict.fromkeys(fault.code for fault in adapter.faults)
    return LibraryRow(
        "",
        name_model(adapter),
        ", ".join(dict.fromkeys(update.label for update in updates)) or adapter.method.lower(),
        sorted({update.rank for update in updates if update.rank}),
        size,
        faults=[code for code in codes if code.severity == "error" and code not in _IN_VALUES],
    )


def _sample_values(checkpoint: Checkpoint) -> bytes:
    """Read a few values, which tell most files apart. Both factors are among the last three names."""
    tensors = [checkpoint.tensors[name] for name in sorted(checkpoint.tensors)[-3:]]
    return b"".join(tensor.read(0, min(64, tensor.nbytes)) for tensor in tensors)


def _hash_values(member: Located) -> list[bytes]:
    tensors = open_in(member.folder, member.name).tensors
    return [hash_tensor(tensors[name]) for name in sorted(tensors)]


@dataclass(frozen=True)
class InspectOptions(shared.ReaderOptions):
    path: Annotated[Source, Flag("An adapter, a model, a run or a folder of LoRA files.", "PATH")]
    _: KW_ONLY
    base: shared.BaseModel = None
    keys: Annotated[bool, Flag("List every tensor.")] = False
    stats: Annotated[bool, Flag("Read the values, and show the size of each module's update.")] = False


@dataclass
class ModuleGroup:
    pattern: str
    """The name that these modules share, with `*` for the layer's number."""
    count: int
    """The number of modules."""
    layers: str
    """Their layers, as ranges of numbers."""
    kind: str
    """The kind of their updates."""
    rank: int | None
    """Their rank, if the kind has one."""
    alpha: float | None
    """Their alpha, if the kind has one and it is known."""
    scale: float | None
    """The factor that multiplies each update, if it is known."""


@dataclass
class TensorInfo:
    name: str
    """The tensor's name."""
    dtype: str
    """The type of its elements."""
    shape: list[int]
    """Its size along each axis."""


@dataclass
class Component:
    name: str
    """Its folder in the pipeline."""
    architecture: str | None
    """The class that its config names."""
    parameters: int
    """The number of values in its tensors."""
    size_bytes: int
    """The size of its tensors."""


@dataclass
class BaseFit:
    path: str
    """The base's path or Hub id."""
    modules: int
    """The number of modules that the adapter updates."""
    bound: int
    """How many of them were found in the base."""
    moves: list[str]
    """The changes of prefix that were needed to find them."""


@dataclass
class UpdateSize:
    module: str
    """The module's name."""
    group: str
    """That name with `*` for the layer's number."""
    layer: int | None
    """The layer's number, if the name has one."""
    norm: float | None
    """The Frobenius norm of the update. It is null where that depends on the base, or is not finite."""


@dataclass
class RunStep:
    step: int
    """The number of training steps before it was saved."""
    path: str
    """The checkpoint's folder."""
    best: bool = False
    """True for the one that `--checkpoint best` chooses."""
    train_loss: float | None = None
    """The last training loss that was logged up to this step."""
    eval_loss: float | None = None
    """The loss of the evaluation at this step, if there was one."""
    update_norm: float | None = None
    """The Frobenius norm of all its updates together. It is null for a whole model."""
    findings: list[Finding] = field(default_factory=list)
    """What is wrong with it."""


@dataclass(kw_only=True)
class InspectReport(Report):
    path: str = ""
    """The input's path or Hub id."""
    format: str = ""
    """The container that holds the tensors, such as `safetensors`."""
    content: str = "model"
    """What it holds: `model`, `pipeline`, `adapter`, `wrapped model` for both, `run` or `library`."""
    dialect: str | None = None
    """The dialect that an adapter's keys are in."""
    method: str | None = None
    """An adapter's method, as peft's `peft_type` names it."""
    base_model: str | None = None
    """The base that an adapter's config names."""
    task_type: str | None = None
    """The task that an adapter's config names."""
    model_type: str | None = None
    """The `model_type` in a model's config."""
    architectures: list[str] = field(default_factory=list)
    """The classes that a model's config names."""
    families: list[str] = field(default_factory=list)
    """The families of diffusion models that an adapter or a model fits, as `--family` names them."""
    components: list[Component] = field(default_factory=list)
    """The models of a pipeline."""
    quantization: str | None = None
    """The `quant_method` in a quantized model's config."""
    adapter_names: list[str] = field(default_factory=list)
    """The adapter names that the keys carry."""
    alpha_source: str | None = None
    """Where an adapter's alpha was taken from."""
    weight_files: list[str] = field(default_factory=list)
    """The files that the tensors were read from."""
    tensor_count: int = 0
    """The number of tensors."""
    parameters: int = 0
    """The number of values in all tensors."""
    size_bytes: int = 0
    """The size of all tensors."""
    dtypes: dict[str, int] = field(default_factory=dict)
    """The number of tensors of each type."""
    layers: str = ""
    """The layers that a model has or an adapter updates, as ranges of numbers."""
    targets: list[str] = field(default_factory=list)
    """The short names of the modules that an adapter updates, such as `q_proj`."""
    groups: list[ModuleGroup] = field(default_factory=list)
    """Those modules, in groups that differ only in their layer."""
    extra_tensors: list[TensorInfo] = field(default_factory=list)
    """The tensors that an adapter saves whole, beside its updates."""
    companions: list[str] = field(default_factory=list)
    """The further weight files that belong to an adapter, such as `vit.safetensors`."""
    base: BaseFit | None = None
    """How the adapter fits the model of `--base`, or the one that its config names if that is at hand."""
    keys: list[TensorInfo] | None = None
    """With `--keys`, every tensor."""
    stats: list[UpdateSize] | None = None
    """With `--stats`, the size of each update."""
    hash: str | None = None
    """With `--stats`, the hash by which a receipt would list the adapter."""
    checkpoints: list[RunStep] = field(default_factory=list)
    """The checkpoints of a run folder, in the order of training."""
    library: list[LibraryRow] = field(default_factory=list)
    """The files of a folder of LoRAs."""
    header: dict[str, str] = field(default_factory=dict)
    """The entries of a safetensors header."""
    trigger_words: list[str] = field(default_factory=list)
    """The words that the header gives for prompts."""
    training_base: str | None = None
    """The model that the header says it was trained on."""
    training_steps: int | None = None
    """The number of training steps that the header states."""
    model: str | None = None
    """The released model that a diffusion adapter fits, such as `SDXL`."""
    receipt: list[ReceiptMerge] = field(default_factory=list)
    """The merges that a model's receipt lists, oldest first."""

    @property
    def ok(self) -> bool:
        return not any(row.faults for row in self.library)


@command(InspectOptions)
def inspect(options: InspectOptions) -> InspectReport:
    """Describe an adapter, a model or a run folder. Only `stats` and a run's rows read tensor values."""
    reader = make_reader(options)
    folder, file_name = locate(options.path, options.revision)
    source = Located(options.path, folder, file_name)
    if pipeline := open_pipeline(source):
        _refuse_adapter_flags(folder.label, options)
        return _describe_pipeline(pipeline, options.keys)
    if members := list_library(source):
        hint = "Name one of its files, or use `adapterctl check`."
        options.refuse_flags(["base", "keys", "stats"], f"{folder.label} holds several LoRAs", hint)
        return InspectReport(path=folder.label, content="library", library=describe_library(members, reader))
    steps = [] if file_name or reader.reading.checkpoint else list_steps(folder)
    if not steps:
        return _describe_checkpoint(source, reader, options)
    if has_weights(folder) or options.adapter_name in folder.folders():
        report = _describe_checkpoint(source, reader, options)
    else:
        options.refuse_flags(["keys"], f"{folder.label} is a run", "Add --checkpoint last.")
        report = InspectReport(path=folder.label, content="run")
    report.checkpoints = list(_describe_steps(folder, steps, reader, options.stats))
    return report


def _describe_checkpoint(source: Source, reader: Reader, options: InspectOptions) -> InspectReport:
    reading = reader.options_for(checkpoint := reader.open_checkpoint(source))
    if checkpoint.tensors and detect(checkpoint) is None:
        _refuse_adapter_flags(checkpoint.label, options)
        return _describe_model(Model.of(checkpoint).stored, options.keys)
    report = _describe_files(checkpoint, list(open_companions(checkpoint).values()), options.keys)
    report.adapter_names = adapter_names(checkpoint.tensors)
    if len(report.adapter_names) > 1 and reading.adapter_name is None:
        reading = replace(reading, adapter_name=report.adapter_names[0])
        note(
            Code.INPUT_CHOSEN,
            f"this describes the adapter {reading.adapter_name}; --adapter-name picks another",
        )
    adapter = read_adapter(checkpoint, reading)
    _add_adapter(report, adapter)
    if options.base is not None or bind_to_named_base(adapter):
        report.base, findings = _describe_fit(adapter, reader)
        log(findings)
    if options.stats:
        report.stats, report.hash = _measure_updates(adapter), hash_adapter(adapter)
        log(explain(adapter, find_value_faults(adapter)))
    return report


def _refuse_adapter_flags(label: str, options: InspectOptions) -> None:
    hint = "`adapterctl diff` compares two models."
    options.refuse_flags(["base", "stats", "scale"], f"{label} is a plain model", hint)


def _describe_pipeline(model: Model, with_keys: bool) -> InspectReport:
    assert model.folder is not None
    report = _describe_files(model.as_checkpoint(), [], with_keys)
    report.content = "pipeline"
    report.architectures = [str(read_json_object(model.folder.file(PIPELINE_INDEX)).get("_class_name"))]
    report.families = list(dict.fromkeys(family.name for one in model.networks for family in one.families))
    for part in model.parts:
        own, name = _describe_model(part, False), part.folder.rstrip("/")
        report.components.append(
            Component(name, next(iter(own.architectures), None), own.parameters, own.size_bytes)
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
        header=checkpoint.metadata,
        trigger_words=list_trigger_words(checkpoint.metadata),
        training_base=find_training_base(checkpoint.metadata),
        training_steps=find_training_steps(checkpoint.metadata),
    )


def _describe_model(base: Part, with_keys: bool) -> InspectReport:
    checkpoint, report = base.checkpoint, _describe_files(base.checkpoint, [], with_keys)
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
    report.layers = _describe_layers(checkpoint.tensors)
    if not base.model_type and any(
        is_denoiser_module(split_prefix(find_owner(name))[1]) for name in checkpoint.tensors
    ):
        report.families = [family.name for model in find_networks(base, "") for family in model.families]
    report.receipt = review_receipt(checkpoint)
    log(check_empty_tensors(checkpoint))
    return report


def _add_adapter(report: InspectReport, adapter: Adapter) -> None:
    report.content = "wrapped model" if adapter.holds_base else "adapter"
    report.dialect, report.method = adapter.dialect.name, adapter.method
    report.base_model = adapter.base_model
    report.task_type, report.alpha_source = adapter.config.get("task_type"), adapter.alpha_source
    if is_for_diffusion(adapter):
        report.families = list(adapter.families or standardise_names(adapter).families)
        report.model = name_model(adapter)
    log(explain(adapter))
    report.targets = sorted({_shorten_name(module) for module in adapter.updates})
    report.layers = _describe_layers(adapter.updates)
    report.companions = sorted({saved.companion for saved in adapter.saved.values() if saved.companion})
    report.extra_tensors = [
        TensorInfo(name, saved.tensor.dtype.name, list(saved.tensor.shape))
        for name, saved in adapter.saved.items()
        if saved.role == "module" or not adapter.holds_base
    ]
    groups = defaultdict(list)
    for module, update in adapter.updates.items():
        groups[pattern_of(module), update.label, update.rank, update.alpha, update.scale].append(module)
    scale_known = all(fault.code != Code.NO_ALPHA for fault in adapter.faults)
    for (pattern, kind, rank, alpha, scale), modules in groups.items():
        strength = (alpha, scale) if scale_known else (None, None)
        report.groups.append(
            ModuleGroup(pattern, len(modules), _describe_layers(modules), kind, rank, *strength)
        )
    report.groups.sort(key=lambda group: group.pattern)


def _describe_layers(names: Iterable[str]) -> str:
    return number_ranges(layer for name in names if (layer := layer_of(name)) is not None)


def _shorten_name(module: str) -> str:
    segments = module.split(".")
    return ".".join(segments[-2:]) if segments[-1].isdigit() else segments[-1]


def _describe_fit(adapter: Adapter, reader: Reader) -> tuple[BaseFit, list[Finding]]:
    model = (reader.base is None and open_local_base(adapter)) or reader.open_base(adapter)
    bindings = bind_everywhere(adapter, model)
    count = sum(module in binding.names for binding in bindings for module in binding.adapter.updates)
    moves = [str(move) for binding in bindings for move in binding.moves]
    fit = BaseFit(model.label, sum(len(binding.adapter.updates) for binding in bindings), count, moves)
    return fit, explain(adapter, [fault for binding in bindings for fault in binding.faults], model.label)


def _measure_updates(adapter: Adapter) -> list[UpdateSize]:
    norms = parallel_map(measure_update_norm, list(adapter.updates.values()))
    pairs = zip(adapter.updates, norms, strict=True)
    return [UpdateSize(module, pattern_of(module), layer_of(module), norm) for module, norm in pairs]


def _describe_steps(run: Folder, steps: list[SavedStep], reader: Reader, stats: bool) -> Iterator[RunStep]:
    reads_values = stats or run.path is not None
    if not reads_values:
        note(
            Code.VALUES_UNREAD, "the checkpoints are not on this machine, so only --stats reads their values"
        )
    best = None
    try:
        best = find_best_step(run, steps)[0]
    except InputError as error:
        note(Code.NO_BEST_CHECKPOINT, f"none is marked as the best, because {error.message}")
    for saved in steps:
        row = RunStep(saved.step, saved.folder.label, best=saved is best)
        try:
            row.train_loss, row.eval_loss = saved.train_loss, saved.eval_loss
        except InputError as error:
            row.findings.append(convert_error(row.path, error).with_severity("warning"))
        yield _add_weights(row, saved.folder, reader, reads_values)


def _add_weights(row: RunStep, folder: Folder, reader: Reader, reads_values: bool) -> RunStep:
    """Add what a step's weights show. One that cannot be read, as while it is being saved, gets a fault."""
    try:
        with reading_files():
            checkpoint = reader.open_checkpoint(Located(folder.label, folder, None))
            if checkpoint.tensors and detect(checkpoint) is None:
                return row
            adapter = reader.read(checkpoint)
            findings = explain(
                adapter, [*adapter.faults, *(find_value_faults(adapter) if reads_values else ())]
            )
            sizes = _measure_updates(adapter) if reads_values else []
    except AdapterctlError as error:
        if isinstance(error, UsageError) or error.code.startswith("hub-"):
            raise
        return replace(row, findings=[*row.findings, convert_error(row.path, error)])
    if reader.base is not None:
        findings += _describe_fit(adapter, reader)[1]
    norms = [size.norm for size in sizes if size.norm is not None]
    return replace(row, update_norm=math.hypot(*norms) if norms else None, findings=row.findings + findings)
