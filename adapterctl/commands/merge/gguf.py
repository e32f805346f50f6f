"""What `merge` does for a GGUF output beyond its plan: llama.cpp's conversion, and Ollama's Modelfile."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from adapterctl.architectures.language.gguf import EMBEDDING, HEAD
from adapterctl.commands.merge.options import MergeOptions
from adapterctl.containers.sources import open_checkpoint, spell_path
from adapterctl.errors import Code, OutputError, UnsupportedError, UsageError
from adapterctl.errors.findings import doubt, note, require_no_doubts
from adapterctl.execution.destination import Destination
from adapterctl.execution.processes import join_group
from adapterctl.execution.runner import Outcome, Verify, execute
from adapterctl.execution.threads import track_progress
from adapterctl.integrations.llama_cpp import convert_model, find_converter
from adapterctl.integrations.ollama import spell_modelfile, trace_chat
from adapterctl.models.model import Model
from adapterctl.plan.gguf_model import edit_tokenizer
from adapterctl.plan.layouts import GGUF_FILE
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.plan import Plan, TensorFile
from adapterctl.plan.receipt import ReceiptMerge, add_receipt
from adapterctl.plan.tokenizer import TOKENIZER_CONFIG, Tokenizer
from adapterctl.quantization.codecs import gguf
from adapterctl.surgery.merge.gguf import write_converted_gguf
from adapterctl.surgery.merge.settings import MergeSettings
from adapterctl.tensors import ggml

# The converter leaves these out without a word. llama.cpp has them in a file of their own.
_TOWER = re.compile(r"vision|visual|audio|projector|connector")
_KINDS = {"float16": "f16", "bfloat16": "bf16"}


def needs_conversion(destination: Destination, base: Model) -> bool:
    return destination.label.lower().endswith(".gguf") and not base.parts[0].checkpoint.header


def prepare_conversion(settings: MergeSettings, base: Model) -> MergeSettings:
    """Refuse what cannot be converted, and give the settings of the folder that the converter will read."""
    destination, format = settings.destination, settings.quantize
    unfit = {
        f"--quantize {format}": format not in (None, *gguf.PLAIN_TYPES, *gguf.MIXTURES),
        "--max-shard-size": settings.max_shard_size,
        "more than one process": _count_processes(destination) > 1,
        "a pipeline, or a base without config.json,": base.is_pipeline or not base.parts[0].config,
    }
    if refused := [name for name, is_given in unfit.items() if is_given]:
        raise UsageError(
            f"{refused[0]} cannot be used when llama.cpp converts {base.label} to GGUF",
            hint="Do without it, pass a GGUF file with --base, or name a folder with -o.",
        )
    find_converter()
    ggml.import_gguf()
    if format in gguf.MIXTURES:
        gguf.load_encoder(gguf.find_program())
    return replace(
        settings, quantize=None, needs_floats=True, destination=replace(destination, output="merged")
    )


def write_converted(
    plan: Plan,
    part: MergedPart,
    receipt: list[ReceiptMerge],
    settings: MergeSettings,
    options: MergeOptions,
    verify: Verify,
) -> Outcome:
    """Write `plan` as a folder, have that converted, and copy the result with the receipt to the output."""
    destination, tokenizer = settings.destination, Tokenizer(plan.files)
    _require_convertible(part, tokenizer, options)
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
        folder, file = (
            Path(scratch, "model", destination.path.stem.replace(".", "_")),
            Path(scratch, GGUF_FILE),
        )
        merged = execute(plan, replace(destination, output=folder), verify)
        largest = max((step.slots[0] for step in part.steps), key=lambda slot: slot.nbytes)
        updated = next(
            (step.merge.dtype for step in part.steps if step.merge and step.merge.placements), largest.dtype
        )
        # The converter expects these types' layers for predicting several tokens, which transformers drops.
        is_qwen = part.base.model_type.startswith(("qwen3_5", "qwen3_next"))
        lacks_mtp = is_qwen and not any("mtp." in step.name for step in part.steps)
        with track_progress("converting with llama.cpp", size):
            convert_model(folder, file, _KINDS.get(updated.name, "f32"), part.base.label, lacks_mtp)
        shutil.rmtree(folder)
        converted = open_checkpoint(file)
        assert converted.header is not None
        if "lm_head.weight" in part.added and HEAD not in converted.tensors:
            message = "the merged model has a head of its own, which llama.cpp's converter leaves out"
            doubt(Code.LOSSY_CONVERSION, message, "Leave that module out with --exclude.")
        entries = dict(converted.header.entries)
        # With a SentencePiece model, the converter misses tokens that only tokenizer.json lists.
        if converted.header.get("tokenizer.ggml.model", str) == "llama" and EMBEDDING in converted.tensors:
            rows = converted.tensors[EMBEDDING].rows
            entries |= edit_tokenizer(converted.header, tokenizer, None, (rows, rows), destination.label)
        output = Plan(plan.inputs, single_file=True)
        write_converted_gguf(output, converted, entries, settings)
        add_receipt(output, receipt)
        with add_modelfile(output, destination, options):
            return replace(execute(output, destination), measures=merged.measures)


@contextlib.contextmanager
def _hold_scratch(destination: Destination) -> Iterator[str]:
    """Give an empty folder. Its parent is named after the output, so the next run clears a killed one's."""
    name = hashlib.sha256(os.fsencode(destination.target.address)).hexdigest()[:16]
    parent = Path(destination.target.scratch_folder or tempfile.gettempdir(), f".adapterctl-{name}")
    with contextlib.ExitStack() as stack:
        with destination.explain_failures():
            stack.enter_context(replace(destination, output=parent).claim_stage())  # For its lock.
            shutil.rmtree(parent, ignore_errors=True)
            parent.mkdir()
            stack.callback(shutil.rmtree, parent, ignore_errors=True)
            scratch = tempfile.mkdtemp(dir=parent)
        yield scratch


def _require_convertible(part: MergedPart, tokenizer: Tokenizer, options: MergeOptions) -> None:
    if lost := [step.name for step in part.steps if step.merge and _TOWER.search(step.name)]:
        message = "the adapter changes a vision or audio tower, and a GGUF file holds only the language model"
        hint = "Merge into a folder and convert that twice, once with --mmproj. Or use --exclude."
        doubt(Code.LOSSY_CONVERSION, message, hint, lost)
    if tokenizer.read_json(TOKENIZER_CONFIG).get("auto_map") and not options.trust_remote_code:
        raise UnsupportedError(
            "the tokenizer has code of its own, which llama.cpp's converter may run",
            hint="Pass --trust-remote-code if you trust it.",
        )
    if options.modelfile:
        trace_chat(
            tokenizer.template, {k.removesuffix("_id"): v for k, v in tokenizer.special_tokens.items()}
        )


def require_modelfile_place(destination: Destination, options: MergeOptions) -> Path | None:
    """Give the Modelfile's path. `--force` replaces another Modelfile there, and nothing else."""
    if options.modelfile is None:
        return None
    path = Path(spell_path(options.modelfile)).expanduser()
    is_local = destination.target.scratch_folder and destination.label.lower().endswith(".gguf")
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
        if not (options.force and is_small and re.search(rb"(?m)^FROM .*\.gguf", path.read_bytes())):
            raise OutputError(
                f"{path} already exists",
                code=Code.OUTPUT_EXISTS,
                hint="Write to another path. --force replaces only the Modelfile of a GGUF model.",
            )
    return path


@contextlib.contextmanager
def add_modelfile(plan: Plan, destination: Destination, options: MergeOptions) -> Iterator[None]:
    """Spell the Modelfile before the block writes `plan`, and put it in place afterwards."""
    path, file = require_modelfile_place(destination, options), plan.files.get(GGUF_FILE)
    if path is None or not isinstance(file, TensorFile):
        yield
        return
    text = spell_modelfile(file.metadata, f"./{os.path.relpath(destination.path, path.resolve().parent)}")
    yield
    if not destination.dry_run:
        with Destination(path).explain_failures(), tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, path.name).write_bytes(text.encode(errors="replace"))
            os.replace(Path(folder, path.name), path)


def _count_processes(destination: Destination) -> int:
    with join_group(destination.distributed) as group:
        return group.size
