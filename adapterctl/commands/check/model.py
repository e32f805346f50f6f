"""`check MODEL`: a whole model, on its own."""

from __future__ import annotations

from collections.abc import Iterator

from adapterctl.checks.model import (
    check_blank_tensors,
    check_empty_tensors,
    check_index,
    check_served_model,
    check_shapes,
    check_tokenizer,
)
from adapterctl.commands.check.options import CheckOptions
from adapterctl.commands.check.report import Checked
from adapterctl.compute.statistics import is_finite
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.errors.findings import Finding, convert_error, log, note, warn
from adapterctl.execution.threads import map_with_progress
from adapterctl.models.model import Model
from adapterctl.quantization import outline_base
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.surgery.receipts import review_receipt
from adapterctl.text import counted


def check_model(model: Checkpoint, options: CheckOptions) -> Checked:
    log(check_empty_tensors(model))
    review_receipt(model)
    try:
        log(check_index(model))
        log(check_served_model(options.for_, Model.of(model).stored) if options.for_ else ())
        if model.owns_folder and model.read_side_json(MODEL_CONFIG):
            base = outline_base(Model.of(model).stored)
            log(check_shapes(base))
            log(check_tokenizer(base))
        elif model.owns_folder:
            hint = "Copy it from the model that these weights were trained from."
            log([Finding(Code.NO_CONFIG, model.label, f"it has no {MODEL_CONFIG}", hint=hint)])
        else:
            note(Code.NOT_CHECKED, f"{model.label} is a lone file, so no config or tokenizer was checked")
    except UnsupportedError as error:
        warn(Code.NOT_CHECKED, f"its shapes and its tokenizer were not checked: {error.message}")
    except InputError as error:
        if error.code.startswith("hub-"):
            raise
        log([convert_error(model.label, error)])
    if not options.headers_only:
        log(check_blank_tensors(model))
        log(_check_values(model, options.jobs))
    return Checked(model.label, content="model", tensors=len(model.tensors))


def _check_values(model: Checkpoint, jobs: int | None) -> Iterator[Finding]:
    names = [
        name
        for name, tensor in model.tensors.items()
        if tensor.dtype.is_float or tensor.dtype.code.startswith("F8_")
        if not name.endswith("masked_bias")  # Older saves hold this mask, which is -inf in float16.
    ]
    for file in {file for name in names for file in model.tensors[name].files()}:
        file.prefetch()
    tensors = [model.tensors[name] for name in names]
    finite = map_with_progress(
        f"reading {model.label}", is_finite, tensors, [t.nbytes for t in tensors], jobs
    )
    if broken := [name for name, is_sound in zip(names, finite, strict=True) if not is_sound]:
        message = f"NaN or infinite values in {counted(len(broken), 'tensor')}"
        hint = "Training diverged, or a value overflowed in a 16-bit type. Use an earlier checkpoint."
        yield Finding(Code.NOT_FINITE, model.label, message, broken, hint)
