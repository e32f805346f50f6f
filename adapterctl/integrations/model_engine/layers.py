"""Adapters that peft puts on a skeleton and merges layer by layer, in place of the formulas of a plan."""

import contextlib
import dataclasses
import io
import logging
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

from adapterctl.adapters.adapter import Adapter, Fault, SavedTensor
from adapterctl.adapters.names import PEFT_PREFIX, is_under, parents, unwrapped
from adapterctl.adapters.update import Device, Formula, Matrix, Update
from adapterctl.architectures.language.moves import Move
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding, Placement, bind
from adapterctl.checks.faults import require_sound
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.diffusion.names import make_collision_error
from adapterctl.dialects.peft import config as peft_fields
from adapterctl.dialects.peft import writer as peft_writer
from adapterctl.dialects.peft.config import LAST_TO_DOUBLE, PeftConfig
from adapterctl.dialects.peft.keys import parse_key
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.execution.tasks import Batch, BatchTensor
from adapterctl.integrations.model_engine.skeleton import (
    LayerMemory,
    MemoryLayout,
    Values,
    build_skeleton,
    fill_with_blanks,
    make_blank,
)
from adapterctl.integrations.pretrained import explain_failures
from adapterctl.integrations.tensors import to_torch
from adapterctl.plan.merged_model import Effects
from adapterctl.quantization import as_computed
from adapterctl.storage.files import InputFile
from adapterctl.tensors import F32, Shape, TensorRef


class PeftInput(NamedTuple):
    config: Any
    tensors: dict[str, TensorRef]
    """By key, as peft saves them."""


def make_peft_input(adapter: Adapter, ignore_fields: Collection[str]) -> PeftInput:
    """The config and tensors for peft: as they are if peft saved them, or else as it would have."""
    codes = {fault.code for fault in adapter.faults}
    if Code.NO_FORMULA in codes or (
        adapter.dialect.loaded_by_peft and adapter.configured_modules and Code.WRAPPED_KEYS not in codes
    ):
        values, saved = adapter.config, {saved.source for saved in adapter.saved.values()}
        tensors = {
            _standardise_key(k): tensor for k, tensor in adapter.checkpoint.tensors.items() if k not in saved
        }
        if len(tensors) < len(adapter.checkpoint.tensors.keys() - saved):
            raise make_collision_error(adapter, [])
    else:
        spelled = peft_writer.write(adapter, WriteOptions())
        values = spelled.config
        tensors = {key: tensor for key, tensor in spelled.tensors.items() if parse_key(key).part == "update"}
    return PeftInput(_build_config(adapter, values, ignore_fields), tensors)


def set_aside_whole(adapter: Adapter, given: PeftInput, model_names: Collection[str]) -> Adapter:
    """Move the model's own tensors out of `given`: they replace the base's with no help from peft.

    The reader has done so for the methods that it knows. Returns the adapter with nothing but these.
    """
    whole = dataclasses.replace(adapter, updates={}, saved=dict(adapter.saved), faults=[])
    config = PeftConfig(adapter.config, adapter.label)
    for source in list(given.tensors):
        key = parse_key(source)
        if key.part == "plain" and key.name in model_names:
            is_copy = not key.depth and config.saved_module(key.name) is not None
            whole.add_saved(
                key.name, SavedTensor(given.tensors.pop(source), source, "module" if is_copy else "base")
            )
    require_sound(whole)
    return whole


def _standardise_key(key: str) -> str:
    """A key with peft's prefix. Tensors that all layers share lie directly under `base_model.`."""
    name = unwrapped(key)
    return name if name.startswith("base_model.") else PEFT_PREFIX + name


def _build_config(adapter: Adapter, values: dict[str, Any], ignore_fields: Collection[str]) -> Any:
    method = values.get("peft_type") or adapter.method
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(method)
    if config_class is None:
        raise UnsupportedError(
            f"{adapter.label}: peft {peft.__version__} has no method {method}",
            code=Code.UNKNOWN_METHOD,
            hint="Upgrade it: pip install --upgrade peft",
        )
    known = {field.name for field in dataclasses.fields(config_class) if field.init}
    unknown = {name for name in values.keys() - known - {*ignore_fields} if not peft_fields.is_known(name)}
    require_sound(
        adapter,
        [
            Fault(Code.UNKNOWN_FIELD, f, f"is {values[f]!r:.60}")
            for f in sorted(unknown)
            if peft_fields.is_set(values[f])
        ],
    )
    settings = {field: value for field, value in values.items() if field in known}
    # Trainable parameters are the ones that the file must hold.
    settings |= {"task_type": None, "inference_mode": False}
    if method == "LORA" and not settings.get("peft_version"):
        settings["peft_version"] = LAST_TO_DOUBLE  # As peft assumes of a saved config that names no release.
    if peft_fields.changes_base(adapter.initialisation):
        settings["init_lora_weights"] = True  # The base is already the residual one.
    hint = "Correct the file, or pass another with --config."
    with explain_failures(InputError, f"{adapter.label}: peft refuses its config", Code.BAD_CONFIG, hint):
        return config_class(**settings)


# These derive a shared basis from all the targeted weights, before they make any layer.
_READS_ALL_TARGETS = ("FROD",)


@dataclass(eq=False)
class Layer:
    path: str
    parameters: list[str]
    """The base's, by their whole names in memory."""
    shifts: Values = field(default_factory=dict)
    """What peft added to them when it made the layer, as KaSA does."""


class AppliedAdapter:
    def __init__(
        self, adapter: Adapter, model: Any, tensors: Mapping[str, TensorRef], base_label: str
    ) -> None:
        """`tensors` are the base's, by stored name, or those that adapters saved in their places."""
        self.adapter, self.layout = adapter, MemoryLayout(model, tensors)
        self.layers: list[Layer] = []
        self._model, self._tensors, self._base_label = model, tensors, base_label
        fill_with_blanks(model, self.layout.shapes)
        self._names = dict.fromkeys(model.state_dict())
        self._inside: dict[str, list[str]] = {}
        for name in self._names:
            for path in parents(name):
                self._inside.setdefault(path, []).append(name)
        self._shifts: Values = {}
        self._faults: list[Fault] = []

    def load(self, given: PeftInput, store: LayerMemory) -> None:
        """Put the adapter on the model. Raises unless each tensor finds a place, and each place a tensor."""
        with self._explain_failures("apply it to"):
            # Some methods draw progress bars of their own.
            with self._feed_weights(given.config, store), contextlib.redirect_stderr(io.StringIO()):
                wrapped = peft.get_peft_model(self._model, given.config).eval()
            wrapped.base_model._check_merge_allowed()
            self._find_layers()
            self._require_sound()
            self._set_tensors(wrapped, given.tensors)
            self._require_sound()

    def merge(self, layer: Layer, stored: Values) -> Values:
        """The stored tensors of `layer` after its merge, which uses up both arguments."""
        with self._explain_failures("merge it into"):
            values = self.layout.to_memory(layer.parameters, stored)
            module = self._model.get_submodule(layer.path)
            for name in layer.parameters:
                self._find_weight(name).data = (
                    values[name] + layer.shifts[name] if name in layer.shifts else values[name]
                )
            if hasattr(module, "unload_and_optionally_merge_module"):
                module = module.unload_and_optionally_merge_module(True, False, None)
            else:
                module.merge()
                module = module.get_base_layer()
            merged = {f"{layer.path}.{name}": value for name, value in module.state_dict().items()}
            if new := sorted(merged.keys() - self._names.keys()):
                raise UnsupportedError(
                    f"merging {self.adapter.label} makes tensors that {self._base_label} has no place for",
                    code=Code.NOT_MERGEABLE,
                    details=new,
                    hint="Serve it as an adapter, with peft.",
                )
            for name in layer.parameters:
                # Another module may be tied to it.
                self._find_weight(name).data = make_blank(values[name].shape)
                values[name] = merged[name].float()
            self._model.set_submodule(layer.path, torch.nn.Identity())
            return self.layout.to_files(values)

    @contextlib.contextmanager
    def _feed_weights(self, config: Any, store: LayerMemory) -> Iterator[None]:
        """Have each layer hold its weights while peft wraps it: many methods start from their values."""
        tuner = peft.PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type]
        paths = {module: path for path, module in self._model.named_modules()}

        class Feeding(tuner):  # type: ignore[misc, valid-type]
            def _create_and_replace(
                inner, config: Any, name: str, target: Any, *arguments: Any, **others: Any
            ) -> None:
                plain = target.get_base_layer() if isinstance(target, BaseTunerLayer) else target
                with self._hold_weights([paths[plain]] if plain in paths else [], store):
                    super()._create_and_replace(config, name, target, *arguments, **others)

            def _pre_injection_hook(inner, model: Any, config: Any, name: str) -> None:
                targets = []
                if config.peft_type in _READS_ALL_TARGETS:
                    config = inner._prepare_adapter_config(config, inner.get_model_config(model))
                    targets = [p for p in paths.values() if inner._check_target_module_exists(config, p)]
                with self._hold_weights(targets, store):
                    super()._pre_injection_hook(model, config, name)

        peft.PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type] = Feeding
        try:
            yield
        finally:
            peft.PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type] = tuner

    @contextlib.contextmanager
    def _hold_weights(self, paths: list[str], store: LayerMemory) -> Iterator[None]:
        names = [name for path in paths for name in self._inside.get(path, ())]
        self._faults += self._find_unusable(names)
        self._require_sound()
        stored = store.read({name: self._tensors[name] for name in self.layout.stored_names(names)})
        values = self.layout.to_memory(names, stored)
        for name in names:
            self._find_weight(name).data = values[name].clone()
        yield
        for name in names:
            weight, before = self._find_weight(name), values[name]
            if not torch.equal(weight.data, before):
                self._shifts[name] = weight.data - before
            weight.data = make_blank(before.shape)

    def _find_weight(self, name: str) -> torch.Tensor:
        """The base's own tensor, under whatever peft has put around it."""
        found = self._model
        for segment in name.split("."):
            found = getattr(found, segment)
            found = found.token_adapter if isinstance(found, TrainableTokensWrapper) else found
            found = found.get_base_layer() if isinstance(found, BaseTunerLayer) else found
        return found

    def _find_unusable(self, names: list[str]) -> Iterator[Fault]:
        for name in names:
            if name not in self.layout.shapes:
                yield Fault(Code.UNMATCHED, name, "is not in the base")
            elif packed := [
                n for n in self.layout.stored_names([name]) if not self._tensors[n].dtype.is_float
            ]:
                yield Fault(
                    Code.QUANTIZED_BASE, name, f"is {self._tensors[packed[0]].dtype.name} in the base"
                )

    def _find_layers(self) -> None:
        seen: set[str] = set()
        for path, module in list(self._model.named_modules()):
            if not seen.isdisjoint(parents(path)):
                continue
            names = self._inside.get(path, [])
            if isinstance(module, ModulesToSaveWrapper):
                seen.add(path)
                self._model.set_submodule(path, module.original_module)
                if not any(name in self.adapter.saved for name in names) and not self._is_left_out(path):
                    self._faults.append(
                        Fault(Code.CONFIG_MISMATCH, path, "is in modules_to_save, but not in the file")
                    )
            elif isinstance(module, (BaseTunerLayer, TrainableTokensWrapper)):
                seen.add(path)
                targeted = [
                    f"{path}.{m.parameter_name}" for m in module.modules() if "parameter_name" in vars(m)
                ]
                names = targeted or names
                self._faults += self._find_unusable(names)
                self.layers.append(
                    Layer(path, names, {n: self._shifts.pop(n) for n in names if n in self._shifts})
                )

    def _set_tensors(self, wrapped: Any, tensors: Mapping[str, TensorRef]) -> None:
        try:
            found = peft.set_peft_model_state_dict(wrapped, {k: _widen(t) for k, t in tensors.items()})
        except RuntimeError as error:
            misfits = re.findall(
                r"size mismatch for (\S+): .*?Size\((\[.*?])\).*?Size\((\[.*?])\)", str(error)
            )
            if not misfits:
                raise
            self._faults += [
                Fault(Code.SHAPE_MISMATCH, _strip_adapter_name(k), f"is {a}, where {b} fits", True)
                for k, a, b in misfits
            ]
            return
        self._faults += [
            Fault(Code.UNMATCHED, _strip_adapter_name(key), "has no place in the model")
            for key in found.unexpected_keys
        ]

        self._account_for_missing(wrapped, tensors, found.missing_keys)

    def _account_for_missing(
        self, wrapped: Any, tensors: Mapping[str, TensorRef], missing: list[str]
    ) -> None:
        """Drop each layer whose tensors were all left out on request. Any other gap is a fault."""
        state = wrapped.state_dict(keep_vars=True)
        saved = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
        absent = set(missing)
        loaded = {tensor.data_ptr() for key, tensor in state.items() if key not in absent}
        lacking = [
            unwrapped(_strip_adapter_name(key))
            for key in missing
            if parse_key(key).name not in self._names
            and (state[key].requires_grad or _strip_adapter_name(key) in saved)
            and state[key].data_ptr() not in loaded  # Layers may share a tensor.
        ]
        present = {path for key in tensors for path in parents(unwrapped(key))}
        dropped = {
            layer.path for layer in self.layers if layer.path not in present and self._is_left_out(layer.path)
        }
        self.layers = [layer for layer in self.layers if layer.path not in dropped]
        self._faults += [
            Fault(Code.CONFIG_MISMATCH, name, "follows from the config, but is not in the file")
            for name in lacking
            if dropped.isdisjoint(parents(name))
        ]

    def _is_left_out(self, path: str) -> bool:
        return any(is_under(unwrapped(key), path) for key in self.adapter.skipped)

    def _require_sound(self) -> None:
        require_sound(self.adapter, self._faults, self._base_label)

    @contextlib.contextmanager
    def _explain_failures(self, verb: str) -> Iterator[None]:
        failure = f"{self.adapter.label}: peft cannot {verb} {self._base_label}"
        hint = "`adapterctl check --base` may show why. Otherwise upgrade peft."
        with explain_failures(InputError, failure, Code.PEFT_REFUSED, hint, OSError), torch.no_grad():
            yield


def _widen(tensor: TensorRef) -> torch.Tensor:
    return to_torch(tensor).float() if tensor.dtype.is_float else to_torch(tensor)


def _strip_adapter_name(key: str) -> str:
    return re.sub(r"\.default(?=\.|$)", "", key)


_ADDITIVE = ("VERA", "VBLORA", "FOURIERFT", "RANDLORA", "SHIRA", "C3A", "WAVEFT", "GRALORA")


@contextlib.contextmanager
def make_repeatable() -> Iterator[None]:
    """Make torch give the same bytes on any number of processes and cores, and mute the libraries' advice."""
    threads, silenced = torch.get_num_threads(), logging.root.manager.disable
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_num_threads(threads)
        logging.disable(silenced)


def bind_with_peft(
    adapters: Sequence[Adapter],
    base: Part,
    store: LayerMemory,
    trust_remote_code: bool,
    ignore_fields: Collection[str],
) -> list[Binding]:
    """Each adapter's whole tensors, and what peft makes of the base under it and those before it."""
    inputs = [make_peft_input(adapter, ignore_fields) for adapter in adapters]
    models, bindings = [], []
    for adapter, given in zip(adapters, inputs, strict=True):
        keys = [*(unwrapped(key) for key in given.tensors if key.startswith(PEFT_PREFIX)), *adapter.saved]
        models.append(build_skeleton(base, adapter, keys, trust_remote_code))
        bindings.append(bind(set_aside_whole(adapter, given, models[-1].state_dict()), base, adapter.weight))
        require_sound(adapter, bindings[-1].faults, base.label)

    tensors = _apply_saved(bindings, base)
    turns = []
    for place, (binding, model, given) in enumerate(zip(bindings, models, inputs, strict=True)):
        applied = AppliedAdapter(binding.adapter, model, tensors, base.label)
        applied.load(given, store)
        turns += [_Turn(applied, layer, adapters[place].weight, place) for layer in applied.layers]
        names = [name for layer in applied.layers for name in layer.parameters]
        if {f"{model.base_model_prefix}.{name}" for name in applied.layout.stored_names(names)} & set(names):
            binding.moves.append(Move(model.base_model_prefix, ""))
    for batch in _group_into_batches(turns, tensors, store):
        # Each adapter's result is kept, so that rounding can be judged by each one's update.
        for place, name in dict.fromkeys((t.place, n) for t in batch.turns for n in t.stored_names):
            merged = BatchTensor(F32, batch.tensors[name].shape, batch, f"{place}:{name}")
            bindings[place].placements.append(
                (name, Placement(_Merged(values=merged, adds=_adds(adapters[place]))))
            )
    return bindings


def _adds(adapter: Adapter) -> bool:
    """Whether its effect is known to be the same on any weight."""
    has_formulas = adapter.updates and not adapter.faults
    return adapter.method in _ADDITIVE or bool(
        has_formulas and all(u.is_additive for u in adapter.updates.values())
    )


def _apply_saved(bindings: Sequence[Binding], base: Part) -> dict[str, TensorRef]:
    effects = Effects(bindings).by_tensor
    tensors = base.all_tensors | {name: effect.source for name, effect in effects.items()}
    for tie in base.ties:
        unstored = (name for name in tie.members if name not in base.tensors and name not in effects)
        tensors |= dict.fromkeys(unstored, tensors[tie.members[0]])
    return {name: as_computed(tensor) for name, tensor in tensors.items()}


class _Turn(NamedTuple):
    """One adapter's merge of one layer."""

    applied: AppliedAdapter
    layer: Layer
    weight: float
    place: int
    """The adapter's place in the merge."""

    @property
    def stored_names(self) -> list[str]:
        return self.applied.layout.stored_names(self.layer.parameters)


@dataclass(eq=False)
class _LayerBatch(Batch):
    store: LayerMemory
    tensors: dict[str, TensorRef] = field(default_factory=dict)
    turns: list[_Turn] = field(default_factory=list)
    held: Values = field(default_factory=dict)

    def files(self) -> Iterator[InputFile]:
        for turn in self.turns:
            checkpoint = turn.applied.adapter.checkpoint
            for names in checkpoint.shards.values():
                first = next((name for name in names if name in checkpoint.tensors), None)
                yield from checkpoint.tensors[first].files() if first else ()

    def fetch(self, keep: bool) -> None:
        self.held |= self.store.read(self.tensors, keep)

    def compute(self) -> None:
        latest = {name: name for name in self.tensors}
        for turn in self.turns:
            keys = {name: f"{turn.place}:{name}" for name in turn.stored_names}
            # peft merges in place, and an earlier adapter's result is still needed.
            before = {
                name: self.held.pop(old) if (old := latest[name]) in (name, key) else self.held[old].clone()
                for name, key in keys.items()
            }
            whole = turn.weight == 1
            merged = turn.applied.merge(
                turn.layer, before if whole else {n: v.clone() for n, v in before.items()}
            )
            for name, value in merged.items():
                self.held[keys[name]] = (
                    value if whole else before[name].lerp_(value, turn.weight)
                ).contiguous()
            latest |= keys

    def values(self, name: str) -> memoryview:
        return memoryview(self.held[name].reshape(-1).view(torch.uint8).numpy())

    def release(self) -> None:
        self.held.clear()


def _group_into_batches(
    turns: Sequence[_Turn], tensors: Mapping[str, TensorRef], store: LayerMemory
) -> list[_LayerBatch]:
    """Put layers that share a stored tensor into one batch, in the order of their adapters."""
    together: dict[str, dict[str, None]] = {}
    for turn in turns:
        names = dict.fromkeys(other for name in turn.stored_names for other in together.get(name, [name]))
        together |= dict.fromkeys(names, names)
    batches: dict[int, _LayerBatch] = {}
    for turn in turns:
        names = together[turn.stored_names[0]]
        batch = batches.setdefault(id(names), _LayerBatch(store, {name: tensors[name] for name in names}))
        batch.turns.append(turn)
    return list(batches.values())


@dataclass(frozen=True, kw_only=True)
class _Merged(Update):
    """An update whose result is already known."""

    kind = "merged"
    values: BatchTensor
    adds: bool

    @property
    def is_additive(self) -> bool:
        return self.adds

    @property
    def shape(self) -> Shape:
        return self.values.shape

    def tensors(self) -> dict[str, TensorRef]:
        return {"result of peft's merge": self.values}

    @property
    def label(self) -> str:
        return f"{self.kind} {self.values.name}"  # No two count as equal: neither can be read yet.

    def formula(self, device: Device, weight: float, transposed: bool) -> Formula:
        def apply(tile: Matrix, start: int) -> None:
            tile[:] = device.load(self.values, start, start + len(tile))

        return Formula(apply)
