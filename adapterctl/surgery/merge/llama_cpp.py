"""What `merge` does for a GGUF output beyond its plan: llama.cpp's conversion, and Ollama's Modelfile."""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path

from adapterctl.containers.sources import open_checkpoint, spell_path
from adapterctl.errors import Code, OutputError, UnsupportedError, UsageError
from adapterctl.errors.findings import doubt, note, require_no_doubts
from adapterctl.execution.destination import Destination
from adapterctl.execution.processes import join_group
from adapterctl.execution.runner import Outcome, Verify, execute
from adapterctl.execution.threads import track_progress
from adapterctl.integrations.ollama import spell_modelfile, trace_chat
from adapterctl.models.model import Model
from adapterctl.plan.layouts import GGUF_FILE
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.plan import Plan
from adapterctl.plan.provenance import ReceiptMerge, add_receipt
from adapterctl.plan.tokenizer import TOKENIZER_CONFIG, Tokenizer
from adapterctl.quantization.codecs import gguf
from adapterctl.surgery.merge.gguf import plan_converted
from adapterctl.surgery.merge.plan import MergePlan
from adapterctl.surgery.merge.settings import MergeSettings, refuse_unfit
from adapterctl.tensors import ggml

# The converter leaves these out without a word. llama.cpp has them in a file of their own.
_TOWER = re.compile(r"vision|visual|audio|projector|connector")
_KINDS = {"float16": "f16", "bfloat16": "bf16"}


def prepare_conversion(settings: MergeSettings, base: Model) -> MergeSettings:
    """Refuse what cannot be converted, and give the settings of the folder that the converter will read."""
    destination, format = settings.destination, settings.quantize
    unfit = {
        f"--quantize {format}": format not in (None, *gguf.PLAIN_TYPES, *gguf.MIXTURES),
        "--max-shard-size": destination.max_shard_size,
        "more than one process": _count_processes(destination) > 1,
        "a pipeline, or a base without config.json,": base.is_pipeline or not base.parts[0].config,
    }
    hint = "Do without it, pass a GGUF file with --base, or name a folder with -o."
    refuse_unfit(unfit, f"when llama.cpp converts {base.label} to GGUF", hint)
    find_converter()
    ggml.import_gguf()
    if format in gguf.MIXTURES:
        gguf.load_encoder(gguf.find_program())
    folder = replace(destination, output="merged")
    return replace(settings, quantize=None, needs_floats=True, destination=folder)


def write_converted(
    planned: MergePlan, receipt: list[ReceiptMerge], settings: MergeSettings, verify: Verify
) -> Outcome:
    """Write `plan` as a folder, have that converted, and copy the result with the receipt to the output."""
    (plan, (part,)), destination = planned, settings.destination
    _require_convertible(part, tokenizer := Tokenizer(plan.files), settings)
    reason = "the output is one file, with the config and the tokenizer inside"
    plan.left_out_files |= dict.fromkeys(plan.carried.values(), reason)
    plan.carried.clear()
    size = sum(step.nbytes for step in plan.steps())
    destination.require_space(2 * size)  # Each step's input is deleted before the next step begins.
    if destination.dry_run:
        note(Code.NOT_CHECKED, "the converter has not run, and the size is that before quantizing")
        require_no_doubts()
        replaced = destination.spell(destination.require_free())
        return Outcome([destination.path.name], size, replaced=replaced)
    with _hold_scratch(destination) as scratch:
        # The converter names the model after its folder.
        folder, file = scratch / "model" / destination.path.stem.replace(".", "_"), scratch / GGUF_FILE
        merged = execute(plan, replace(destination, output=folder), verify)
        largest = max((step.slots[0] for step in part.steps), key=lambda slot: slot.nbytes)
        updated = next((s.merge.dtype for s in part.steps if s.merge and s.merge.placements), largest.dtype)
        # The converter expects these types' layers for predicting several tokens, which transformers drops.
        is_qwen = part.base.model_type.startswith(("qwen3_5", "qwen3_next"))
        lacks_mtp = is_qwen and not any("mtp." in step.name for step in part.steps)
        with track_progress("converting with llama.cpp", size):
            convert_model(folder, file, _KINDS.get(updated.name, "f32"), part.base.label, lacks_mtp)
        shutil.rmtree(folder)
        output = Plan(plan.inputs, single_file=True)
        plan_converted(output, open_checkpoint(file), part, tokenizer, settings)
        add_receipt(output, receipt)
        return replace(write_with_modelfile(output, settings), measures=merged.measures)


@contextlib.contextmanager
def _hold_scratch(destination: Destination) -> Iterator[Path]:
    """Give an empty folder. Its parent is named after the output, so the next run clears a killed one's."""
    name = hashlib.sha256(os.fsencode(destination.target.address)).hexdigest()[:16]
    parent = Path(destination.target.scratch_folder or tempfile.gettempdir(), f".adapterctl-{name}")
    with contextlib.ExitStack() as stack:
        with destination.explain_failures():
            stack.enter_context(replace(destination, output=parent).claim_stage())  # For its lock.
            shutil.rmtree(parent, ignore_errors=True)
            parent.mkdir()
            stack.callback(shutil.rmtree, parent, ignore_errors=True)
            scratch = Path(tempfile.mkdtemp(dir=parent))
        yield scratch


def _require_convertible(part: MergedPart, tokenizer: Tokenizer, settings: MergeSettings) -> None:
    if lost := [step.name for step in part.steps if step.merge and _TOWER.search(step.name)]:
        message = "the adapter changes a vision or audio tower, and a GGUF file holds only the language model"
        hint = "Merge into a folder and convert that twice, once with --mmproj. Or use --exclude."
        doubt(Code.LOSSY_CONVERSION, message, hint, lost)
    if tokenizer.read_json(TOKENIZER_CONFIG).get("auto_map") and not part.base.trusts_code:
        raise UnsupportedError(
            "the tokenizer has code of its own, which llama.cpp's converter may run",
            hint="Pass --trust-remote-code if you trust it.",
        )
    if settings.modelfile:
        tokens = {field.removesuffix("_id"): text for field, text in tokenizer.special_tokens.items()}
        trace_chat(tokenizer.template, tokens)


def require_modelfile_place(settings: MergeSettings) -> Path | None:
    """Give the Modelfile's path. `--force` replaces another Modelfile there, and nothing else."""
    if settings.modelfile is None:
        return None
    path, destination = Path(spell_path(settings.modelfile)).expanduser(), settings.destination
    is_local = destination.target.scratch_folder and destination.is_gguf
    if not is_local or path.resolve() == destination.path or _count_processes(destination) > 1:
        raise UsageError(
            "--modelfile describes a local GGUF output of one process, and needs a path of its own",
            hint="Write it as -o model.gguf --modelfile Modelfile.",
        )
    folder = path.resolve().parent
    if folder != destination.path.parent and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise OutputError(f"{path} cannot be written", code=Code.CANNOT_WRITE, hint="Make its folder first.")
    if os.path.lexists(path):
        is_small = path.is_file() and not path.is_symlink() and path.stat().st_size < 1 << 20
        if not (destination.force and is_small and re.search(rb"(?m)^FROM .*\.gguf", path.read_bytes())):
            raise OutputError(
                f"{path} already exists",
                code=Code.OUTPUT_EXISTS,
                hint="Write to another path. --force replaces only the Modelfile of a GGUF model.",
            )
    return path


def write_with_modelfile(plan: Plan, settings: MergeSettings, verify: Verify | None = None) -> Outcome:
    """Run `plan`. Any Modelfile is spelled before that, which may fail, and put in place afterwards."""
    path, file = require_modelfile_place(settings), plan.tensor_files.get(GGUF_FILE)
    destination = settings.destination
    if path is None or file is None:
        return execute(plan, destination, verify)
    text = spell_modelfile(file.metadata, f"./{os.path.relpath(destination.path, path.resolve().parent)}")
    outcome = execute(plan, destination, verify)
    if not destination.dry_run:
        with Destination(path).explain_failures(), tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, path.name).write_bytes(text.encode(errors="replace"))
            os.replace(Path(folder, path.name), path)
    return outcome


def _count_processes(destination: Destination) -> int:
    with join_group(destination.distributed) as group:
        return group.size


_VARIABLE, _SCRIPT = "ADAPTERCTL_LLAMA_CPP", "convert_hf_to_gguf.py"
_PACKAGES = ("torch", "transformers", "sentencepiece", "gguf")


def find_converter() -> Path:
    checkout = os.environ.get(_VARIABLE)
    found = Path(checkout, _SCRIPT).expanduser() if checkout else shutil.which(_SCRIPT, os.R_OK)
    if not (found and os.path.isfile(found)):
        where = f"in {checkout}, which {_VARIABLE} names" if checkout else "on the PATH"
        raise UnsupportedError(
            f"llama.cpp's {_SCRIPT} makes GGUF from safetensors, and it is not {where}",
            code=Code.MISSING_EXTRA,
            hint=f"Run `git clone https://github.com/ggml-org/llama.cpp` and set {_VARIABLE} to that folder, "
            "or pass a GGUF file of the base with --base.",
        )
    script = Path(found).resolve()
    folders = [str(script.with_name("gguf-py")), *sys.path]
    if missing := " ".join(name for name in _PACKAGES if not PathFinder.find_spec(name, folders)):
        raise UnsupportedError(
            f"{script} needs packages that are not installed",
            code=Code.MISSING_EXTRA,
            hint=f"Run `pip install {missing}`.",
        )
    return script


def convert_model(folder: Path, output: Path, kind: str, label: str, lacks_mtp: bool) -> None:
    """`kind` is the converter's name of a float type, and `label` what errors call the model."""
    script = find_converter()
    command = [sys.executable, str(script), str(folder), "--outfile", str(output), "--outtype", kind]
    if lacks_mtp and "--no-mtp" in script.read_text(errors="replace"):
        command.append("--no-mtp")
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=environment
    )
    if done.returncode:
        raise UnsupportedError(
            f"llama.cpp's {_SCRIPT} could not convert {label}",
            code=Code.UNSUPPORTED_ARCHITECTURE,
            details=done.stderr.strip().splitlines()[-1:] or [f"it ended with status {done.returncode}"],
            hint="Update llama.cpp. To see all that it says, merge into a folder and run it on that.",
        )
