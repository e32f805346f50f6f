"""The dialects, and how an input is matched to one."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects import gguf, mlx
from adapterctl.dialects.dialect import Dialect, ReadOptions
from adapterctl.dialects.diffusion import diffusers, native
from adapterctl.dialects.peft.companions import attach_companions
from adapterctl.dialects.peft.keys import has_role
from adapterctl.dialects.peft.reader import CHATGLM, LORALIB, PEFT
from adapterctl.dialects.trainers import LITGPT, MEGATRON, MISTRAL, TINKER, UNKNOWN
from adapterctl.errors import AdapterctlError, Code, InputError

DIALECTS: dict[str, Dialect] = {}
WRITABLE: list[str] = []
READABLE: list[str] = []
"""Those that are read as well as written, and have no container to themselves."""


def register(dialect: Dialect) -> None:
    """Add a dialect, which is asked before the earlier ones whether a file is its own."""
    DIALECTS[dialect.name] = dialect
    if dialect.writer:
        WRITABLE.append(dialect.name)
    if dialect.writer and dialect.reader and not dialect.own_suffix:
        READABLE.append(dialect.name)


_OF_TRAINERS = (LORALIB, CHATGLM, TINKER, MISTRAL, LITGPT, MEGATRON)
_FOR_DIFFUSION = (diffusers.DIALECT, native.COMFY, native.KOHYA)
for _dialect in (UNKNOWN, PEFT, *_OF_TRAINERS, *_FOR_DIFFUSION, mlx.DIALECT, gguf.DIALECT):
    register(_dialect)


def detect(checkpoint: Checkpoint) -> Dialect | None:
    """The dialect of an adapter, or None for a plain model."""
    return next((dialect for dialect in reversed(DIALECTS.values()) if dialect.recognises(checkpoint)), None)


def is_plain_model(checkpoint: Checkpoint) -> bool:
    """Whether it has tensors, and no dialect claims them."""
    return bool(checkpoint.tensors) and detect(checkpoint) is None


class Unwanted(NamedTuple):
    keys: list[str]
    modules: list[str]
    """Those that share their keys with a module that stays, as the parts of a fused weight do."""
    whole: Adapter | None = None
    """The adapter with all that is unwanted."""


def find_unwanted(checkpoint: Checkpoint, options: ReadOptions, selection: Selection) -> Unwanted:
    """What `--include`, `--exclude` and `--layers` leave out, by its key or by its name in reports."""
    if not selection:
        return Unwanted([], [])
    adapter = Adapter(checkpoint, PEFT)
    if dialect := detect(checkpoint):
        try:
            adapter = dialect.read(checkpoint, options)
        except AdapterctlError:  # The tensors that stop it may be the ones to leave out.
            if selection.layers:
                raise
    verdicts: dict[str, dict[str, bool]] = defaultdict(dict)
    for module, update in adapter.updates.items():
        for key in update.sources:
            verdicts[key][module] = selection.keeps(key, module) and selection.keeps_layer(module)
    for name, saved in adapter.saved.items():  # `--layers` keeps these: peft loads no part of a tower.
        verdicts[saved.source][name] = selection.keeps(saved.source, name)
    for key in checkpoint.tensors.keys() - verdicts.keys():
        verdicts[key][key] = selection.keeps(key) and selection.keeps_layer(key)
    keys = [key for key in checkpoint.tensors if not any(verdicts[key].values())]
    modules = [
        module
        for module, update in adapter.updates.items()
        if not any(verdicts[key][module] for key in update.sources)
        and any(any(verdicts[key].values()) for key in update.sources)
    ]
    return Unwanted(keys, modules, adapter)


def read_adapter(checkpoint: Checkpoint, options: ReadOptions, selection: Selection | None = None) -> Adapter:
    dialect = detect(checkpoint)
    if dialect is None and checkpoint.tensors:
        raise InputError(
            f"{checkpoint.label} holds no adapter tensors; it looks like a plain model",
            code=Code.NOT_AN_ADAPTER,
            hint="Name the adapter, and give the model with --base. To make an adapter from a tuned "
            "model, use `adapterctl extract TUNED --base BASE --rank R`.",
        )
    selection = selection or Selection()
    unwanted = find_unwanted(checkpoint, options, selection)
    excluded = dict.fromkeys(unwanted.keys, "left out on request")
    if excluded:
        kept = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in excluded}
        checkpoint = replace(checkpoint, tensors=kept)
    adapter = (dialect or PEFT).read(checkpoint, options)
    if {update.scale for update in adapter.updates.values()} - {None} == {0}:
        adapter.add_fault(Code.ZERO_ALPHA, adapter.label)
    adapter.skipped.update(excluded)
    adapter.part_of = unwanted.whole if excluded else None
    adapter.updates = {name: u for name, u in adapter.updates.items() if name not in unwanted.modules}
    if options.reweighting:
        options.reweighting.apply(adapter)
        if not options.one_of_several:
            options.reweighting.require_all_used()
    if any(map(has_role, excluded)):
        adapter.configured_modules = frozenset()
    adapter.flags = options.flags
    attach_companions(adapter, selection)
    return adapter
