"""What a runtime would refuse or silently ignore. docs/check.md names the versions described."""

from __future__ import annotations

import contextlib
import glob
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import layer_of
from adapterctl.adapters.update import Update
from adapterctl.architectures.language.experts import expert_module, list_roles
from adapterctl.architectures.language.moves import side_of
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding
from adapterctl.checks.faults import offer, require_sound
from adapterctl.containers.sidecars import list_adapter_sidecars, list_model_sidecars
from adapterctl.dialects import mlx
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.peft import config as peft_fields
from adapterctl.dialects.peft import writer as peft_writer
from adapterctl.dialects.peft.config import PeftConfig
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
    "use_dora",
    "lora_bias",
    "alora_invocation_tokens",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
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
_EMBEDDINGS = ("embed_tokens", "lm_head")


@dataclass
class Subject:
    adapter: Adapter
    bound: Binding | None
    reads_values: bool

    @property
    def way_out(self) -> str:
        """What to serve where the runtime does not take the adapter."""
        if self.has(Code.PROMPT_METHOD):
            return "`adapterctl load-prefix` writes it in the form that its own loader reads."
        return _SERVE if self.has(Code.NOT_MERGEABLE) else _MERGE

    @property
    def base_flag(self) -> tuple[str, ...]:
        return ("--base", as_argument(self.bound.base.label)) if self.bound else ()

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
    yield from check_template(runtime, adapter, subject.bound.base if subject.bound else None)
    if runtime == "mlx":
        yield from _check_mlx(subject)
        return
    if runtime == "llama.cpp" and adapter.dialect.name == "gguf":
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
        yield from {"vllm": _check_vllm, "sglang": _check_sglang, "llama.cpp": _check_llama_cpp}[runtime](
            subject
        )


def check_template(runtime: str, adapter: Adapter, base: Part | None) -> Iterator[Finding]:
    """A server takes the chat template from the base, even if the adapter was trained with another."""
    if runtime not in _TEMPLATE_FLAGS:
        return
    own = Tokenizer(list_adapter_sidecars(adapter.checkpoint).files)
    theirs = Tokenizer(list_model_sidecars(base.checkpoint).files).template if base else None
    if base and base.checkpoint.header:
        theirs = base.checkpoint.header.get("tokenizer.chat_template", str)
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
    base = subject.base_flag if adapter.dialect.has_one_tied_layer else ()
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
    refused += [f"{field} is missing" for field in _REQUIRED if field not in config]
    if config.get("bias", "none") != "none":
        refused.append(f"bias is {config['bias']}")
    if adapter.initialisation not in _VLLM_INITS:
        refused.append(f"init_lora_weights is {adapter.initialisation}")
    refused += [
        f"{module} holds trainable tokens" for module, u in adapter.updates.items() if u.token_indices
    ]
    if config.get("task_type") == "TOKEN_CLS" and adapter.saved:
        refused.append("it has a head for each token")
    return refused


def _check_vllm(subject: Subject) -> Iterator[Finding]:
    adapter, config = subject.adapter, subject.adapter.config
    if refused := _list_refused_by_vllm(adapter):
        yield subject.finding(Code.RUNTIME_REFUSES, "vLLM refuses its config", refused)
    listed = PeftConfig(config, adapter.label).names("modules_to_save")
    held = {name for name in listed for saved in adapter.saved if f"{name}." in saved}
    if idle := [name for name in listed if name not in (*_VLLM_HEADS, *held)]:
        message = "vLLM refuses these entries of modules_to_save, although they saved nothing"
        finding = subject.finding(Code.RUNTIME_REFUSES, message, idle, "Drop them:")
        yield offer(finding, adapter, "remap-keys", "--to", "peft")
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
    yield from _check_vllm_experts(subject)
    if subject.bound:
        base, binding = subject.bound.base, subject.bound
        resized = [
            n
            for n, s in binding.saved.items()
            if n in base.all_tensors and s.tensor.shape != base.all_tensors[n].shape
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
    if tables := [module for module in adapter.updates if module.endswith(_EMBEDDINGS)]:
        message = "vLLM 0.32 applies the updates of embeddings, and 0.35 does so only on request"
        hint = "Start vLLM with --enable-lora-embedding-modules, if it has that flag."
        yield subject.finding(Code.NEEDS_FLAG, message, tables, hint).with_severity("note")
    if towers := _list_towers(adapter):
        hint = "Start vLLM with --enable-tower-connector-lora."
        yield subject.finding(Code.NEEDS_FLAG, "by default vLLM ignores the updates of towers", towers, hint)


def _list_towers(adapter: Adapter) -> list[str]:
    return [module for module in adapter.updates if side_of(module) == "tower"]


def _check_vllm_experts(subject: Subject) -> Iterator[Finding]:
    """vLLM takes one layout of experts for each family, and needs an update of each of their weights."""
    adapter, base = subject.adapter, subject.bound.base if subject.bound else None
    experts = list(filter(None, map(expert_module, adapter.updates)))
    roles: dict[tuple[str, int], set[str]] = defaultdict(set)
    for name in adapter.parameters():
        roles[name.rpartition(".")[0], 0].update(list_roles(name))
    for expert in experts:
        roles[expert.owner, expert.expert].add(expert.role)
    partial = {
        owner
        for (owner, _), found in roles.items()
        if not found >= {"up", "down"}
        or ("gate" not in found and base and base.shape(f"{owner}.gate_up_proj"))
    }
    if partial:
        message = "vLLM needs an update of all the weights of a layer's experts, or of none"
        yield subject.finding(Code.RUNTIME_REFUSES, message, sorted(partial))
    elif base is None and adapter.parameters():
        message = "vLLM takes the stacked factors of experts for a few families only"
        hint = "With --base, check tells whether this is one."
        yield subject.finding(Code.RUNTIME_REFUSES, message, [], hint).with_severity("warning")
    elif base and roles and (base.model_type in _VLLM_STACKS_EXPERTS) == bool(experts):
        yield _refuse_layout(subject, "vLLM", "fused" if experts else "per-expert")


def _refuse_layout(subject: Subject, runtime: str, layout: str) -> Finding:
    message = f"for this model, {runtime} takes the factors of experts only in the {layout} layout"
    finding = subject.finding(Code.RUNTIME_REFUSES, message, [], "Convert them:")
    return offer(finding, subject.adapter, "remap-keys", "--experts", layout, *subject.base_flag)


def _list_refused_by_sglang(subject: Subject) -> Iterator[str]:
    adapter, base = subject.adapter, subject.bound.base if subject.bound else None
    yield from (f"{field} is missing" for field in _REQUIRED if field not in adapter.config)
    yield from (
        f"{f} is set" for f in ("use_dora", "rank_pattern") if peft_fields.is_set(adapter.config.get(f))
    )
    for module in adapter.updates:
        for own, needed in (("q", "v"), ("k", "q"), ("v", "q"), ("up", "gate")):
            other = f"{module.removesuffix(f'{own}_proj')}{needed}_proj"
            exists = base.shape(f"{other}.weight") if base else own != "up"
            if module.endswith(f".{own}_proj") and exists and other not in adapter.updates:
                yield f"{module} has an update and {needed}_proj, which is fused with it, has none"
    if base and (tables := base.architecture.embeddings):
        added = Tokenizer(list_adapter_sidecars(adapter.checkpoint).files).read_json("added_tokens.json")
        rows = base.all_tensors[tables[0]].rows
        yield from (f"it adds the token {text}" for text, n in added.items() if (as_number(n) or 0) >= rows)


def _check_sglang(subject: Subject) -> Iterator[Finding]:
    adapter = subject.adapter
    if refused := list(_list_refused_by_sglang(subject)):
        yield subject.finding(Code.RUNTIME_REFUSES, "SGLang cannot load it", refused)
    targets = adapter.config.get("target_modules")
    if isinstance(targets, str) and targets not in ("all", "all-linear"):
        message = "SGLang takes no regular expression as target_modules"
        finding = subject.finding(Code.RUNTIME_REFUSES, message, [], "Write them as a list:")
        yield offer(finding, adapter, "remap-keys", *(subject.base_flag or ("--base", "BASE")))
    if adapter.parameters():
        yield _refuse_layout(subject, "SGLang", "per-expert")
    ignored = [f"{f.name} {f.cause}" for f in adapter.faults if f.code in _NOT_PLAIN]
    ignored += [
        f"{m} has {_describe_update(u)}"
        for m, u in adapter.updates.items()
        if u.token_indices or u.needs_bias
    ]
    if ignored := [*ignored, *(f"{module} is in a tower" for module in _list_towers(adapter))]:
        yield subject.finding(Code.RUNTIME_IGNORES, "SGLang applies only a plain LoRA's factors", ignored)
    yield from _check_whole_tensors(subject, "SGLang", list(adapter.saved), lambda key: layer_of(key) is None)
    if scales := find_special_scales(adapter):
        message = "SGLang ignores use_rslora and alpha_pattern"
        finding = subject.finding(Code.SCALE_IGNORED, message, scales, "Fold the scale into the factors:")
        yield offer(finding, adapter, "remap-keys", "--fold-scale")


def _check_mlx(subject: Subject) -> Iterator[Finding]:
    adapter, checkpoint = subject.adapter, subject.adapter.checkpoint
    if adapter.dialect is not mlx.DIALECT:
        refused = [f"it is spelled for {adapter.dialect.name}"]
    else:
        depth = subject.bound.base.config.get("num_hidden_layers") if subject.bound else None
        refused = list(mlx.list_refused(checkpoint, as_number(depth)))
    if refused:
        finding = subject.finding(Code.RUNTIME_REFUSES, "mlx-lm cannot load it as it is", refused)
        with contextlib.suppress(AdapterctlError), keep_log():
            if subject.has(*_NOT_PLAIN):
                require_sound(adapter)
            if not adapter.parameters():  # The conversion takes these apart first.
                mlx.write(adapter, WriteOptions(base=subject.bound.base if subject.bound else None))
            finding.hint = "Convert it:"
            offer(finding, adapter, "remap-keys", "--to", "mlx", *subject.base_flag)
        yield finding


def _list_refused_by_llama_cpp(subject: Subject) -> list[str]:
    adapter = subject.adapter
    refused = [
        f"{module} has {_describe_update(update)}"
        for module, update in adapter.updates.items()
        if not update.as_lora() or not update.is_additive or update.needs_bias
    ]
    refused += [f"{module} is in a tower" for module in _list_towers(adapter)]
    if subject.bound and any(len(tie.members) > 1 and tie.flagged for tie in subject.bound.base.ties):
        refused += [
            f"{module} is tied to its twin" for module in adapter.updates if module.endswith(_EMBEDDINGS)
        ]
    return refused


def _check_llama_cpp(subject: Subject) -> Iterator[Finding]:
    adapter = subject.adapter
    if refused := _list_refused_by_llama_cpp(subject):
        yield subject.finding(
            Code.RUNTIME_REFUSES,
            f"llama.cpp or its converter stops at {counted(len(refused), 'module')}",
            refused,
        )
    if ignored := [
        f"{f.name} {f.cause}"
        for f in adapter.faults
        if f.code in _NOT_PLAIN and f.name != "alora_invocation_tokens"
    ]:
        yield subject.finding(
            Code.RUNTIME_IGNORES, "llama.cpp's converter would treat it as a plain LoRA", ignored
        )

    if adapter.config.get("alora_invocation_tokens"):
        message = "llama.cpp activates it one token before its invocation, where peft does so at it"
        hint = "Convert it with convert_lora_to_gguf.py, and compare the answers."
        yield subject.finding(Code.RUNTIME_IGNORES, message, [], hint).with_severity("warning")
    if subject.bound is None and (tables := [m for m in adapter.updates if m.endswith(_EMBEDDINGS)]):
        message = "llama.cpp cannot apply these updates if the base ties its embedding and head"
        hint = "With --base, check tells whether it does."
        yield subject.finding(Code.RUNTIME_REFUSES, message, tables, hint).with_severity("warning")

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
    return subject.bound.copies_of_base()
