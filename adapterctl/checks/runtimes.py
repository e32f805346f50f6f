"""What a runtime would refuse or silently ignore. docs/check.md names the versions described."""

from __future__ import annotations

import glob
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.update import Update
from adapterctl.architectures.language.moves import side_of
from adapterctl.binding.bind import Binding
from adapterctl.binding.lookup import Lookup
from adapterctl.checks.faults import offer
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.peft import config as peft_fields
from adapterctl.dialects.peft import writer as peft_writer
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.errors import Code, UnsupportedError
from adapterctl.errors.findings import Finding
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.text import as_argument, counted

_MERGE = "Serve a merged model, from `adapterctl merge`."
_SERVE = "Serve it with peft."
_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_VLLM_DEFAULT_RANK = 16
_VLLM_FIELDS = (
    "use_dora",
    "lora_bias",
    "alora_invocation_tokens",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
)
_VLLM_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "lora_ga")
_VLLM_HEADS = ("score", "classifier")
_EMBEDDINGS = ("embed_tokens", "lm_head")


@dataclass
class Subject:
    adapter: Adapter
    bound: tuple[Lookup, Binding] | None
    reads_values: bool

    @property
    def way_out(self) -> str:
        """What to serve where the runtime does not take the adapter."""
        if self.has(Code.PROMPT_METHOD):
            return "`adapterctl load-prefix` writes it in the form that its own loader reads."
        return _SERVE if self.has(Code.NOT_MERGEABLE) else _MERGE

    def has(self, *codes: str) -> bool:
        return any(fault.code in codes for fault in self.adapter.faults)

    def finding(self, code: Code, message: str, details: list[str], hint: str = "") -> Finding:
        return Finding(code, self.adapter.label, message, details, hint or self.way_out)


def check_runtime(runtime: str, subject: Subject) -> Iterator[Finding]:
    adapter, folder = subject.adapter, subject.adapter.checkpoint.folder
    is_folder = adapter.checkpoint.owns_folder and folder is not None and folder.has(ADAPTER_CONFIG)
    if runtime != "peft" and adapter.method != "LORA":
        yield subject.finding(
            Code.RUNTIME_REFUSES, f"{runtime} takes LoRA only, and this is {adapter.method}", []
        )
        return
    if not adapter.dialect.loaded_by_peft or not is_folder:
        yield _explain_not_a_peft_folder(runtime, subject)
        return
    if companions := sorted({saved.companion for saved in adapter.saved.values() if saved.companion}):
        finding = subject.finding(
            Code.COMPANION_IGNORED, f"{runtime} does not read the trained weights beside it", companions
        )
        if runtime == "peft":
            finding.hint = "Join them into one adapter:"
            offer(finding, adapter, "split-vit", "--join")
        yield finding
    if runtime != "peft":
        yield from (_check_vllm if runtime == "vllm" else _check_llama_cpp)(subject)


def _explain_not_a_peft_folder(runtime: str, subject: Subject) -> Finding:
    adapter = subject.adapter
    finding = subject.finding(
        Code.NOT_A_PEFT_FOLDER, f"{runtime} reads a PEFT folder, with {ADAPTER_CONFIG}", []
    )
    if subject.has(Code.PROMPT_METHOD) or not (adapter.updates or subject.has(Code.NO_FORMULA)):
        return finding
    if not (adapter.dialect.loaded_by_peft or adapter.dialect.has_one_tied_layer):
        try:
            peft_writer.write(adapter, WriteOptions())
        except UnsupportedError as error:
            finding.details.append(error.message)
            return finding
    finding.hint = "Convert it:"
    if adapter.holds_base:
        return offer(finding, adapter, "extract")
    base = (
        ("--base", as_argument(subject.bound[0].base.label))
        if subject.bound and adapter.dialect.has_one_tied_layer
        else ()
    )
    return offer(finding, adapter, "remap-keys", "--to", "peft", *base)


def find_vllm_max_lora_rank(adapter: Adapter) -> int | None:
    """The least value of that flag which vLLM accepts for `adapter`. It goes by the config."""
    ranks = [adapter.config.get("r", 0), *(adapter.config.get("rank_pattern") or {}).values()]
    rank = max(rank for rank in (0, *ranks) if isinstance(rank, int))
    return next((allowed for allowed in _VLLM_RANKS if allowed >= rank), None)


def find_special_scales(adapter: Adapter) -> list[str]:
    """The modules whose scale is not the config's lora_alpha over their rank."""
    is_lora = adapter.dialect.loaded_by_peft and adapter.method == "LORA"
    alpha = PeftConfig(adapter.config, adapter.label).stated_alpha if is_lora else None
    return [
        f"{module} has scale {update.scale:.4g}, not {alpha / update.rank:.4g}"
        for module, update in adapter.loras().items()
        if alpha is not None
        and module.rpartition(".")[0]
        not in adapter.updates  # An attention's out_proj has its parent's scale.
        and not math.isclose(update.scale, alpha / update.rank)
    ]


def _list_refused_by_vllm(adapter: Adapter) -> list[str]:
    config = adapter.config
    refused = [f"{field} is set" for field in _VLLM_FIELDS if peft_fields.is_set(config.get(field))]
    refused += [
        f"{field} is missing" for field in ("r", "lora_alpha", "target_modules") if field not in config
    ]
    if config.get("bias", "none") != "none":
        refused.append(f"bias is {config['bias']}")
    if adapter.initialisation not in _VLLM_INITS:
        refused.append(f"init_lora_weights is {adapter.initialisation}")
    refused += [
        f"{module} holds trainable tokens" for module, u in adapter.updates.items() if u.token_indices
    ]
    listed = PeftConfig(config, adapter.label).names("modules_to_save")
    held = {name for name in listed for saved in adapter.saved if f"{name}." in saved}
    refused += [f"modules_to_save has {name}" for name in listed if name not in (*_VLLM_HEADS, *held)]
    return refused


def _check_vllm(subject: Subject) -> Iterator[Finding]:
    adapter, config = subject.adapter, subject.adapter.config
    if refused := _list_refused_by_vllm(adapter):
        yield subject.finding(Code.RUNTIME_REFUSES, "vLLM refuses its config", refused)
    if adapter.initialisation == "lora_ga" or peft_fields.is_set(config.get("kasa_config")):
        yield subject.finding(
            Code.RUNTIME_IGNORES, "vLLM would run it on a base that training had changed", []
        )

    def is_head(name: str) -> bool:
        return name.split(".")[-2:][0] in _VLLM_HEADS

    def is_skipped(key: str) -> bool:
        return key.endswith(tuple(f".{name}.base_layer.weight" for name in _EMBEDDINGS))

    yield from _check_whole_tensors(
        subject, "vLLM", [name for name in adapter.saved if not is_head(name)], is_skipped
    )
    yield from _check_vllm_flags(subject)
    if subject.bound:
        lookup, binding = subject.bound
        resized = [
            n
            for n, s in binding.saved.items()
            if n in lookup.tensors and s.tensor.shape != lookup.tensors[n].shape
        ]
        if resized := [name for name in resized if not is_head(name)]:
            yield subject.finding(Code.RUNTIME_REFUSES, "vLLM cannot change the vocabulary's size", resized)


def _check_vllm_flags(subject: Subject) -> Iterator[Finding]:
    adapter = subject.adapter
    needed = find_vllm_max_lora_rank(adapter)
    if needed is None:
        is_plain = not adapter.faults and all(update.is_additive for update in adapter.updates.values())
        hint = f"Lower it with `adapterctl resize --rank {_VLLM_RANKS[-1]}`, or merge it." if is_plain else ""
        yield subject.finding(Code.RANK_TOO_HIGH, f"vLLM takes ranks up to {_VLLM_RANKS[-1]}", [], hint)
    elif needed > _VLLM_DEFAULT_RANK:
        hint = f"Start vLLM with --max-lora-rank {needed}."
        yield subject.finding(
            Code.NEEDS_FLAG, "its rank is above vLLM's default limit", [], hint
        ).with_severity("note")
    for modules, what, flag in (
        (
            [m for m in adapter.updates if m.endswith(_EMBEDDINGS)],
            "embeddings",
            "--enable-lora-embedding-modules",
        ),
        ([m for m in adapter.updates if side_of(m) == "tower"], "towers", "--enable-tower-connector-lora"),
    ):
        if modules:
            message = f"by default vLLM ignores the updates of {what}"
            yield subject.finding(Code.NEEDS_FLAG, message, modules, f"Start vLLM with {flag}.")


def _list_refused_by_llama_cpp(subject: Subject) -> list[str]:
    adapter = subject.adapter
    refused = [
        f"{module} has {_describe_update(update)}"
        for module, update in adapter.updates.items()
        if not update.as_lora() or not update.is_additive or update.needs_bias
    ]
    refused += [f"{module} is in a tower" for module in adapter.updates if side_of(module) == "tower"]
    if subject.bound and any(len(tie.members) > 1 and tie.flagged for tie in subject.bound[0].ties):
        refused += [f"{module} is tied to the embedding" for module in adapter.updates if module == "lm_head"]
    return refused


def _check_llama_cpp(subject: Subject) -> Iterator[Finding]:
    adapter = subject.adapter
    if refused := _list_refused_by_llama_cpp(subject):
        yield subject.finding(
            Code.RUNTIME_REFUSES, f"llama.cpp's converter stops at {counted(len(refused), 'module')}", refused
        )
    if ignored := [
        f"{f.name} {f.cause}"
        for f in adapter.faults
        if f.code in (Code.RESIDUAL_BASE, Code.NOT_MERGEABLE, Code.NO_FORMULA)
    ]:
        yield subject.finding(
            Code.RUNTIME_IGNORES, "llama.cpp's converter would treat it as a plain LoRA", ignored
        )

    def is_skipped(key: str) -> bool:
        return any(part in key for part in (".base_layer.weight", "_layernorm", ".norm"))

    yield from _check_whole_tensors(subject, "llama.cpp", list(adapter.saved), is_skipped)
    if scales := find_special_scales(adapter):
        message = "llama.cpp's converter ignores use_rslora and alpha_pattern"
        finding = subject.finding(Code.SCALE_IGNORED, message, scales, "Fold the scale into the factors:")
        if len({update.rank for update in adapter.updates.values()}) == 1:
            offer(finding, adapter, "remap-keys", "--fold-scale")
        elif refused or ignored:
            finding.hint = subject.way_out
        else:
            finding.hint = "`adapterctl remap-keys --to gguf` converts it with each module's own scale."
        yield finding


def _describe_update(update: Update) -> str:
    if update.token_indices:
        return "trainable tokens"
    return "a lora_bias" if update.needs_bias else f"an update of the kind {update.label}"


def _check_whole_tensors(
    subject: Subject, runtime: str, names: list[str], is_skipped: Callable[[str], bool]
) -> Iterator[Finding]:
    """A tensor saved whole may be skipped or dropped only if it equals the base's."""
    adapter = subject.adapter
    keys = [adapter.saved[name].source for name in names if not adapter.saved[name].companion]
    unchanged = _find_copies_of_base(subject)
    refused = [key for key in keys if not is_skipped(key)]
    if refused:
        finding = subject.finding(
            Code.WHOLE_TENSORS, f"{runtime} refuses {counted(len(refused), 'tensor')} saved whole", refused
        )
        if unchanged is None:
            finding.hint = (
                f"With --base, check tells whether they equal the base's. If they differ: {subject.way_out}"
            )
        elif unchanged.issuperset(refused):
            finding.hint = "They equal the base's, so nothing is lost without them:"
            offer(finding, adapter, "remap-keys", *(f"--exclude={glob.escape(key)}" for key in refused))
        else:
            finding.hint = f"Training changed them, so dropping them loses that. {subject.way_out}"
        yield finding
    if lost := [key for key in keys if is_skipped(key) and key not in (unchanged or ())]:
        message = f"{runtime} silently ignores {counted(len(lost), 'tensor')} saved whole"
        if unchanged is None:
            hint = "That is harmless if they equal the base's, which check tells with --base."
            yield subject.finding(Code.RUNTIME_IGNORES, message, lost, hint).with_severity("warning")
        else:
            yield subject.finding(Code.RUNTIME_IGNORES, f"{message}, which differ from the base's", lost)


def _find_copies_of_base(subject: Subject) -> set[str] | None:
    if subject.bound is None or not subject.reads_values:
        return None
    lookup, binding = subject.bound
    return binding.copies_of_base(lookup)
