"""What `inspect` reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from adapterctl.commands.report import Report
from adapterctl.errors.findings import Finding
from adapterctl.plan.receipt import ReceiptMerge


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
    """What it holds: `model`, `pipeline`, `adapter`, `wrapped model` for both in one, or a `run`."""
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
    """With `--base`, how the adapter fits that model."""
    keys: list[TensorInfo] | None = None
    """With `--keys`, every tensor."""
    stats: list[UpdateSize] | None = None
    """With `--stats`, the size of each update."""
    hash: str | None = None
    """With `--stats`, the hash by which a receipt would list the adapter."""
    checkpoints: list[RunStep] = field(default_factory=list)
    """The checkpoints of a run folder, in the order of training."""
    receipt: list[ReceiptMerge] = field(default_factory=list)
    """The merges that a model's receipt lists, oldest first."""
