"""An adapter, apart from how any file spells it and from the base that a checkpoint holds around it."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, NamedTuple

from adapterctl.adapters.kind import ModuleFault
from adapterctl.adapters.names import SIDE_MODELS, get_component, is_component, is_under
from adapterctl.adapters.update import Lora, ParameterLora, Update
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.errors import Code
from adapterctl.storage.text import as_section
from adapterctl.tensors import TensorRef

AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
"""peft's task types, and the transformers classes that serve them."""
HEAD_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
"""Those that add a trained head."""


class Fault(NamedTuple):
    """Something wrong with one tensor, module or field. `checks` explains faults by their code."""

    code: Code
    name: str
    cause: str = ""
    blames_base: bool = False
    """Whether it shows that the base is another model than the one that training used."""


@dataclass(frozen=True)
class SavedTensor:
    """A tensor saved whole. It replaces the base's, and updates go on top."""

    tensor: TensorRef
    source: str
    role: Literal["module", "base"] = "module"
    """`module`: a trained copy, as `modules_to_save` makes, which breaks a tie with another weight.
    `base`: the base's own tensor (a bias, an embedding, a frozen weight), so tied weights follow it."""
    companion: str | None = None
    """The file beside the adapter that holds it."""


@dataclass(frozen=True)
class Conventions:
    """What other code needs to know of a dialect. `dialects.dialect.Dialect` adds its reader and writer."""

    name: str
    _: KW_ONLY
    loaded_by_peft: bool = False
    """Whether peft takes its keys and its config as they are."""
    for_diffusion: bool = False
    """Whether its names say which part of a diffusion pipeline they are for."""
    has_native_names: bool = False
    """Whether it names a denoiser's modules as the original code does, which fuses some weights."""
    may_be_merged: bool = False
    """Whether its trainer may have added the updates to the weights that it saved beside them."""
    marks_layers: bool = True
    """False where neither keys nor a config say which layers are embeddings, or stored transposed."""
    has_one_tied_layer: bool = False
    """Whether its models have one layer for a tied embedding and head, so that one update serves both."""


@dataclass
class Adapter:
    """An adapter's updates and saved tensors, under the model's names in memory and free of wrappers.

    Dialects read leniently: what they cannot place becomes a fault, so that `inspect` can show it
    and writers can refuse it. Each input tensor is a source of an update, saved, skipped or faulty.
    """

    checkpoint: Checkpoint
    dialect: Conventions
    method: str = "LORA"
    """As peft's `peft_type`."""
    name: str | None = None
    """The adapter's name, where its keys carry one."""
    updates: dict[str, Update] = field(default_factory=dict)
    """By module."""
    saved: dict[str, SavedTensor] = field(default_factory=dict)
    """By tensor."""
    bundled: dict[str, TensorRef] = field(default_factory=dict)
    """The embeddings of trigger words that travel in its file, by key. They change no weight."""
    originals: dict[str, TensorRef] = field(default_factory=dict)
    """The frozen tensors that saved modules stand in for, in a whole model's checkpoint."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Input tensors that play no part, each with the reason."""
    faults: list[Fault] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    """Settings under peft's field names. Writers keep those that the tensors do not decide."""
    configured_modules: frozenset[str] = frozenset()
    """The modules that `config`'s targets were written for."""
    alpha_source: str | None = None
    part_of: Adapter | None = None
    """The whole adapter, if a selection left out some of it."""
    scales: dict[str, float] = field(default_factory=dict)
    """The factor that each update has been multiplied by, if `--scale` matched any."""
    weight: float = 1.0
    """The factor of ADAPTER:W, which a merge or a combination is yet to apply."""
    flags: tuple[str, ...] = ()
    """The flags that it was read with, which a printed command must repeat."""
    family: str | None = None
    """The family of diffusion models that `--family` or a base says it is for."""
    families: tuple[str, ...] = ()
    """Those that its names, shapes and header fit, once its names have been standardised."""
    standard_modules: frozenset[str] = frozenset()
    """The modules whose standard names are settled, so that no base or writer resolves them again."""
    is_opaque: bool = False
    """Whether its updates are `Opaque`, so that only their names can change."""
    component: str | None = None
    """The pipeline's component that `--component` says it is for."""

    @property
    def label(self) -> str:
        return self.checkpoint.label

    @property
    def base_model(self) -> str | None:
        name = self.config.get("base_model_name_or_path")
        return name if isinstance(name, str) and name else None

    @property
    def initialisation(self) -> str:
        return str(self.config.get("init_lora_weights", True)).lower()

    @property
    def auto_mapping(self) -> dict[str, Any]:
        """What peft records of the class that was trained."""
        return as_section(self.config.get("auto_mapping"))

    @property
    def base_class(self) -> str:
        return str(self.auto_mapping.get("base_model_class", ""))

    @property
    def tensor_count(self) -> int:
        return len(self.list_sources())

    def list_sources(self) -> list[str]:
        """List the input tensors that take effect."""
        sources = dict.fromkeys(source for update in self.updates.values() for source in update.sources)
        return [*sources, *(saved.source for saved in self.saved.values())]

    def list_modules(self) -> list[str]:
        """List the modules that have an update or a saved tensor."""
        return list(dict.fromkeys([*self.updates, *(name.rpartition(".")[0] for name in self.saved)]))

    def list_unplaced(self) -> list[str]:
        """List the modules of a diffusion adapter whose names do not begin with a component."""
        return [module for module in self.list_modules() if not is_component(get_component(module))]

    def emptied(self) -> Adapter:
        """A copy without updates and saved tensors."""
        return replace(self, updates={}, saved={}, faults=list(self.faults))

    def renamed(
        self, rename: Callable[[str], str | None], parts: Mapping[str, dict[str, Update]] | None = None
    ) -> Adapter:
        """A copy without the modules that `rename` gives None for. `parts` replace a module's update."""
        result = self.emptied()
        for module, update in self.updates.items():
            new = rename(module)
            for name, part in ((parts or {}).get(module) or ({} if new is None else {new: update})).items():
                result.place_update(name, part)
        for name, saved in self.saved.items():
            module, dot, leaf = name.rpartition(".")
            if (new := rename(module)) is not None:
                is_native_norm = leaf == "scale" and module.endswith("_norm") and not new.endswith("_norm")
                result.add_saved(new + dot + ("weight" if is_native_norm else leaf), saved)
        return result

    def split_components(self, as_native: bool = False) -> dict[str, Adapter]:
        """Each component's part of a standardised adapter, under the component's own names.

        `as_native`: the side models stay in the transformer's part, under their whole names.
        """
        names: dict[str, dict[str, str]] = defaultdict(dict)
        for module in self.list_modules():
            place = get_component(module)
            place = "transformer" if as_native and place in SIDE_MODELS else place
            names[place][module] = module.removeprefix(f"{place}.") if place else module
        return {place: self.renamed(own.get) for place, own in names.items()}

    def absorb(self, part: Adapter, prefix: str = "") -> None:
        """Add all that `part` has, behind `prefix`. A name that both have is a fault."""
        known = set(self.faults)
        self.faults += [fault for fault in part.faults if fault not in known]
        self.skipped = self.skipped | part.skipped
        for name, update in part.updates.items():
            self.place_update(prefix + name, update)
        for name, saved in part.saved.items():
            self.add_saved(prefix + name, saved)

    @property
    def holds_base(self) -> bool:
        """Whether this is a whole wrapped model. An adapter alone saves four embedding tables at most."""
        weights = [
            saved.tensor
            for name, saved in self.saved.items()
            if saved.role == "base" and name.endswith(".weight")
            if name.rsplit(".", 2)[0] not in self.updates  # An embedding may have a norm inside it.
        ]
        return any(f"{module}.weight" in self.saved for module in self.updates) and (
            len(weights) > 4 or any(len(weight.shape) == 1 for weight in weights)
        )

    @property
    def table_for_head(self) -> str | None:
        """The embedding whose update also serves a tied head."""
        if not self.dialect.has_one_tied_layer or "lm_head" in self.updates:
            return None
        return next((module for module, update in self.updates.items() if update.transposed), None)

    def list_trained(self) -> list[str]:
        """List the saved tensors, but for the frozen tables that peft saves with an update of one."""
        has_tables = any(u.token_indices or m.rpartition(".")[2] in _TABLES for m, u in self.updates.items())
        return [
            name
            for name, saved in self.saved.items()
            if ".base_layer.weight" not in saved.source
            and not (has_tables and saved.role == "base" and name.endswith(_TABLE_WEIGHTS))
        ]

    def loras(self) -> dict[str, Lora]:
        """The updates that are two factors on one weight."""
        return {module: lora for module, update in self.updates.items() if (lora := update.as_lora())}

    def parameters(self) -> dict[str, ParameterLora]:
        """The updates of bare parameters, such as fused experts."""
        return {name: found for name, update in self.updates.items() if (found := update.as_parameter())}

    def add_fault(self, code: Code, name: str, cause: str = "") -> None:
        self.faults.append(Fault(code, name, cause))

    def add_faults(self, code: Code, names: Iterable[str], cause: str = "") -> None:
        self.faults += [Fault(code, name, cause) for name in names]

    @contextlib.contextmanager
    def recording_fault(self, name: str) -> Iterator[None]:
        """Record a `ModuleFault` as the fault of `name`, and go on after the block."""
        try:
            yield
        except ModuleFault as fault:
            self.add_fault(fault.code, name, fault.cause)

    def add_part(self, parts: dict[str, str], role: str, key: str) -> None:
        """Note a key among one module's `parts`, which are its keys by role."""
        if (first := parts.setdefault(role, key)) != key:
            self.add_fault(Code.COLLISION, key, f"and {first}")

    def take_tensors(self, parts: Mapping[str, str]) -> dict[str, TensorRef] | None:
        """One module's tensors by role, or None if any is empty, which is a fault."""
        tensors = {role: self.checkpoint.tensors[key] for role, key in parts.items()}
        empty = [fault for role, one in tensors.items() if (fault := _find_empty(parts[role], one))]
        self.faults += empty
        return None if empty else tensors

    def find_pairs(self, keys: Iterable[str], *endings: str) -> Iterator[tuple[str, Lora]]:
        """Pair `keys` by what precedes the `endings` of A, B and any magnitude, as LoRAs of scale 1.

        A factor that is alone or damaged becomes a fault.
        """
        tensors = self.checkpoint.tensors
        stems = (key.removesuffix(end) for key in keys for end in endings if key.endswith(end))
        for stem in dict.fromkeys(stems):
            sources = tuple(stem + end for end in endings if stem + end in tensors)
            a, b, magnitude, *_ = *(tensors.get(stem + end) for end in endings), None
            if a is None or b is None:
                self.add_faults(Code.UNPAIRED_TENSOR, sources)
            elif damage := [fault for key in sources[:2] if (fault := find_damage(key, tensors[key]))]:
                self.faults += damage
            else:
                yield stem, Lora(a=a, b=b, scale=1.0, magnitude=magnitude, sources=sources)

    def add_update(self, module: str, update: Update) -> None:
        """Keep `update` if it is sound, and record the fault if not."""
        roles = update.tensors().items()
        if broken := [f for role, t in roles if (f := find_damage(f"{module}.{role}", t, role in _VECTORS))]:
            self.faults += broken
        elif flaw := update.flaw():
            self.faults.append(find_packing(module, update) or Fault(Code.MISMATCHED_FACTORS, module, flaw))
        else:
            self.place_update(module, update)

    def place_update(self, module: str, update: Update) -> None:
        """Keep an update that is known to be sound, unless its module has one already."""
        if other := self.updates.get(module):
            own, first = (one.sources[0] if one.sources else module for one in (update, other))
            self.add_fault(Code.COLLISION, own, f"and {first}")
        else:
            self.updates[module] = update

    def add_saved(self, name: str, saved: SavedTensor) -> None:
        if empty := _find_empty(saved.source, saved.tensor):
            self.faults.append(empty)
        elif name in self.saved:
            self.add_fault(Code.COLLISION, saved.source, f"and {self.saved[name].source}")
        else:
            self.saved[name] = saved


def find_packing(module: str, update: Update) -> Fault | None:
    """The fault for factors that hold several pairs, along a first axis or one below the other in A."""
    a, b = (lora.a.shape, lora.b.shape) if (lora := update.as_lora()) else ((), ())
    is_stack = len(a) == len(b) == 3 and a[0] == b[0] and a[1] == b[2]
    # Sharding shortens A, and never makes it longer than B is wide.
    is_packed = is_stack or (len(a) == len(b) == 2 and a[0] in (2 * b[1], 3 * b[1]))
    cause = f"has several pairs in an A of {list(a)} and a B of {list(b)}"
    return Fault(Code.UNKNOWN_LAYOUT, module, cause) if is_packed else None


_VECTORS = ("lora_B.bias", "lora_magnitude_vector", "diff")


def _find_empty(name: str, tensor: TensorRef) -> Fault | None:
    return None if tensor.numel else Fault(Code.EMPTY_TENSOR, name, f"has shape {list(tensor.shape)}")


def find_damage(name: str, tensor: TensorRef, is_vector: bool = False) -> Fault | None:
    if empty := _find_empty(name, tensor):
        return empty
    if len(tensor.shape) < 2 and not is_vector:
        return Fault(Code.FLATTENED_TENSOR, name, f"has shape {list(tensor.shape)}")
    if not tensor.dtype.is_float and tensor.dtype.code not in ("F8_E4M3", "F8_E5M2"):
        return Fault(Code.NOT_FLOATING_POINT, name, f"is {tensor.dtype.name}")
    return None


# With an update on one of these, peft saves the table too.
_TABLES = ("embed_tokens", "lm_head")
_TABLE_WEIGHTS = tuple(f"{table}.weight" for table in _TABLES)


def without_base(adapter: Adapter, bias: str | None = None, changed: Collection[str] = ()) -> Adapter:
    """`adapter` with only the saved tensors that are its own.

    Those are what peft would save, all that the checkpoint records as trained, and the names in `changed`.
    `bias` overrules all of these, and the config, for the base's biases.
    """
    trainable = adapter.checkpoint.trainable
    alone = trainable is None and not is_whole_model(adapter)
    mode = bias or adapter.config.get("bias")
    has_tokens = any(update.token_indices for update in adapter.updates.values())
    tables = [name for name in adapter.updates if name.rpartition(".")[2] in _TABLES and not has_tokens]

    def belongs(name: str, source: str) -> bool:
        module, _, last = name.rpartition(".")
        by_mode = last == "bias" and (mode == "all" or (mode == "lora_only" and module in adapter.updates))
        if any(is_under(name, table) for table in tables):
            return True
        if bias and last == "bias":
            return by_mode
        return by_mode or alone or name in changed or source in (trainable or ())

    own = {
        name: saved
        for name, saved in adapter.saved.items()
        if saved.role == "module" or saved.companion or belongs(name, saved.source)
    }
    return replace(adapter, saved=own, originals={})


def is_whole_model(adapter: Adapter) -> bool:
    return (
        adapter.holds_base
        or bool(adapter.originals)
        or any(name in adapter.saved for name in adapter.updates)
    )


def base_tensors(adapter: Adapter) -> dict[str, TensorRef]:
    """The model under the adapter, by plain names. A module's frozen original wins over its trained copy."""
    tensors = {name: saved.tensor for name, saved in adapter.saved.items() if not saved.companion}
    return tensors | adapter.originals
