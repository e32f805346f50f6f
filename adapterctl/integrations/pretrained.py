"""A transformers model from a folder or the Hub, with its tokenizer and a collator."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from adapterctl.adapters.adapter import AUTO_CLASSES, HEAD_TASKS
from adapterctl.containers.checkpoint import Source
from adapterctl.containers.sources import locate
from adapterctl.errors import AdapterctlError, Code, InputError, UnsupportedError, UsageError, missing_extra
from adapterctl.integrations.wrappers import unwrap
from adapterctl.plan.merged_model import LABEL_LAYERS
from adapterctl.plan.tokenizer import SPECIAL_IDS, align_special_ids
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.tensors import TensorRef, parse_output_dtype
from adapterctl.text import counted

QUANTIZATIONS = ("nf4", "int8")
_REMOTE_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


@dataclass(frozen=True)
class Loading:
    """How a base is loaded."""

    dtype: str | torch.dtype | None = None
    quantize: str | None = None
    device_map: Any = None
    model_class: Any = None
    revision: str | None = None
    trust_remote_code: bool = False
    offload_folder: str | None = None

    def __post_init__(self) -> None:
        parse_output_dtype(self.dtype)
        if self.quantize not in (None, *QUANTIZATIONS):
            raise UsageError(f"quantize={self.quantize!r} is not known", hint="Use 'nf4' or 'int8'.")

    @property
    def torch_dtype(self) -> torch.dtype | None:
        dtype = parse_output_dtype(self.dtype)
        return dtype and getattr(torch, dtype.name)


def load_config(base: Source, loading: Loading) -> Any:
    folder, file_name = locate(base, loading.revision)
    if file_name or not folder.has(MODEL_CONFIG):
        raise InputError(
            f"{os.fspath(base)} is not a model folder with a {MODEL_CONFIG}",
            code=Code.NO_CONFIG,
            hint="Name the base model's folder or its Hub id.",
        )
    return load_pretrained(transformers.AutoConfig, base, loading)


def load_model(
    base: Source,
    config: Any,
    loading: Loading,
    may_lack: Callable[[str], bool] = lambda name: False,
    unquantized: Sequence[str] = (),
) -> torch.nn.Module:
    """Load a model, and raise for a missing or misshapen weight unless `may_lack` its name."""
    arguments = {"dtype": loading.torch_dtype or "auto", "device_map": loading.device_map}
    if loading.offload_folder:
        arguments["offload_folder"] = loading.offload_folder
    if loading.quantize:
        arguments["quantization_config"] = _configure_quantization(base, config, loading, unquantized)
    model_class = loading.model_class or find_stated_class(config, loading)
    model, found = load_pretrained(
        model_class,
        base,
        loading,
        config=config,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **arguments,
    )
    unread = {*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}
    if missing := sorted(name for name in unread if not may_lack(name)):
        raise InputError(
            f"{os.fspath(base)} lacks {counted(len(missing), 'weight')} of a {type(model).__name__}",
            code=Code.UNMATCHED,
            details=missing,
            hint="They would be random. Check the files, or pass the right model_class.",
        )
    return model


def load_for_task(
    base: Source, loading: Loading, task_type: str | None, saved: Mapping[str, TensorRef]
) -> torch.nn.Module:
    """The base with the head of an adapter's task. It may lack what the adapter has `saved` whole."""
    config = load_config(base, loading)
    if task_type in HEAD_TASKS:
        loading = replace(
            loading, model_class=loading.model_class or getattr(transformers, AUTO_CLASSES[task_type])
        )
        config.num_labels = next(
            (t.rows for n, t in saved.items() if LABEL_LAYERS.fullmatch(n)), config.num_labels
        )
    return load_model(base, config, loading, lambda name: name in saved)


def has_tokenizer(source: Source, revision: str | None = None) -> bool:
    folder, file_name = locate(source, revision)
    return file_name is None and any(map(folder.has, _TOKENIZER_FILES))


def load_tokenizer(source: Source, loading: Loading) -> Any:
    # With no files, transformers would build the family's tokenizer with an empty vocabulary.
    if not has_tokenizer(source, loading.revision):
        raise InputError(
            f"{os.fspath(source)} holds no tokenizer",
            code=Code.NO_TOKENIZER,
            hint="Save the model's tokenizer into it with tokenizer.save_pretrained().",
        )
    return load_pretrained(transformers.AutoTokenizer, source, loading)


def take_trained_tokenizer(model: torch.nn.Module, trained: Source, base: Source, loading: Loading) -> Any:
    """The tokenizer in `trained`, with the base's chat template if it has none. `model` gets its ids."""
    tokenizer = load_tokenizer(trained, replace(loading, revision=None))
    if not tokenizer.chat_template and has_tokenizer(base, loading.revision):
        tokenizer.chat_template = load_tokenizer(base, loading).chat_template
    model = unwrap(model, keep_peft=False)
    ids = {field: number for field in SPECIAL_IDS if (number := getattr(tokenizer, field)) is not None}
    generation = getattr(model, "generation_config", None)
    align_special_ids(ids, vars(model.config.get_text_config()), vars(generation) if generation else {})
    return tokenizer


def make_collator(model: torch.nn.Module, tokenizer: Any) -> Any:
    """Make the function that pads a batch. Sequences of labels are padded with -100, which the loss skips."""
    if type(unwrap(model, keep_peft=False)).__name__.endswith(
        ("ForSequenceClassification", "ForQuestionAnswering")
    ):
        return transformers.DataCollatorWithPadding(tokenizer)
    return transformers.DataCollatorForSeq2Seq(tokenizer)


def load_pretrained(loader: Any, source: Source, loading: Loading, **arguments: Any) -> Any:
    path = os.path.expanduser(source)
    folder, _ = locate(source, loading.revision)
    if folder.repository:
        subfolder = folder.label.removeprefix(folder.repository).strip("/")
        arguments |= {"revision": folder.commit, "subfolder": subfolder}
    elif folder.path is None:
        raise UnsupportedError(
            f"transformers cannot load from a bucket, and this job needs it to load {folder.label}",
            code=Code.CANNOT_LOAD,
            hint="Copy that folder to this machine, and name the copy.",
        )
    try:
        return loader.from_pretrained(
            folder.repository or path, trust_remote_code=loading.trust_remote_code, **arguments
        )
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise UnsupportedError(
                f"{path} can be loaded only by running the code that comes with it",
                code=Code.REMOTE_CODE,
                hint="If you trust that code, pass trust_remote_code=True (--trust-remote-code).",
            ) from error
        raise InputError(
            f"transformers cannot load {path}: {str(error).strip().splitlines()[0]}", code=Code.CANNOT_LOAD
        ) from error


def find_stated_class(config: Any, loading: Loading) -> Any:
    remote = (getattr(config, "auto_map", None) or {}) if loading.trust_remote_code else {}
    names = [*(name for name in _REMOTE_CLASSES if name in remote), *(config.architectures or ())]
    name = next((name for name in names if hasattr(transformers, name)), None)
    if name is None:
        raise InputError(
            f"{config.name_or_path}: {MODEL_CONFIG} names no model class that transformers has",
            code=Code.CANNOT_LOAD,
            hint="Pass one as model_class, such as transformers.AutoModelForCausalLM.",
        )
    return getattr(transformers, name)


def _configure_quantization(base: Source, config: Any, loading: Loading, unquantized: Sequence[str]) -> Any:
    if not transformers.utils.is_bitsandbytes_available():
        raise missing_extra("bitsandbytes", "quantizing a model")
    if getattr(config, "quantization_config", None) or getattr(config, "quantization_bit", None):
        raise UsageError(f"{os.fspath(base)} is already quantized", hint="Leave out quantize.")
    if transformers.integrations.is_deepspeed_zero3_enabled():
        raise UnsupportedError(
            "transformers does not partition a model that it quantizes",
            hint="Leave out quantize, or use ZeRO stage 2.",
        )
    skipped = list(unquantized) or None
    if loading.quantize == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=loading.torch_dtype or config.dtype,
        llm_int8_skip_modules=skipped,
    )


@contextlib.contextmanager
def explain_failures(
    kind: type[AdapterctlError], failure: str, code: Code, hint: str, spared: type[Exception] = MemoryError
) -> Iterator[None]:
    """Raise an error of this kind for whatever a library raises. A model's own code can fail in any way."""
    try:
        yield
    except (AdapterctlError, MemoryError, spared):
        raise
    except torch.OutOfMemoryError as error:
        advice = "Use shorter prompts, or a larger --device."
        raise AdapterctlError(f"{failure}: out of memory", code=Code.OUT_OF_MEMORY, hint=advice) from error
    except Exception as error:
        cause = " ".join(str(error).split())
        raise kind(f"{failure}: {type(error).__name__}: {cause:.400}", code=code, hint=hint) from error
