"""A dialect: one way to spell an adapter in files. It never opens a file for writing."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from adapterctl.adapters.adapter import Adapter, Conventions
from adapterctl.adapters.selection import Reweighting
from adapterctl.adapters.update import Lora
from adapterctl.architectures.part import Part
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.errors import Code, UnsupportedError, UsageError
from adapterctl.errors.findings import doubt
from adapterctl.storage.text import as_flag
from adapterctl.tensors import TensorRef


@dataclass(frozen=True)
class ReadOptions:
    adapter_name: str | None = None
    alpha: float | None = None
    config: dict[str, Any] | None = None
    """From `--config`; it replaces the adapter's own."""
    config_label: str = "--config"
    ignore_fields: tuple[str, ...] = ()
    one_of_several: bool = False
    """Whether `alpha` or `checkpoint` may be meant for another input of the same command."""
    checkpoint: str | None = None
    """`best`, `last` or a step's number, for an input that is a run folder."""
    reweighting: Reweighting = field(default_factory=Reweighting)
    family: str | None = None
    component: str | None = None
    open_base: Callable[[], Part] | None = None
    """Set where `--base` is given, for a dialect that cannot be read without the base's config."""

    @property
    def flags(self) -> tuple[str, ...]:
        values = [
            ("--adapter-name", self.adapter_name),
            ("--alpha", self.alpha),
            ("--config", None if self.config is None else self.config_label),
            *(("--ignore-field", name) for name in self.ignore_fields),
            *(("--scale", f"{glob}={weight}") for glob, weight in self.reweighting.weights),
            ("--family", self.family),
            ("--component", self.component),
        ]
        return tuple(f"{flag}={value}" for flag, value in values if value is not None)

    def refuse_other_alpha(self, label: str, stated: float) -> None:
        if self.alpha is not None and self.alpha != stated and not self.one_of_several:
            raise UsageError(
                f"{label} states alpha {stated:g}, and --alpha is for inputs that state none",
                hint="Drop --alpha. To overrule the stated value, pass a corrected config with --config.",
            )

    def choose_alpha(self, adapter: Adapter, stated: float | None, label: str) -> float | None:
        """Take the alpha that `label` states, or else --alpha, and record which it was."""
        if stated or (stated == 0 and self.alpha is None):  # No run trains at 0, so --alpha may stand in.
            self.refuse_other_alpha(label, stated)
            adapter.alpha_source = label
            return stated
        adapter.alpha_source = None if self.alpha is None else "--alpha"
        return self.alpha


@dataclass(frozen=True)
class WriteOptions:
    single_file: bool = False
    """The output is one file, with no room for a config beside it."""
    fold_scale: bool = False
    base: Part | None = None
    base_modules: frozenset[str] | None = None
    """Every module of the base, by its name in memory, where that is known."""

    @property
    def is_tied(self) -> bool:
        """Whether there is a base, in which one tensor serves as both embedding and head."""
        if self.base is None:
            return False
        has_head = any(key.endswith(("lm_head.weight", "embed_out.weight")) for key in self.base.tensors)
        return not has_head or bool(as_flag(self.base.config.get("tie_word_embeddings")))


@dataclass
class Spelled:
    """An adapter as one dialect's files."""

    file_name: str
    tensors: dict[str, TensorRef] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=lambda: {"format": "pt"})
    side_files: dict[str, bytes] = field(default_factory=dict)
    companions: dict[str, dict[str, TensorRef]] = field(default_factory=dict)
    """Further safetensors files, by name."""
    config: dict[str, Any] = field(default_factory=dict)
    """The values of the PEFT config that is among the side files or in the header."""


@dataclass(frozen=True, kw_only=True)
class Dialect(Conventions):
    recognises: Callable[[Checkpoint], bool] = lambda checkpoint: False
    reader: Callable[[Adapter, ReadOptions], Adapter] | None = None
    """Fills an empty adapter from its checkpoint."""
    writer: Callable[[Adapter, WriteOptions], Spelled] | None = None
    needs_base: bool = False
    """Whether writing it takes the base's config."""
    needs_folder: bool = False
    """Whether one file cannot hold it."""
    own_suffix: str | None = None
    """Set where it has a container to itself, so that an output's name selects it."""
    holds_any_difference: bool = False
    """Whether it can store a dense change of any tensor, and of a bias beside factors."""
    lists_modules: bool = False
    """Whether it has a config of its own that names modules, so that renaming keys must write it anew."""

    def read(self, checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
        assert self.reader is not None
        adapter = Adapter(checkpoint, self, family=options.family, component=options.component)
        if not checkpoint.tensors:
            adapter.add_fault(Code.NO_TENSORS, checkpoint.label)
        return self.reader(adapter, options)

    def write(self, adapter: Adapter, options: WriteOptions) -> Spelled:
        assert self.writer is not None
        spelled = self.writer(adapter, options)
        if self.has_native_names:
            spelled.tensors |= adapter.bundled
        else:
            doubt_bundled(adapter, f"the dialect {self.name}")
        return spelled


def doubt_bundled(adapter: Adapter, output: str) -> None:
    if adapter.bundled:
        doubt(
            Code.LOSSY_CONVERSION,
            f"{adapter.label} bundles the embeddings of its trigger words, and {output} has no room for them",
            "--to kohya and --to comfy carry them. To go without them, pass --exclude 'bundle_emb.*'.",
            adapter.bundled,
        )


class DialectRefusal(UnsupportedError):
    reason = ""
    """Why the dialect cannot hold the adapter, without the names of the two."""


def make_refusal(
    adapter: Adapter, dialect: str, reason: str, names: Iterable[str] = (), hint: str | None = None
) -> UnsupportedError:
    message = f"{adapter.label} cannot be written for {dialect}: {reason}"
    hint = hint or "Leave these out with --exclude, or fold the adapter into a model with `adapterctl merge`."
    error = DialectRefusal(message, code=Code.LOSSY_CONVERSION, details=names, hint=hint)
    error.reason = reason
    return error


def refuse_any(
    adapter: Adapter, dialect: str, names: Collection[str], reason: str, hint: str | None = None
) -> None:
    """Refuse to write `adapter` if there are `names` to which `reason` applies."""
    if names:
        raise make_refusal(adapter, dialect, reason, names, hint)


def plain_loras(
    adapter: Adapter, target: str, obstacle: Callable[[str, Lora], str | None]
) -> dict[str, Lora]:
    """The adapter's updates, or one error that lists all that `target` has no room for.

    `obstacle` says why the target cannot hold one module's LoRA.
    """
    loras, lost = {}, []
    for module, update in adapter.updates.items():
        if (lora := update.as_lora()) is None:
            lost.append(f"{module} is of the kind {update.kind}")
        elif lora.bias is not None:
            lost.append(f"{module} has a lora_bias")
        elif len(lora.a.shape) != 2:
            lost.append(f"{module} is a convolution")
        elif reason := obstacle(module, lora):
            lost.append(f"{module} {reason}")
        else:
            loras[module] = lora
    whole = [f"{saved.source} is a whole tensor" for saved in adapter.saved.values()]
    if lost or whole or not loras:
        hint = "`adapterctl merge` into the base keeps everything. --exclude accepts the loss."
        if whole:
            hint += " With --base, whole tensors that equal the base's own are dropped, which loses nothing."
        details = [*whole, *lost] or ["it holds no LoRA factors"]
        raise make_refusal(adapter, target, "that would lose a part of it", details, hint)
    return loras
