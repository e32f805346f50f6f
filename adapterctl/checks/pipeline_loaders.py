"""What diffusers or ComfyUI would refuse, skip or apply at another scale.

Both skip keys with at most a line in a log. docs/diffusion.md names the versions described.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kinds.lycoris import Oft
from adapterctl.adapters.names import NATIVE, get_component, is_text_encoder, is_transformer, layer_of
from adapterctl.adapters.update import read_number
from adapterctl.architectures.diffusion.family import Denoiser
from adapterctl.architectures.diffusion.registry import find_text_encoder
from adapterctl.checks.faults import offer
from adapterctl.dialects.dialect import DialectRefusal, WriteOptions
from adapterctl.dialects.diffusion import diffusers, native
from adapterctl.dialects.diffusion.names import list_families, split_prefix, standardise_names
from adapterctl.dialects.diffusion.reader import HEADER_CONFIG, DiffusionKey, parse_keys
from adapterctl.errors import AdapterctlError, Code
from adapterctl.errors.findings import Finding, keep_log, require_no_doubts
from adapterctl.text import as_argument, counted

LOADERS = {"diffusers": diffusers.DIALECT, "comfy": native.COMFY}
# The keys by which ComfyUI knows a control LoRA of Black Forest Labs, which it renames as it loads.
_BFL_CONTROL = {"img_in.lora_A.weight", "single_blocks.0.norm.key_norm.scale"}


def check_loader(
    loader: str | None, read: Adapter, families: tuple[str, ...], base: str | None
) -> Iterator[Finding]:
    """`families` are those that a base has settled. With no `loader`, one of the two must read each key."""
    adapter = standardise_names(replace(read, families=families or read.families), by_base=bool(families))
    family, spellings = next(iter(list_families(adapter)), None), list(_describe_spellings(adapter))
    check = {"comfy": _check_comfy, "diffusers": _check_diffusers, None: _check_either}[loader]
    for finding in check(adapter, family, spellings):
        yield finding if finding.hint else _offer_conversion(finding, adapter, loader or "comfy", base)


def _check_diffusers(
    adapter: Adapter, family: Denoiser | None, spellings: list[Written]
) -> Iterator[Finding]:
    try:
        diffusers.write(adapter, WriteOptions())
    except AdapterctlError as error:
        reason = error.reason if isinstance(error, DialectRefusal) else error.message
        yield Finding(Code.RUNTIME_REFUSES, adapter.label, reason, error.details, error.hint)
        return
    if skipped := list_skipped_by_diffusers(spellings, family):
        yield _describe_skipped(adapter, skipped, "diffusers would skip, refuse or misread")
    elif HEADER_CONFIG not in adapter.checkpoint.metadata and not (family and family.header_alpha):
        yield from _check_scales(adapter, spellings, "diffusers")
        alphas = {u.plain_alpha for name, u in adapter.updates.items() if get_component(name) == "unet"}
        if len(alphas) > 1 and any(written.has("alpha") for written in spellings):
            message = "diffusers gives all modules of a UNet the most common alpha, and these have several"
            yield Finding(Code.SCALE_IGNORED, adapter.label, message)


def _check_comfy(adapter: Adapter, family: Denoiser | None, spellings: list[Written]) -> Iterator[Finding]:
    whole = [saved.source for saved in adapter.saved.values() if not saved.source.endswith(".set_weight")]
    if adapter.checkpoint.tensors.keys() >= _BFL_CONTROL:
        whole = [key for key in whole if not key.endswith("_norm.scale")]
        spellings = [
            one._replace(prefix=f"{NATIVE}.", keys=[key for key in one.keys if key.role != "lora_B.bias"])
            for one in spellings
        ]
    if family is None or family.comfy_reads is None:
        message = f"it is not known which names ComfyUI has for {family.title if family else 'its model'}"
        hint = "Try it there, and watch the log for unloaded keys."
        yield Finding(Code.UNKNOWN_FAMILY, adapter.label, message, [], hint).with_severity("warning")
    elif skipped := [written for written in spellings if not is_read_by_comfy(written, family)]:
        yield _describe_skipped(adapter, skipped, f"ComfyUI would skip in a model of {family.title}")
        return
    if whole:
        yield Finding(Code.RUNTIME_IGNORES, adapter.label, "ComfyUI would skip its whole tensors", whole)
    yield from _check_scales(adapter, spellings, "ComfyUI")
    yield from _check_formulas(adapter)


def _check_formulas(adapter: Adapter) -> Iterator[Finding]:
    """Find the updates that ComfyUI reads, but computes otherwise than training did."""
    label, updates = adapter.label, adapter.updates
    # kohya's scripts, or --alpha, give an alpha of 0 another meaning.
    alphas = [key for u in updates.values() if u.scale for key in u.sources if key.endswith(".alpha")]
    if zeros := [key for key in alphas if not read_number(adapter.checkpoint.tensors[key])]:
        message = "ComfyUI takes an alpha of 0 for a scale of 0, so these modules would have no effect"
        yield Finding(Code.SCALE_IGNORED, label, message, zeros)
    if bounded := [name for name, u in updates.items() if isinstance(u, Oft) and u.exceeds_alpha()]:
        message = "ComfyUI takes an OFT's alpha for a tighter bound than training did"
        yield Finding(Code.SCALE_IGNORED, label, message, bounded)
    if modules := native.list_computed_otherwise(adapter):
        finding = Finding(Code.LOADERS_DIFFER, label, native.OTHER_FORMULA, modules, native.MERGE_INSTEAD)
        yield finding.with_severity("warning")


def _check_either(adapter: Adapter, family: Denoiser | None, spellings: list[Written]) -> Iterator[Finding]:
    """The makers' code reads native names, and a trainer its own, so those have a loader in any case."""
    if family is None or not adapter.list_modules():
        return
    of_trainers = ("lycoris_", "lora_unet_") if family.is_trained_under_diffusers_names else ("lycoris_",)
    skipped = [
        written
        for written in list_skipped_by_diffusers(spellings, family)
        if is_transformer(written.component)
        and written.prefix not in of_trainers
        and written.ending.startswith("lora_down")
        and not family.list_rules_for_native(written.path)
        and not is_read_by_comfy(written, family)
    ]
    if skipped:
        yield _describe_skipped(adapter, skipped, f"neither diffusers nor ComfyUI reads for {family.title}")


def _check_scales(adapter: Adapter, spellings: list[Written], loader: str) -> Iterator[Finding]:
    scales = {one.module: adapter.updates[one.module].scale for one in spellings if not one.has("alpha")}
    if lost := [f"{name} has scale {scale:g}" for name, scale in scales.items() if scale not in (None, 1)]:
        message = f"{loader} does not read the alpha of {counted(len(lost), 'module')}, and would use scale 1"
        yield Finding(Code.SCALE_IGNORED, adapter.label, message, lost)


def _describe_skipped(adapter: Adapter, skipped: list[Written], clause: str) -> Finding:
    keys = list(dict.fromkeys(adapter.updates[written.module].sources[0] for written in skipped))
    message = f"it has keys for {counted(len(keys), 'module')} that {clause}"
    return Finding(Code.RUNTIME_IGNORES, adapter.label, message, keys)


def _offer_conversion(finding: Finding, adapter: Adapter, to: str, base: str | None) -> Finding:
    try:
        with keep_log():
            LOADERS[to].write(adapter, WriteOptions())
            require_no_doubts()
    except AdapterctlError as error:
        finding.hint = error.hint
        return finding
    finding.hint = "Convert it:"
    return offer(finding, adapter, "remap-keys", "--to", to, *(("--base", as_argument(base)) if base else ()))


_OLD_WORDS = ("lora.down", "lora_linear_layer.down")
_NOT_IN_COMFY = ("lora_magnitude_vector", "lora_B.bias", "scalar", "diff_m")


class Written(NamedTuple):
    """How a file spells one module."""

    module: str
    prefix: str
    """With any wrappers."""
    path: str
    keys: list[DiffusionKey]
    is_processor: bool
    """Whether it is named as diffusers' attention processors once were."""

    @property
    def ending(self) -> str:
        """Its word for A, with any adapter's name, and `+alpha` if it has that tensor. Or else its kind."""
        if first := next((key for key in self.keys if key.role == "lora_A"), None):
            return ".".join(filter(None, (first.spelling, first.adapter))) + "+alpha" * self.has("alpha")
        return min(key.role for key in self.keys if key.role != "alpha").partition("_w")[0]

    @property
    def component(self) -> str:
        return get_component(self.module)

    def has(self, *words: str) -> bool:
        """Whether any of its keys has one of these roles or spellings."""
        return any(key.role in words or key.spelling in words for key in self.keys)


def _describe_spellings(adapter: Adapter) -> Iterator[Written]:
    """Describe how the file of a standardised adapter spells each module."""
    for module, update in adapter.updates.items():
        if keys := parse_keys(update.sources):
            source, key = next(iter(keys.items()))
            is_text = is_text_encoder(get_component(module))
            path = module.partition(".")[2] if is_text else split_prefix(key.stem)[1]
            prefix = source.partition(path)[0] if path in source else split_prefix(source)[0] or source
            yield Written(module, prefix, path, list(keys.values()), key.stem not in source)


def is_read_by_comfy(written: Written, family: Denoiser) -> bool:
    if written.has(*_NOT_IN_COMFY) or any(key.adapter not in (None, "default") for key in written.keys):
        return False
    if is_text_encoder(written.component):
        stem, encoder = written.keys[0].stem, find_text_encoder(written.path)
        if encoder and encoder.comfy_reads_only_as in (None, family.encoders.get(written.component)):
            return re.match(rf"text_encoders\.|{encoder.comfy_reads}", stem) is not None
        return stem.startswith("text_encoders.")
    return _is_denoiser_read_by_comfy(written, family)


def _is_denoiser_read_by_comfy(written: Written, family: Denoiser) -> bool:
    prefix, path = written.prefix, written.path
    if family.component == "unet" and family.find_module(path) and prefix not in (family.comfy_reads or ()):
        return written.is_processor or (prefix in ("", "unet.") and ".to_" not in path)
    if (module := family.find_module(path)) and prefix in (family.comfy_reads or ()):
        return not module.startswith(family.comfy_skips)
    if prefix not in (f"{NATIVE}.", "lora_unet_", "lora_unet__", *family.comfy_reads_natives):
        return False
    matched = ("always",) if prefix.endswith("_") else ("always", "dotted")
    return any(rule.in_comfy in matched for rule in family.list_rules_for_native(path))


def list_skipped_by_diffusers(spellings: list[Written], family: Denoiser | None) -> list[Written]:
    blocks = Counter(layer_of(written.module) for written in spellings if not is_text_encoder(written.module))
    numbers = [number for number in blocks if number is not None]
    fewest = min((blocks[number] for number in range(max(numbers, default=-1) + 1)), default=0)
    return [written for written in spellings if not _is_read_by_diffusers(written, family, fewest)]


def _is_read_by_diffusers(written: Written, family: Denoiser | None, fewest: int) -> bool:
    """Whether diffusers applies a module. Each block from the first on has at least `fewest` modules."""
    component, ending, stem = written.component, written.ending, written.keys[0].stem
    if written.has("dora_scale", "diff_b", "scalar", "magnitude"):
        return False
    is_own = stem.startswith(f"{component}.")
    if not is_text_encoder(component):
        stem, prefixes = written.prefix + written.path, (f"{component}.", f"{component}.text_model.")
        is_own = written.prefix in prefixes and written.module.endswith(written.path)
    if (is_own and ending in ("lora_A", *_OLD_WORDS)) or (written.is_processor and ending in _OLD_WORDS):
        return True
    if family is None:
        return False
    if ending == "lokr":
        return family.diffusers_loads_lokr and (is_own or written.prefix in (f"{NATIVE}.", "lycoris_"))
    return any(
        ending in reads.endings and re.match(reads.stems, stem) and fewest >= reads.per_block
        for reads in family.diffusers_reads
    )
