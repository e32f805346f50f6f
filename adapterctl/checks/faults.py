"""The faults that reading and binding record, as findings that `check`, `inspect` and `merge` share."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.containers.shards import holds_shards
from adapterctl.dialects.peft.writer import may_fold
from adapterctl.errors import Code
from adapterctl.errors.findings import Finding, as_error
from adapterctl.text import as_argument, command_line, counted, name_repaired_copy

_GATHER = "This file cannot restore the values. Run `adapterctl extract` on the run's ZeRO or FSDP shards"
# Each code's message and hint. A message may use {count}, {total}, {tensors}, {modules} and {base}.
_DIAGNOSES = {
    Code.NO_TENSORS: ("it holds no tensors", f"It was saved without gathering. {_GATHER}."),
    Code.EMPTY_TENSOR: (
        "{count} of {total} tensors are empty",
        f"It was saved under ZeRO-3 without gathering. {_GATHER}.",
    ),
    Code.FLATTENED_TENSOR: (
        "{count} of {total} tensors are flat where a matrix is expected",
        f"It holds one FSDP process's pieces. {_GATHER}, or save with a full state dict.",
    ),
    Code.MISMATCHED_FACTORS: (
        "the tensors of {modules} do not fit together",
        f"They may be one process's pieces. {_GATHER}.",
    ),
    Code.UNPAIRED_TENSOR: (
        "{tensors} without a partner",
        "The save was incomplete. Save it again, or leave them out with --exclude.",
    ),
    Code.NOT_FLOATING_POINT: (
        "{tensors} not in floating point",
        "Save the adapter again without quantizing its factors.",
    ),
    Code.NOT_FINITE: (
        "{count} of its tensors hold NaN or infinite values",
        "Training diverged before this save. Use an earlier checkpoint.",
    ),
    Code.ZERO_UPDATE: (
        "every update is zero, so it gives the base model's outputs",
        "B is all zeros until training changes it. Use a later checkpoint, and check that the optimizer held "
        "the adapter's parameters.",
    ),
    Code.ZERO_MODULES: (
        "the update is zero in {modules}",
        "Unless their alpha is 0, training never reached them; that is usual for a vision tower trained on "
        "text alone.",
    ),
    Code.UNKNOWN_TENSOR: (
        "{tensors} of no known kind",
        "Rename them with `adapterctl remap-keys`, or leave them out with --exclude.",
    ),
    Code.UNKNOWN_LAYOUT: (
        "it is an adapter of an unknown layout",
        "Supply any file or flag that is named here, or export it for peft with its trainer. If only its "
        "names differ from peft's, `adapterctl remap-keys --rename` changes them.",
    ),
    Code.COLLISION: ("different keys mean the same tensor", "Leave one of each pair out with --exclude."),
    Code.NO_ALPHA: (
        "it states no alpha, so the strength of its update is not known",
        "Pass the training run's lora_alpha with --alpha, or its adapter_config.json with --config.",
    ),
    Code.ZERO_ALPHA: (
        "its alpha is 0, which turns every update off",
        "Some trainers export it so. Pass the training run's lora_alpha with --alpha.",
    ),
    Code.UNKNOWN_METHOD: (
        "its config names a method that peft does not have",
        "Correct peft_type in the file, or pass another config with --config.",
    ),
    Code.NEEDS_CONFIG: (
        "{modules} cannot be read without the right config",
        "Pass the run's adapter_config.json with --config.",
    ),
    Code.CONFIG_MISMATCH: (
        "the config disagrees with the tensors of {modules}",
        "The config may come from another run. Pass the right one with --config.",
    ),
    Code.NO_BASE: (
        "the order of the rows of {modules} depends on a number of attention heads that it does not state",
        "Pass the base model with --base. `adapterctl remap-keys --base BASE` writes a copy that needs none.",
    ),
    Code.UNSUPPORTED_ARCHITECTURE: (
        "it is for an architecture whose layout in GGUF adapterctl does not know",
        "Use the PEFT adapter that it was made from.",
    ),
    Code.MISSING_HEAD: (
        "the config promises a trained head that the file lacks",
        "Without it the model predicts at random. Run `adapterctl extract` on a full checkpoint of the run.",
    ),
    Code.UNKNOWN_FIELD: (
        "the config sets a field whose effect is not known",
        "If it does not change how the adapter is applied, pass --ignore-field with its name.",
    ),
    Code.UNTARGETED_MODULES: (
        "target_modules does not select {count} of its modules, so peft would skip them",
        "Write a copy whose config follows its tensors:",
    ),
    Code.GROUPED_EXPERTS: (
        "the expert factors of {modules} are in Unsloth's order, so peft would mix up the experts",
        "Write a copy in peft's order:",
    ),
    Code.WRAPPED_KEYS: (
        "{count} of {total} keys are not spelled as peft saves them, so peft would skip them",
        "Write a copy with standard names:",
    ),
    Code.RESIDUAL_BASE: (
        "it was trained on a residual base, from which its initial values had been taken out",
        "Only peft and `adapterctl merge` take them out again, and only for pissa and olora. Otherwise use "
        "that base (`merge --residual-base`), or save with peft's path_initial_model_for_weight_conversion.",
    ),
    Code.PROMPT_METHOD: (
        "it is a learned prompt: extra tokens that attention reads, which no change of weights can express",
        "`adapterctl load-prefix` writes it together with its base.",
    ),
    Code.NOT_MERGEABLE: ("it cannot be folded into weights", "Serve it as an adapter, with peft."),
    Code.NO_FORMULA: (
        "the streaming engine has no formula for its method",
        "`adapterctl merge --engine model` merges it with peft.",
    ),
    Code.UNMATCHED: (
        "{count} of its modules and tensors are not in {base}",
        "The model may have had other names in training than its files have; `adapterctl inspect --keys` "
        "lists the names of each. For a model with its own code, pass --trust-remote-code to `merge`.",
    ),
    Code.SHAPE_MISMATCH: (
        "{count} of its modules and tensors have another shape in {base}",
        "Its trainer may lay these layers out in another way, which is not supported.",
    ),
    Code.AMBIGUOUS_BINDING: (
        "its names fit {base} in more than one way",
        "Choose with `adapterctl remap-keys --strip-prefix base_model.model.OLD "
        "--add-prefix base_model.model.NEW`.",
    ),
    Code.AMBIGUOUS_ORIENTATION: (
        "peft has written expert factors both ways round, and those of {modules} fit {base} either way",
        'Add the release that trained it to adapter_config.json, as in "peft_version": "0.18.1".',
    ),
    Code.MIXED_LAYERS: (
        "it updates both Linear and Conv1D layers, and {base} does not show which of them {modules} are",
        "`adapterctl merge --engine model` asks the model's own code.",
    ),
    Code.MISSING_BIAS: (
        "{modules} cannot be folded into {base}",
        "Serve it as an adapter, or train without lora_bias.",
    ),
    Code.QUANTIZED_BASE: (
        "{count} of its modules are quantized in {base}",
        "Pass the floating-point model with --base.",
    ),
}
_OTHER_BASE = "Check that this is the base it was trained on, at the same size and vocabulary."
LOST_BY_SHARDING = (Code.NO_TENSORS, Code.EMPTY_TENSOR, Code.FLATTENED_TENSOR, Code.MISMATCHED_FACTORS)
# Loaders trip over these, and we do not.
_HARMLESS_HERE = (Code.WRAPPED_KEYS, Code.UNTARGETED_MODULES, Code.GROUPED_EXPERTS)


def explain(adapter: Adapter, faults: Iterable[Fault] | None = None, base: str = "the base") -> list[Finding]:
    """One finding per code, for the adapter's own faults unless others are given."""
    groups: dict[Code, list[Fault]] = defaultdict(list)
    for fault in adapter.faults if faults is None else faults:
        groups[fault.code].append(fault)
    order = list(_DIAGNOSES)
    findings = [_make_finding(adapter, code, groups[code], base) for code in sorted(groups, key=order.index)]
    if any(fault.blames_base for group in groups.values() for fault in group):
        for finding in findings:
            if finding.code in (Code.UNMATCHED, Code.SHAPE_MISMATCH):
                finding.hint = _OTHER_BASE
    return findings


def require_sound(
    adapter: Adapter,
    faults: Iterable[Fault] | None = None,
    base: str = "the base",
    allow: Collection[Code] = (),
) -> None:
    """Raise one error for all the faults, but for those with a code in `allow`."""
    faults = [
        f for f in (adapter.faults if faults is None else faults) if f.code not in (*_HARMLESS_HERE, *allow)
    ]
    if faults:
        raise as_error(explain(adapter, faults, base))


def _make_finding(adapter: Adapter, code: Code, faults: list[Fault], base: str) -> Finding:
    (template, hint), count = _DIAGNOSES[code], len(faults)
    message = template.format(
        count=f"{count:,}",
        total=f"{len(adapter.checkpoint.tensors):,}",
        tensors=f"{counted(count, 'tensor')} {'is' if count == 1 else 'are'}",
        modules=counted(len({fault.name for fault in faults}), "module"),
        base=base,
    )
    details = [f"{fault.name} {fault.cause}".rstrip() for fault in faults if fault.name != adapter.label]
    finding = Finding(code, adapter.label, message, details, hint)
    if code in _HARMLESS_HERE:
        offer(finding, adapter, "extract" if adapter.holds_base or adapter.originals else "remap-keys")
    elif code in LOST_BY_SHARDING and (folder := _find_folder_with_shards(adapter)):
        finding.hint = "It was saved without gathering. The shards beside it still hold the values:"
        output = name_repaired_copy(folder, "adapter")
        finding.command = command_line("extract", as_argument(folder), "-o", output)
    return finding


def offer(finding: Finding, adapter: Adapter, command: str, *flags: str) -> Finding:
    """Add the command that writes a repaired copy, unless another fault would stop that command."""
    if any(f.code.severity == "error" and f.code not in _HARMLESS_HERE for f in adapter.faults):
        finding.hint = f"`adapterctl {command}` repairs this, once the other errors are resolved."
    elif "--fold-scale" in flags and not may_fold(adapter):
        finding.hint = "Its scale cannot be folded into its factors, so its loader must follow the config."
    else:
        name = own if (own := adapter.name or "default") != "default" and own.isidentifier() else "fixed"
        is_file = "comfy" in flags or (adapter.dialect.for_diffusion and not adapter.checkpoint.owns_folder)
        output = name_repaired_copy(adapter.label, f"{name}.safetensors" if is_file else name)
        source = as_argument(adapter.label)
        finding.command = command_line(command, source, *flags, *adapter.flags, "-o", output)
    return finding


def defer_repairs(findings: list[Finding]) -> None:
    """Where names must change, no other repair gives an adapter that loads. So that one alone is printed."""
    by_code = {finding.code: finding for finding in findings if finding.command}
    first = by_code.get(Code.OLD_ORIENTATION) or by_code.get(Code.WRONG_NAMES)
    for finding in findings:
        if first and finding.command and finding is not first:
            finding.hint, finding.command = f"Repair {first.code} first, and check the result again.", None


def _find_folder_with_shards(adapter: Adapter) -> str | None:
    folder = adapter.checkpoint.folder
    if folder is None or adapter.checkpoint.is_sharded:
        return None
    return folder.label if any(holds_shards(folder.sub(name)) for name in folder.folders()) else None
