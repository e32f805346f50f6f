"""Updates made into factors, exactly or at a lower rank, and the adapters that go in and come out."""

import contextlib
import re
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from adapterctl.adapters.adapter import Adapter, without_base
from adapterctl.adapters.kinds.wrappers import Biased, with_extras_of
from adapterctl.adapters.update import Difference, Lora, ParameterLora, Update
from adapterctl.binding.comparison import Layer
from adapterctl.checks.faults import require_sound
from adapterctl.compute.lowrank import Factors, Goal, ModuleFit, approximate, describe_fit, truncate
from adapterctl.compute.mixing import Method, mix_tiles
from adapterctl.compute.statistics import measure_update_norm
from adapterctl.compute.worker import keep_freed_memory
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.diffusion.names import (
    list_families,
    list_titles,
    make_collision_error,
    make_family_error,
    standardise_names,
)
from adapterctl.dialects.diffusion.native import list_unknown_names
from adapterctl.dialects.diffusion.own_spelling import fuse_weights, spell_alike, write_as_read
from adapterctl.dialects.registry import DIALECTS, READABLE
from adapterctl.errors import Code, InputError, OutputError, UnsupportedError
from adapterctl.errors.findings import doubt, require_no_doubts
from adapterctl.execution.destination import Destination
from adapterctl.execution.threads import map_with_progress
from adapterctl.plan.plan import Plan
from adapterctl.plan.side_files import carry_adapters
from adapterctl.surgery.verdict import Bases, bind_to_named_base, heed_adapter, heed_mlx
from adapterctl.tensors import F32, Array, DType, Shape, TensorRef, has_same_bytes, views
from adapterctl.tensors.floats import as_bytes, read_floats

_IN_MEMORY = 1 << 23


class Spill:
    """A nameless temporary file, which keeps computed tensors out of memory until they are written."""

    def __init__(self, destination: Destination) -> None:
        self._destination, folder = destination, destination.target.scratch_folder
        self.file = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=str(folder) if folder else None)  # noqa: SIM115
        self.lock = threading.Lock()

    def close(self) -> None:
        self.file.close()

    def keep(self, values: Array) -> TensorRef:
        """Store float32 `values`. Safe to call from several threads."""
        data = as_bytes(values)
        try:
            with self.lock:
                offset = self.file.seek(0, 2)
                self.file.write(data)
        except OSError as error:
            raise OutputError(
                f"{self._destination.label} cannot be written: {error.strerror or error}",
                hint="Choose a folder that you may write to, on a disk with room for twice the output.",
            ) from error
        return _Spilled(values.shape, self, offset)

    @contextlib.contextmanager
    def keep_tiles(self, tiles: Iterable[Array]) -> Iterator[TensorRef]:
        """Store tiles that are slow to compute and needed often, in a file of their own."""
        with contextlib.closing(Spill(self._destination)) as spill:
            yield views.join([spill.keep(tile) for tile in tiles])


class _Spilled(TensorRef):
    def __init__(self, shape: Shape, spill: Spill, offset: int) -> None:
        super().__init__(F32, shape)
        self._spill, self._offset = spill, offset

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self._spill.lock:
            self._spill.file.seek(self._offset + offset)
            self._spill.file.readinto(buffer)


_LINEAR = re.compile(r"\w+_proj|to_[qkv]|[qkvo]|query|key|value|query_key_value|dense\w*|c_attn|c_fc|lm_head")
Term = tuple[Update, float]
"""An update and its weight."""


@dataclass
class Factoriser:
    """Makes updates into factors at scale 1, which all loaders read alike."""

    destination: Destination
    goal: Goal | None
    """None keeps the sum of the ranks."""
    method: Method = field(default_factory=Method)
    dtype: DType = F32
    """The type of the factors."""
    layers: Mapping[str, Layer] = field(default_factory=dict)
    """The modules whose dense difference becomes factors, each with its layer. Others stay dense."""
    spill: Spill = field(init=False, repr=False)

    @contextlib.contextmanager
    def fill(self, adapter: Adapter, terms: Mapping[str, Sequence[Term]]) -> Iterator[list[ModuleFit]]:
        """Give `adapter` one update for each module in `terms`, which can be read until the block ends."""
        keep_freed_memory()
        sizes = [sum(t.nbytes for u, _ in own for t in u.tensors().values()) for own in terms.values()]
        with contextlib.closing(Spill(self.destination)) as self.spill:
            jobs = self.destination.jobs
            results = map_with_progress("factorising", self._compute_update, list(terms.items()), sizes, jobs)
            adapter.updates = adapter.updates | {fit.module: update for update, fit in results}
            yield [fit for _, fit in results]

    def _compute_update(self, entry: tuple[str, Sequence[Term]]) -> tuple[Update, ModuleFit]:
        name, terms = entry
        if name in self.layers:
            return self._reduce_difference(name, terms[0][0])
        parts = list_cores(terms)
        core, fitted = self._rework_weight(name, parts) if parts else (None, describe_fit(name, None, 0.0))
        return with_extras_of(core, [update for update, _ in terms], _sum_biases(terms)), fitted

    def _reduce_difference(self, name: str, update: Update) -> tuple[Update, ModuleFit]:
        dense, goal = update.core and update.core.as_dense(), self.goal
        assert dense and goal
        try:
            factors = approximate(dense, goal)
        except FloatingPointError:
            files = " or ".join(dict.fromkeys(file.label for file in dense.files()))
            raise InputError(
                f"{update.sources[0]} holds NaN or infinite values in {files or 'one of the models'}",
                code=Code.NOT_FINITE,
                hint="Training diverged before this save. Use an earlier checkpoint.",
            ) from None
        layer, shape = self.layers[name], dense.shape
        if layer != "linear":
            factors, shape = factors.transposed(), shape[::-1]
        lora, fitted = self._keep_factors(name, factors, shape)
        lora = replace(lora, embedding=layer == "embedding")
        return replace(update, on_weight=lora) if isinstance(update, Biased) else lora, fitted

    def _keep_factors(self, name: str, factors: Factors, shape: Shape) -> tuple[Lora, ModuleFit]:
        rank = len(factors.right)
        a = self.spill.keep(factors.right.reshape(rank, *shape[1:]))
        b = self.spill.keep(factors.left.reshape(shape[0], rank, *(1 for _ in shape[2:])))
        return Lora(a=a, b=b, scale=1.0, alpha=rank), describe_fit(name, rank, factors.total, factors.lost)

    def _stored(self, factor: TensorRef) -> TensorRef:
        return factor if self.dtype == F32 else views.cast(factor, self.dtype)

    def _rework_weight(self, name: str, terms: Sequence[Term]) -> tuple[Update, ModuleFit]:
        first = terms[0][0]
        if fused := first.as_parameter():
            return self._rework_experts(name, terms, fused)
        if all(update.as_dense() for update, _ in terms):
            kept = [self.spill.keep(tile) for tile in mix_tiles(terms, self.method, name)]
            squares = sum(float(np.vdot(tile, tile)) for tile in map(read_floats, kept))
            delta = views.reshape(views.join(kept), first.shape)
            return Difference(delta=delta), describe_fit(name, None, squares)
        lora, goal = self._stack_factors(terms), self.goal
        if lora and (goal is None or lora.rank <= (goal.rank or 0)):
            fitted = describe_fit(name, lora.rank, (measure_update_norm(lora) or 0.0) ** 2)
        else:
            lora, fitted = self._keep_factors(name, self._compute_factors(name, terms), first.shape)
        if like := first.as_lora():
            lora = replace(lora, embedding=like.embedding, magnitude=like.magnitude)
        return replace(lora, a=self._stored(lora.a), b=self._stored(lora.b)), fitted

    def _stack_factors(self, terms: Sequence[Term]) -> Lora | None:
        """The exact sum, with the factors side by side. None unless the terms are LoRAs to be summed."""
        loras = [(lora, weight) for update, weight in terms if (lora := update.as_lora())]
        if self.method.name != "sum" or len(loras) < len(terms):
            return None
        a = views.join([views.as_matrix(lora.a) for lora, _ in loras])
        b = views.join([views.scaled(views.as_matrix(lora.b), lora.scale * w) for lora, w in loras], axis=1)
        like = loras[0][0]
        return Lora(
            a=views.reshape(a, (a.rows, *like.a.shape[1:])),
            b=views.reshape(b, (*b.shape, *like.b.shape[2:])),
            scale=1.0,
            alpha=a.rows,
        )

    def _compute_factors(self, name: str, terms: Sequence[Term]) -> Factors:
        goal = self.goal or Goal(sum(update.rank or 0 for update, _ in terms))
        if stacked := self._stack_factors(terms):
            left, right = map(read_floats, stacked.factors())
            return truncate(left, right, goal)
        with self.spill.keep_tiles(mix_tiles(terms, self.method, name)) as mixed:
            return approximate(mixed, goal)

    def _rework_experts(
        self, name: str, terms: Sequence[Term], like: ParameterLora
    ) -> tuple[Update, ModuleFit]:
        """Factorise each expert by itself; peft gives them all one rank."""
        fused = [(found, weight) for update, weight in terms if (found := update.as_parameter())]
        parts = [
            self._compute_factors(
                f"{name}.{index}", [(update.expert(index), weight) for update, weight in fused]
            )
            for index in range(like.experts)
        ]
        rank = max(len(part.right) for part in parts)
        parts = [part.pad_to(rank) for part in parts]
        a = self.spill.keep(np.concatenate([part.right for part in parts]))
        b = self.spill.keep(np.stack([part.left for part in parts], axis=2).reshape(like.b.rows, -1))
        fitted = describe_fit(name, rank, sum(part.total for part in parts), sum(part.lost for part in parts))
        return replace(like, a=self._stored(a), b=self._stored(b), rank=rank, scale=1.0, alpha=rank), fitted


def list_cores(terms: Sequence[Term]) -> list[Term]:
    return [(update.core, weight) for update, weight in terms if update.core]


def _sum_biases(terms: Sequence[Term]) -> TensorRef | None:
    changes = [(change, weight) for update, weight in terms if (change := update.on_bias())]
    biases = [dense for change, weight in changes if (dense := change.as_dense(weight))]
    return (
        views.computed(biases[0].shape, lambda *values: np.sum(values, axis=0), *biases) if biases else None
    )


def _doubt_kernels(adapter: Adapter) -> None:
    """These kinds flatten a convolution's kernel, which a LoRA for peft must not."""
    suspects = [module for module in adapter.updates if not _LINEAR.fullmatch(module.rpartition(".")[2])]
    for binding in bind_to_named_base(adapter)[:1] if suspects else ():
        suspects = [
            m for m in suspects if len(binding.base.shape(f"{binding.names.get(m)}.weight") or ()) != 2
        ]
    if suspects:
        doubt(
            Code.KERNELS_UNKNOWN,
            f"{adapter.label} may adapt convolutions, whose kernels {adapter.method} files do not show",
            "peft then loads the result only after `adapterctl remap-keys RESULT --base BASE`.",
            suspects,
        )


def take_factors(adapter: Adapter, bases: Bases | None = None) -> Adapter:
    """`adapter` without any base around it, once its structure and values are known to be sound."""
    if any(fault.code == Code.RESIDUAL_BASE for fault in adapter.faults):
        raise UnsupportedError(
            f"{adapter.label} was trained on a residual base ({adapter.initialisation}), "
            "so its factors are not the change that training made",
            code=Code.RESIDUAL_BASE,
            hint="Save it as an ordinary LoRA, with peft's path_initial_model_for_weight_conversion.",
        )
    require_sound(adapter)
    own = without_base(adapter)
    heed_adapter(own, bases=bases)
    require_no_doubts()  # Factorising takes long, and fails on values that are not finite.
    if own.dialect.loaded_by_peft and own.method in ("LOHA", "LOKR", "ADALORA"):
        _doubt_kernels(own)
    frozen = [saved.source for name, saved in adapter.saved.items() if name not in own.saved]
    return replace(own, skipped=own.skipped | dict.fromkeys(frozen, "the base's own"))


def _keeps_spelling(adapters: Sequence[Adapter], to: str | None) -> bool:
    return to is None and all(adapter.dialect.for_diffusion for adapter in adapters) and spell_alike(adapters)


def fuse_as_stored(adapters: Sequence[Adapter], to: str | None) -> list[Adapter]:
    """Fuse what the output stores as one weight, or its rank would be the sum of its parts' ranks."""
    diffusion = [adapter.dialect for adapter in adapters if adapter.dialect.for_diffusion]
    target = DIALECTS[to] if to else next(iter(diffusion), None)
    if not diffusion and not (target and target.for_diffusion):
        return list(adapters)
    standard = _settle_family([standardise_names(adapter) for adapter in adapters])
    if _keeps_spelling(standard, to):
        return [fuse_weights(adapter) for adapter in standard]
    if (
        target
        and target.has_native_names
        and not any(list_unknown_names(a, WriteOptions()) for a in standard)
    ):
        return [fuse_weights(adapter, everywhere=True) for adapter in standard]
    return standard if diffusion else list(adapters)


def _settle_family(adapters: Sequence[Adapter]) -> list[Adapter]:
    """The adapters, read for the families that all of them fit."""
    known = [adapter for adapter in adapters if adapter.families]
    shared = known[0].families if known else ()
    for adapter in known:
        shared = tuple(name for name in shared if name in adapter.families)
        if not shared and list_families(adapter)[0].component == list_families(known[0])[0].component:
            own, first = (list_titles(list_families(one)) for one in (adapter, known[0]))
            raise make_family_error(adapter, f"is for {own}, and {known[0].label} is for {first}")
    return [standardise_names(replace(adapter, families=shared or adapter.families)) for adapter in adapters]


def choose_factor_dtype(inputs: Sequence[Adapter]) -> DType:
    """The type for an approximation: that of the inputs' factors if they share one of 16 bits."""
    updates = (update for adapter in inputs for update in adapter.updates.values())
    dtypes = {t.dtype for update in updates for t in update.tensors().values() if len(t.shape) > 1}
    return dtype if len(dtypes) == 1 and (dtype := dtypes.pop()).bits == 16 else F32


def choose_output_dialect(adapter: Adapter, to: str | None) -> str:
    return to or (adapter.dialect.name if adapter.dialect.name in READABLE else "peft")


def _join_bundled(inputs: Sequence[Adapter]) -> dict[str, TensorRef]:
    joined: dict[str, TensorRef] = {}
    for adapter in inputs:
        if twice := [k for k, t in adapter.bundled.items() if not has_same_bytes(joined.setdefault(k, t), t)]:
            raise make_collision_error(adapter, twice)
    return joined


def plan_factors(
    result: Adapter, inputs: Sequence[Adapter], to: str | None, destination: Destination
) -> Plan:
    """Plan an adapter that was computed from `inputs`, in their spelling unless `to` names a dialect."""
    if "use_rslora" in result.config:
        result.config = result.config | {"use_rslora": False}
    result.bundled = _join_bundled(inputs)
    if _keeps_spelling(inputs, to):
        spelled = write_as_read(result, inputs)
    else:
        spelled = DIALECTS[choose_output_dialect(result, to)].write(result, WriteOptions(destination.is_file))
    heed_mlx(inputs, None, spelled)
    plan = destination.start_plan(adapter.checkpoint for adapter in inputs)
    plan.add_adapter(spelled, dtype=plan.dtype)
    carry_adapters(plan, plan.inputs)
    return plan
