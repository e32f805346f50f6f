"""The model engine: peft merges each layer, and the result takes the place of a formula in a plan."""

import contextlib
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import PEFT_PREFIX, unwrapped
from adapterctl.adapters.update import Device, Formula, Matrix, Update
from adapterctl.architectures.language.moves import Move
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding, Placement, bind
from adapterctl.checks.faults import require_sound
from adapterctl.execution.tasks import Batch, BatchTensor
from adapterctl.integrations.model_engine.layers import (
    AppliedAdapter,
    Layer,
    make_peft_input,
    set_aside_whole,
)
from adapterctl.integrations.model_engine.skeleton import LayerMemory, Values, build_skeleton
from adapterctl.plan.merged_model import Effects
from adapterctl.quantization import as_computed
from adapterctl.storage.files import InputFile
from adapterctl.tensors import F32, Shape, TensorRef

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
