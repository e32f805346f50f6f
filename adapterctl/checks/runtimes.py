"""What a runtime would refuse or silently ignore. docs/check.md names the versions described."""

import contextlib
import glob
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import layer_of
from adapterctl.adapters.update import Update
from adapterctl.architectures.language.experts import expert_module, list_roles
from adapterctl.architectures.language.gguf import TEMPLATE
from adapterctl.architectures.language.moves import side_of
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding
from adapterctl.checks.faults import offer, require_sound
from adapterctl.dialects import mlx
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.peft import writer as peft_writer
from adapterctl.dialects.peft.config import PeftConfig, is_set
from adapterctl.errors import AdapterctlError, Code, UnsupportedError
from adapterctl.errors.findings import Finding, keep_log
from adapterctl.plan.tokenizer import TOKENIZER_CONFIG, Tokenizer
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import as_number
from adapterctl.text import as_argument, counted

_MERGE = "Serve a merged model, from `adapterctl merge`."
_SERVE = "Serve it with peft."
_REQUIRED = ("r", "lora_alpha", "target_modules")
_NOT_PLAIN = (Code.RESIDUAL_BASE, Code.NOT_MERGEABLE, Code.NO_FORMULA)
_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_VLLM_DEFAULT_RANK = 16
_VLLM_FIELDS = (
    *("use_dora", "lora_bias", "alora_invocation_tokens"),
    *("layer_replication", "use_bdlora", "use_qalora"),
)
_VLLM_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "lora_ga")
_VLLM_HEADS = ("score", "classifier")
_VLLM_STACKS_EXPERTS = ("gpt_oss", "qwen3_vl_moe", "qwen3_5_moe", "qwen3_omni_moe", "interns1_pro")
_TEMPLATE_FLAGS = {
    "vllm": "--chat-template {}",
    "sglang": "--chat-template {}",
    "llama.cpp": "--jinja --chat-template-file {}",
    "mlx": '--chat-template "$(cat {})"',
}
_SKIPPED_BY_VLLM = re.compile(r"\.(embed_tokens|lm_head)\.base_layer\.weight$")
_SKIPPED_BY_LLAMA_CPP = re.compile(r"\.base_layer\.weight|_layernorm|\.norm")
_FOLD = "Fold the scale into the factors:"
_EMBEDDINGS = ("embed_tokens", "lm_head")


@dataclass
class Subject:
    """An adapter that a runtime is to serve."""

    adapter: Adapter
    bound: Binding | None
    reads_values: bool

    @property
    def base(self) -> Part | None:
        return self.bound.base if self.bound else None

    @property
    def base_flag(self) -> tuple[str, ...]:
        return ("--base", as_argument(self.base.label)) if self.base else ()

    @property
    def way_out(self) -> str:
        """What to serve where the runtime does not take the adapter."""
        if self.has(Code.PROMPT_METHOD):
            return "`adapterctl load-prefix` writes it in the form that its own loader reads."
        return _SERVE if self.has(Code.NOT_MERGEABLE) else _MERGE

    @property
    def towers(self) -> list[str]:
        return [module for module in self.adapter.updates if side_of(module) == "tower"]

    @property
    def tables(self) -> list[str]:
        return [module for module in self.adapter.updates if module.endswith(_EMBEDDINGS)]

    @property
    def unusual(self) -> list[str]:
        """The settings by which it is more than a plain LoRA."""
        return [f"{fault.name} {fault.cause}" for fault in self.adapter.faults if fault.code in _NOT_PLAIN]

    def has(self, code: Code) -> bool:
        return any(fault.code == code for fault in self.adapter.faults)

    def find(self, code: Code, message: str, details: Iterable[str] = (), hint: str = "") -> Finding:
        return Finding(code, self.adapter.label, message, list(details), hint or self.way_out)

    def refuse(self, message: str, details: Iterable[str] = (), hint: str = "") -> Finding:
        return self.find(Code.RUNTIME_REFUSES, message, details, hint)

    def remap(self, finding: Finding, hint: str, *flags: str) -> Finding:
        """Offer `remap-keys` with these flags as the repair."""
        return offer(replace(finding, hint=hint), self.adapter, "remap-keys", *flags)


def check_runtime(runtime: str, subject: Subject) -> Iterator[Finding]:
    adapter, folder = subject.adapter, subject.adapter.checkpoint.folder
    is_folder = adapter.checkpoint.owns_folder and folder is not None and folder.has(ADAPTER_CONFIG)
    if runtime != "peft" and adapter.method != "LORA":
        yield subject.refuse(f"{runtime} takes LoRA only, and this is {adapter.method}")
        return
    yield from check_template(runtime, adapter, subject.base)
    if runtime == "mlx":
        yield from _check_mlx(subject)
    elif adapter.dialect.loaded_by_peft and is_folder:
        yield from _check_companions(runtime, subject)
        checks = {"vllm": _check_vllm, "sglang": _check_sglang, "llama.cpp": _check_llama_cpp}
        yield from checks[runtime](subject) if runtime in checks else ()
    elif (runtime, adapter.dialect.name) != ("llama.cpp", "gguf"):
        yield _explain_not_a_peft_folder(runtime, subject)


def _check_companions(runtime: str, subject: Subject) -> Iterator[Finding]:
    if files := sorted({saved.companion for saved in subject.adapter.saved.values() if saved.companion}):
        message = f"{runtime} does not read the trained weights beside it"
        hint = "Join them into one adapter:" if runtime == "peft" else ""
        finding = subject.find(Code.COMPANION_IGNORED, message, files, hint)
        yield offer(finding, subject.adapter, "split-vit", "--join") if runtime == "peft" else finding


def check_template(runtime: str, adapter: Adapter, base: Part | None) -> Iterator[Finding]:
    """A server takes the chat template from the base, even if the adapter was trained with another."""
    if runtime not in _TEMPLATE_FLAGS:
        return
    own = Tokenizer.of_adapter(adapter.checkpoint)
    theirs = Tokenizer.of_model(base.checkpoint).template if base else None
    if base and base.checkpoint.header:
        theirs = base.checkpoint.header.get(TEMPLATE, str)
    if own.template and own.template.strip() != (theirs or "").strip():
        is_file = "chat_template.jinja" in own.files
        file = as_argument(os.path.join(adapter.label, "chat_template.jinja")) if is_file else "FILE"
        hint = "Start" if is_file else f"Save the chat_template of its {TOKENIZER_CONFIG} as FILE, and start"
        hint += f" the server with {_TEMPLATE_FLAGS[runtime].format(file)}"
        message = f"{runtime} would use the base's chat template, and not the one that it was trained with"
        finding = Finding(Code.NEEDS_FLAG, adapter.label, message, hint=hint)
        yield finding if base else finding.with_severity("note")


def _explain_not_a_peft_folder(runtime: str, subject: Subject) -> Finding:
    adapter = subject.adapter
    finding = subject.find(Code.NOT_A_PEFT_FOLDER, f"{runtime} reads a PEFT folder, with {ADAPTER_CONFIG}")
    if subject.has(Code.PROMPT_METHOD) or not (adapter.updates or subject.has(Code.NO_FORMULA)):
        return finding
    if not (adapter.dialect.loaded_by_peft or adapter.dialect.has_one_tied_layer):
        try:
            peft_writer.write(adapter, WriteOptions())
        except UnsupportedError as error:
            return replace(finding, details=[error.message])
    if adapter.holds_base:
        return offer(replace(finding, hint="Convert it:"), adapter, "extract")
    base = subject.base_flag if adapter.dialect.has_one_tied_layer else ()
    return subject.remap(finding, "Convert it:", "--to", "peft", *base)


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
        if alpha is not None and not math.isclose(update.scale, alpha / update.rank)
        if module.rpartition(".")[0] not in adapter.updates  # An attention's out_proj has its parent's scale.
    ]


def _list_refused_by_vllm(adapter: Adapter) -> Iterator[str]:
    config = adapter.config
    yield from (f"{field} is set" for field in _VLLM_FIELDS if is_set(config.get(field)))
    yield from (f"{field} is missing" for field in _REQUIRED if field not in config)
    if config.get("bias", "none") != "none":
        yield f"bias is {config['bias']}"
    if adapter.initialisation not in _VLLM_INITS:
        yield f"init_lora_weights is {adapter.initialisation}"
    yield from (f"{name} holds trainable tokens" for name, u in adapter.updates.items() if u.token_indices)
    if config.get("task_type") == "TOKEN_CLS" and adapter.saved:
        yield "it has a head for each token"


def _check_vllm(subject: Subject) -> Iterator[Finding]:
    adapter, config = subject.adapter, subject.adapter.config
    if refused := list(_list_refused_by_vllm(adapter)):
        yield subject.refuse("vLLM refuses its config", refused)
    listed = PeftConfig(config, adapter.label).names("modules_to_save")
    held = {name for name in listed for saved in adapter.saved if f"{name}." in saved}
    if idle := [name for name in listed if name not in (*_VLLM_HEADS, *held)]:
        message = "vLLM refuses these entries of modules_to_save, although they saved nothing"
        yield subject.remap(subject.refuse(message, idle), "Drop them:", "--to", "peft")
    if adapter.initialisation == "lora_ga" or is_set(config.get("kasa_config")):
        yield subject.find(Code.RUNTIME_IGNORES, "vLLM would run it on a base that training had changed")
    yield from _check_whole_tensors(subject, "vLLM", _drop_heads(adapter.saved), _SKIPPED_BY_VLLM.search)
    yield from _check_vllm_flags(subject)
    yield from _check_vllm_experts(subject)
    if bound := subject.bound:
        old, new = bound.base.all_tensors, bound.saved
        if resized := [n for n in _drop_heads(new) if n in old and new[n].tensor.shape != old[n].shape]:
            yield subject.refuse("vLLM cannot change the vocabulary's size", resized)


def _drop_heads(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.split(".")[-2:][0] not in _VLLM_HEADS]


def _check_vllm_flags(subject: Subject) -> Iterator[Finding]:
    adapter, needed = subject.adapter, find_vllm_max_lora_rank(subject.adapter)
    if needed is None:
        is_plain = not adapter.faults and all(update.is_additive for update in adapter.updates.values())
        hint = f"Lower it with `adapterctl resize --rank {_VLLM_RANKS[-1]}`, or merge it." if is_plain else ""
        yield subject.find(Code.RANK_TOO_HIGH, f"vLLM takes ranks up to {_VLLM_RANKS[-1]}", hint=hint)
    elif needed > _VLLM_DEFAULT_RANK:
        message, hint = "its rank is above vLLM's default limit", f"Start vLLM with --max-lora-rank {needed}."
        yield subject.find(Code.NEEDS_FLAG, message, hint=hint).with_severity("note")
    if subject.tables:
        message = "vLLM 0.32 applies the updates of embeddings, and 0.35 does so only on request"
        hint = "Start vLLM with --enable-lora-embedding-modules, if it has that flag."
        yield subject.find(Code.NEEDS_FLAG, message, subject.tables, hint).with_severity("note")
    if towers := subject.towers:
        hint = "Start vLLM with --enable-tower-connector-lora."
        yield subject.find(Code.NEEDS_FLAG, "by default vLLM ignores the updates of towers", towers, hint)


def _check_vllm_experts(subject: Subject) -> Iterator[Finding]:
    """vLLM takes one layout of experts for each family, and needs an update of each of their weights."""
    adapter, base = subject.adapter, subject.base
    experts = list(filter(None, map(expert_module, adapter.updates)))
    roles: dict[tuple[str, int], set[str]] = defaultdict(set)
    for name in adapter.parameters():
        roles[name.rpartition(".")[0], 0].update(list_roles(name))
    for expert in experts:
        roles[expert.owner, expert.expert].add(expert.role)
    if partial := {
        owner
        for (owner, _), found in roles.items()
        if {"up", "down"} - found or ("gate" not in found and base and base.shape(f"{owner}.gate_up_proj"))
    }:
        message = "vLLM needs an update of all the weights of a layer's experts, or of none"
        yield subject.refuse(message, sorted(partial))
    elif base is None and adapter.parameters():
        message = "vLLM takes the stacked factors of experts for a few families only"
        hint = "With --base, check tells whether this is one."
        yield subject.refuse(message, hint=hint).with_severity("warning")
    elif base and roles and (base.model_type in _VLLM_STACKS_EXPERTS) == bool(experts):
        yield _refuse_layout(subject, "vLLM", "fused" if experts else "per-expert")


def _refuse_layout(subject: Subject, runtime: str, layout: str) -> Finding:
    message = f"for this model, {runtime} takes the factors of experts only in the {layout} layout"
    return subject.remap(subject.refuse(message), "Convert them:", "--experts", layout, *subject.base_flag)


def _list_refused_by_sglang(adapter: Adapter, base: Part | None) -> Iterator[str]:
    yield from (f"{field} is missing" for field in _REQUIRED if field not in adapter.config)
    yield from (f"{f} is set" for f in ("use_dora", "rank_pattern") if is_set(adapter.config.get(f)))
    for module in adapter.updates:
        for own, needed in (("q", "v"), ("k", "q"), ("v", "q"), ("up", "gate")):
            other = f"{module.removesuffix(f'{own}_proj')}{needed}_proj"
            exists = base.shape(f"{other}.weight") if base else own != "up"
            if module.endswith(f".{own}_proj") and exists and other not in adapter.updates:
                yield f"{module} has an update and {needed}_proj, which is fused with it, has none"
    if base and base.embedding:
        added = Tokenizer.of_adapter(adapter.checkpoint).read_json("added_tokens.json")
        rows = base.all_tensors[base.embedding].rows
        yield from (f"it adds the token {text}" for text, n in added.items() if (as_number(n) or 0) >= rows)


def _check_sglang(subject: Subject) -> Iterator[Finding]:
    adapter = subject.adapter
    if refused := list(_list_refused_by_sglang(adapter, subject.base)):
        yield subject.refuse("SGLang cannot load it", refused)
    targets = adapter.config.get("target_modules")
    if isinstance(targets, str) and targets not in ("all", "all-linear"):
        finding = subject.refuse("SGLang takes no regular expression as target_modules")
        yield subject.remap(finding, "Write them as a list:", *(subject.base_flag or ("--base", "BASE")))
    if adapter.parameters():
        yield _refuse_layout(subject, "SGLang", "per-expert")
    others = [_describe_update(m, u) for m, u in adapter.updates.items() if u.token_indices or u.needs_bias]
    if ignored := [*subject.unusual, *others, *(f"{module} is in a tower" for module in subject.towers)]:
        yield subject.find(Code.RUNTIME_IGNORES, "SGLang applies only a plain LoRA's factors", ignored)
    yield from _check_whole_tensors(subject, "SGLang", adapter.saved, lambda key: layer_of(key) is None)
    if scales := find_special_scales(adapter):
        finding = subject.find(Code.SCALE_IGNORED, "SGLang ignores use_rslora and alpha_pattern", scales)
        yield subject.remap(finding, _FOLD, "--fold-scale")


def _check_mlx(subject: Subject) -> Iterator[Finding]:
    adapter, base = subject.adapter, subject.base
    refused = [f"it is spelled for {adapter.dialect.name}"]
    if adapter.dialect is mlx.DIALECT:
        depth = as_number(base.config.get("num_hidden_layers")) if base else None
        refused = list(mlx.list_refused(adapter.checkpoint, depth))
    if refused:
        finding = subject.refuse("mlx-lm cannot load it as it is", refused)
        with contextlib.suppress(AdapterctlError), keep_log():
            if subject.unusual:
                require_sound(adapter)
            if not adapter.parameters():  # The conversion takes these apart first.
                mlx.write(adapter, WriteOptions(base=base))
            finding = subject.remap(finding, "Convert it:", "--to", "mlx", *subject.base_flag)
        yield finding


def _list_refused_by_llama_cpp(subject: Subject) -> Iterator[str]:
    for module, update in subject.adapter.updates.items():
        if not update.as_lora() or not update.is_additive or update.needs_bias:
            yield _describe_update(module, update)
    yield from (f"{module} is in a tower" for module in subject.towers)
    if subject.base and any(len(tie.members) > 1 and tie.flagged for tie in subject.base.ties):
        yield from (f"{module} is tied to its twin" for module in subject.tables)


def _check_llama_cpp(subject: Subject) -> Iterator[Finding]:
    adapter, activation = subject.adapter, "alora_invocation_tokens"
    if refused := list(_list_refused_by_llama_cpp(subject)):
        count = counted(len(refused), "module")
        yield subject.refuse(f"llama.cpp or its converter stops at {count}", refused)
    if ignored := [one for one in subject.unusual if not one.startswith(activation)]:
        message = "llama.cpp's converter would treat it as a plain LoRA"
        yield subject.find(Code.RUNTIME_IGNORES, message, ignored)
    if adapter.config.get(activation):
        message = "llama.cpp activates it one token before its invocation, where peft does so at it"
        hint = "Convert it with convert_lora_to_gguf.py, and compare the answers."
        yield subject.find(Code.RUNTIME_IGNORES, message, hint=hint).with_severity("warning")
    if subject.bound is None and subject.tables:
        message = "llama.cpp cannot apply these updates if the base ties its embedding and head"
        hint = "With --base, check tells whether it does."
        yield subject.refuse(message, subject.tables, hint).with_severity("warning")
    yield from _check_whole_tensors(subject, "llama.cpp", adapter.saved, _SKIPPED_BY_LLAMA_CPP.search)
    if scales := find_special_scales(adapter):
        message = "llama.cpp's converter ignores use_rslora and alpha_pattern"
        hint = "`adapterctl remap-keys --to gguf` converts it with each module's own scale."
        finding = subject.find(Code.SCALE_IGNORED, message, scales, "" if refused or ignored else hint)
        has_one_rank = len({update.rank for update in adapter.updates.values()}) == 1
        yield subject.remap(finding, _FOLD, "--fold-scale") if has_one_rank else finding


def _describe_update(module: str, update: Update) -> str:
    kind = "a lora_bias" if update.needs_bias else f"an update of the kind {update.label}"
    return f"{module} has {'trainable tokens' if update.token_indices else kind}"


def _check_whole_tensors(
    subject: Subject, runtime: str, names: Iterable[str], is_skipped: Callable[[str], object]
) -> Iterator[Finding]:
    """A tensor saved whole may be skipped or dropped only if it equals the base's."""
    saved = subject.adapter.saved
    keys = [saved[name].source for name in names if not saved[name].companion]
    unchanged = subject.bound.copies_of_base() if subject.bound and subject.reads_values else None
    if refused := [key for key in keys if not is_skipped(key)]:
        hint = "Training changed them, so dropping them loses that."
        if unchanged is None:
            hint = "With --base, check tells whether they equal the base's. If they differ:"
        message = f"{runtime} refuses {counted(len(refused), 'tensor')} saved whole"
        finding = subject.find(Code.WHOLE_TENSORS, message, refused, f"{hint} {subject.way_out}")
        if unchanged and unchanged.issuperset(refused):
            hint = "They equal the base's, so nothing is lost without them:"
            finding = subject.remap(finding, hint, *(f"--exclude={glob.escape(key)}" for key in refused))
        yield finding
    if lost := [key for key in keys if is_skipped(key) and key not in (unchanged or ())]:
        message = f"{runtime} silently ignores {counted(len(lost), 'tensor')} saved whole"
        if unchanged is None:
            hint = "That is harmless if they equal the base's, which check tells with --base."
            yield subject.find(Code.RUNTIME_IGNORES, message, lost, hint).with_severity("warning")
        else:
            yield subject.find(Code.RUNTIME_IGNORES, f"{message}, which differ from the base's", lost)
