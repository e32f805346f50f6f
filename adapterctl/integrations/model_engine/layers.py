"""One adapter, put on a skeleton by peft. Its layers can then be merged one at a time."""

import contextlib
import dataclasses
import io
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

from adapterctl.adapters.adapter import Adapter, Fault, SavedTensor
from adapterctl.adapters.names import PEFT_PREFIX, is_under, parents, unwrapped
from adapterctl.checks.faults import require_sound
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.diffusion.names import make_collision_error
from adapterctl.dialects.peft import config as peft_fields
from adapterctl.dialects.peft import writer as peft_writer
from adapterctl.dialects.peft.config import LAST_TO_DOUBLE, PeftConfig
from adapterctl.dialects.peft.keys import parse_key
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.integrations.model_engine.skeleton import (
    LayerMemory,
    MemoryLayout,
    Values,
    fill_with_blanks,
    make_blank,
)
from adapterctl.integrations.pretrained import explain_failures
from adapterctl.integrations.tensors import to_torch
from adapterctl.tensors import TensorRef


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
