"""Where an output goes, whether it may, and which files it replaces."""

import contextlib
import errno
import functools
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from adapterctl.adapters.names import is_component
from adapterctl.compute.worker import check_device
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.registry import find_by_name, list_standard_names
from adapterctl.containers.sources import SHARD_NUMBER, open_checkpoint, spell_path
from adapterctl.dialects.peft.companions import COMPANIONS
from adapterctl.dialects.peft.writer import HEADER_CONFIG
from adapterctl.dialects.registry import is_plain_model
from adapterctl.errors import AdapterctlError, Code, InputError, OutputError, UsageError
from adapterctl.execution.processes import hold_signals, join_group
from adapterctl.plan.plan import Plan, TensorFile
from adapterctl.storage.files import Folder, InputFile
from adapterctl.storage.names import ADAPTER_CONFIG, ENTRY_POINTS, PIPELINE_INDEX, RECEIPT
from adapterctl.storage.registry import find_in_store_of, open_file, open_output
from adapterctl.storage.store import Output, Place
from adapterctl.storage.text import parse_json, read_json_object, read_leniently, read_report
from adapterctl.tensors import DType
from adapterctl.text import human_size

_PREFERRED_STEMS = ("model", "adapter_model", "diffusion_pytorch_model", "pytorch_lora_weights")
_TRAINING_STATE = re.compile(r"optimizer\..*|global_step\d+|checkpoint-\d+")

_MAKE_ROOM = "Free some space, or write to another disk."


@dataclass(frozen=True)
class Destination:
    output: str | os.PathLike[str]
    force: bool = False
    dry_run: bool = False
    jobs: int | None = None
    device: str = "cpu"
    distributed: bool = False
    dtype: DType | None = None
    max_shard_size: int | None = None
    named: tuple[str, ...] = ()
    """The paths that the command's other flags name. Each is an input, whether or not it is read."""
    config: str | None = None
    """The adapter's config, if a flag names it. The base that it names is an input too."""
    recipe: str | None = None
    """All that decides the output, besides the plan's files. With it, an interrupted run can be resumed."""

    def __post_init__(self) -> None:
        if not self.label:
            raise UsageError("the output path is empty", hint="Name a new folder with -o.")
        if self.jobs is not None and self.jobs < 1:
            raise UsageError(f"--jobs must be 1 or more, not {self.jobs}")
        check_device(self.device)

    @property
    def label(self) -> str:
        return spell_path(self.output)

    @property
    def is_file(self) -> bool:
        container = find_by_name(self.label)
        return container is not None and container.stands_alone

    @property
    def is_gguf(self) -> bool:
        return self.label.lower().endswith(".gguf")

    def start_plan(self, inputs: Iterable[Checkpoint]) -> Plan:
        return Plan(
            list(inputs), single_file=self.is_file, dtype=self.dtype, max_shard_size=self.max_shard_size
        )

    @functools.cached_property
    def target(self) -> Output:
        return open_output(self.label, self.is_file)

    @property
    def path(self) -> PurePath:
        """The full address, for comparing and for taking apart. Only `target` can open it."""
        return PurePath(self.target.address)

    def check_early(self, inputs: Sequence[Checkpoint]) -> None:
        """Refuse a taken or forbidden output before long arithmetic or a download, and not after it."""
        with join_group(self.distributed) as group, self.explain_failures():
            if group.is_first:
                self.require_apart_from(inputs)
                with contextlib.nullcontext() if self.dry_run else self.claim_stage():
                    self.require_free()

    @contextlib.contextmanager
    def claim_stage(self) -> Iterator[Output]:
        """Hold the stage. That recovers an interrupted commit, and only then is it clear what is free."""
        output = self.target
        try:
            with hold_signals():
                output.claim()
            yield output
        finally:
            with hold_signals():
                output.close()

    def require_apart_from(self, inputs: Sequence[Checkpoint], files: Collection[Place] = ()) -> None:
        """Refuse an output that would replace, or stand in for, anything that the run reads or names."""
        exists = self.target.find_existing()
        may_shadow = self.is_file and self.path.stem in _PREFERRED_STEMS
        if not (exists or may_shadow):
            return
        named = find_places([*self.named, *list_stated_bases(inputs, self.config)], self.label)
        places = [*files, *named, *(place for one in inputs for place in one.list_places())]
        if exists and self.target.contains_any(places):
            raise OutputError(
                f"{self.label} is, or contains, an input",
                code=Code.OUTPUT_IS_INPUT,
                hint="What a flag or the adapter's config names is never changed. Write to another path.",
            )
        if may_shadow and self.target.lies_in_any(places):
            raise OutputError(
                f"{self.label} lies in an input's folder, and loaders would read it in place of that input",
                code=Code.OUTPUT_IS_INPUT,
                hint="Inputs are never changed. Write to another folder, or under another name.",
            )

    def require_free(self, plan: Plan | None = None) -> list[str]:
        """Refuse an existing output, unless it is empty or `force` may replace it.

        Returns the files that this deletes, by their paths in the output. An output that is one file has
        the empty path. Until the `plan` is known, only training state is protected.
        """
        existing = self.target.find_existing()
        if existing is None:
            return []
        if existing == "link":
            raise OutputError(
                f"{self.label} is a link, and what it leads to is never replaced",
                code=Code.OUTPUT_PROTECTED if self.force else Code.OUTPUT_EXISTS,
                hint="Remove the link, or name the path that it leads to.",
            )
        if existing != ("file" if self.is_file else "folder"):
            message = f"{self.label} exists and is not a {'regular file' if self.is_file else 'folder'}"
            raise OutputError(message, code=Code.OUTPUT_EXISTS, hint="Write to another path.")
        entries = [""] if self.is_file else self.target.open_folder().list_entries()
        if not entries:
            return []
        if not self.force:
            raise OutputError(
                f"{self.label} already exists",
                code=Code.OUTPUT_EXISTS,
                hint="Pass --force to replace it, or write to another path.",
            )
        if state := [name for name in entries if _TRAINING_STATE.fullmatch(name.rstrip("/"))]:
            raise self._protect("it holds training state", state)
        if plan is None:
            return []
        if self.is_file:
            is_model = _writes_adapter(plan) and self._is_other_model(plan)
        else:
            old = take_inventory(self.target.open_folder(), [*plan.files, *self.target.list_left_over()])
            if old.strangers:
                raise self._protect("it holds more than the files of one model or adapter", old.strangers)
            entries, is_model = sorted(old.own), old.is_model
        if is_model and _writes_adapter(plan):
            raise self._protect("it is a model, and the output is an adapter")
        return entries

    def spell(self, names: Collection[str]) -> list[str]:
        """The paths that `require_free` returns, as the user would type them."""
        return [os.path.join(self.label, name) if name else self.label for name in names]

    def _is_other_model(self, plan: Plan) -> bool:
        """Whether the old file is a model. An unknown adapter looks like one, unless its keys are written."""
        try:
            old = open_checkpoint(self.label)
        except AdapterctlError as error:
            if error.code.startswith("bucket-"):
                raise
            return False
        written = {slot.name for step in plan.steps() for slot in step.slots}
        return is_plain_model(old) and not written.issuperset(old.tensors)

    def _protect(self, reason: str, names: Collection[str] = ()) -> OutputError:
        return OutputError(
            f"--force will not replace {self.label}: {reason}",
            code=Code.OUTPUT_PROTECTED,
            details=names,
            hint=f"Nothing was deleted. Move {'these' if names else 'it'} away, or write to another path.",
        )

    @contextlib.contextmanager
    def explain_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"{self.label} cannot be written: {error.strerror or error}"
            if error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", None)):
                raise OutputError(message, code=Code.DISK_FULL, hint=_MAKE_ROOM) from error
            raise OutputError(message, hint="Choose a folder that you may write to.") from error

    def require_space(self, size: int) -> None:
        if (folder := self.target.scratch_folder) and size > (free := shutil.disk_usage(folder).free):
            message = f"{self.label} needs {human_size(size)}, and its disk has {human_size(free)} free"
            raise OutputError(message, code=Code.DISK_FULL, hint=_MAKE_ROOM)


def _writes_adapter(plan: Plan) -> bool:
    """Whether the output is an adapter. Weights that keep their input's file name are what that input was."""
    names = [name for name, content in plan.files.items() if isinstance(content, TensorFile)]
    if any(map(is_model_weights, names)):
        return False
    return any(map(is_adapter_weights, names)) or not all(map(is_plain_model, plan.inputs[:1]))


_BASE_FIELDS = ("base_model_name_or_path", "model")  # peft's and mlx-lm's.


def list_stated_bases(checkpoints: Iterable[Checkpoint], config: str | None) -> Iterator[str]:
    """The bases that adapters' configs name, whether or not the run opens them. `config` is `--config`."""
    configs: list[Any] = []
    for checkpoint in checkpoints:
        if checkpoint.folder:
            configs.append(read_leniently(checkpoint.folder, ADAPTER_CONFIG))
        with contextlib.suppress(InputError):
            configs.append(parse_json(checkpoint.metadata.get(HEADER_CONFIG, "{}"), checkpoint.label))
    if config is not None:
        configs.append(read_json_object(open_file(config, ADAPTER_CONFIG)))
    for values in configs:
        if isinstance(values, dict):
            yield from (name for name in map(values.get, _BASE_FIELDS) if isinstance(name, str))


def find_places(addresses: Iterable[str], output: str) -> Iterator[Place]:
    """What lies at these addresses in the store of `output`. A folder comes with the files of its model."""
    for found in filter(None, (find_in_store_of(output, address) for address in set(addresses))):
        if found.file:
            yield from open_files(found.folder, [found.file])
        else:
            yield found.folder
            with contextlib.suppress(OSError):  # A base that is only named need not be readable.
                yield from open_files(found.folder, take_inventory(found.folder).own)


_MODEL_STEMS = ("model", "diffusion_pytorch_model", "consolidated")
_ADAPTER_STEMS = ("adapter_model", "adapters", "lora", "lora_weights")
_MODEL_GGUF, _ADAPTER_GGUF = "model.gguf", "adapter.gguf"
# Each name under which a library saves weights or their index, and what it shares with their other forms.
_WEIGHTS = {
    name.replace(".index.json", f".index{variant}.json")
    if name.endswith(".json")
    else name.replace(".", f"{variant}."): stem
    for stem in (*_MODEL_STEMS, *_ADAPTER_STEMS)
    for name in list_standard_names((stem, f"pytorch_{stem}"))
    for variant in ("", ".fp16", ".bf16", ".fp32")
} | {_MODEL_GGUF: _MODEL_GGUF, _ADAPTER_GGUF: _ADAPTER_GGUF}

# What transformers, peft, diffusers and sentence-transformers save under a fixed name, and the licence.
_TOKENIZER_CONFIGS = ("tokenizer_config.json", "tokenizer.json")
_SIDE_FILES = frozenset(
    (
        *ENTRY_POINTS,
        *COMPANIONS,
        *_TOKENIZER_CONFIGS,
        *("special_tokens_map.json", "added_tokens.json", "tokenizer.model", "tekken.json"),
        *("chat_template.jinja", "chat_template.json", "generation_config.json", "processor_config.json"),
        *("preprocessor_config.json", "video_preprocessor_config.json", "audio_tokenizer_config.json"),
        *("quantize_config.json", "quant_config.json", "hf_quant_config.json"),
        *("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
        *("scheduler_config.json", "vit_names.json"),
        *("value_head.safetensors", "value_head.bin", "training_args.bin", ".gitattributes", RECEIPT),
        *("README.md", "LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "NOTICE.md", "NOTICE.txt"),
    )
)
# Anyone may call a file `vocab.txt`, so these count only beside a tokenizer's config.
_VOCABULARIES = frozenset(
    (
        *("vocab.json", "vocab.txt", "merges.txt", "dict.txt", "bpe.codes", "normalizer.json", "emoji.json"),
        *("spiece.model", "spm.model", "spm_char.model", "sentencepiece.model", "sentencepiece.bpe.model"),
        *("source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
        *("entity_vocab.json", "byte_maps.json", "word_shape.json", "word_pronunciation.json"),
        "prophetnet.tokenizer",
    )
)
_TEMPLATES, _BYTECODE = "additional_chat_templates", "__pycache__"
_SUFFIX_IN = {_TEMPLATES: ".jinja", _BYTECODE: ".pyc"}
_LITTER = (".DS_Store", "Thumbs.db")


@dataclass
class Inventory:
    """A folder's entries, by their paths in it. A folder among the strangers ends in `/`."""

    own: list[str] = field(default_factory=list)
    """The files of its saved model or adapter, by exact name. `--force` deletes no others."""
    strangers: list[str] = field(default_factory=list)
    is_model: bool = False


def is_model_weights(path: str) -> bool:
    return _identify_weights(path) in (*_MODEL_STEMS, _MODEL_GGUF)


def is_adapter_weights(path: str) -> bool:
    return _identify_weights(path) in (*_ADAPTER_STEMS, _ADAPTER_GGUF)


def take_inventory(folder: Folder, known: Collection[str] = (), is_part: bool = False) -> Inventory:
    """Sort `folder` into the files of its one model or adapter, and strangers.

    The paths in `known` are no strangers. A folder that `is_part` of a model needs no weights of its own.
    """
    files, folders = folder.files(), folder.folders()
    recorded = _read_names(folder, RECEIPT, "files")
    parts = _list_parts(folder, folders)
    weights = _list_weights(folder, known, parts)
    # Another command may have carried the receipt along. It is the whole list only if it has these weights.
    is_listed = bool(recorded) and weights <= recorded
    is_saved = not is_listed and any((weights, parts, is_part))
    known = {*known, *recorded}
    own = {*known, *weights, *_LITTER, *(_list_side_files(folder, is_part) if is_saved else ())}

    inventory = Inventory(is_model=PIPELINE_INDEX in files or any(map(is_model_weights, files)))
    for name in files:
        # On other file systems, macOS keeps the attributes of `NAME` in `._NAME`.
        is_own = not own.isdisjoint((name, name.removeprefix("._"))) or _is_own_report(folder, name)
        (inventory.own if is_own else inventory.strangers).append(name)
    for name in folders:
        inside = _list_under(name, own)
        if name == _BYTECODE or (name == _TEMPLATES and is_saved):
            inside += [file for file in folder.sub(name).files() if file.endswith(_SUFFIX_IN[name])]
        elif not inside and name not in parts:
            inventory.strangers.append(f"{name}/")
            continue
        inner = take_inventory(folder.sub(name), inside, is_part=is_saved and name in parts)
        inventory.own += [f"{name}/{path}" for path in inner.own]
        inventory.strangers += [f"{name}/{path}" for path in inner.strangers]
    return inventory


def open_files(folder: Folder, paths: Iterable[str]) -> Iterator[InputFile]:
    """Those of `paths` that are regular files, or links to one."""
    for path in paths:
        with contextlib.suppress(InputError):
            yield folder.file(path)


def _identify_weights(path: str) -> str | None:
    return _WEIGHTS.get(SHARD_NUMBER.sub("", path.rpartition("/")[2]))


def _list_weights(folder: Folder, known: Collection[str], parts: list[str]) -> set[str]:
    """The weight files and indexes of the folder's one model, and the shards that those indexes name."""
    names = [name for name in folder.files() if name in _WEIGHTS]
    others = [name for name in folder.folders() if name not in parts and name not in _SUFFIX_IN]
    has_rivals = any(map(is_component, parts)) or any(_list_under(name, known) for name in others)
    if has_rivals or len({_WEIGHTS[name] for name in names}) > 1:  # Only one that is written again is meant.
        again = {_identify_weights(path) for path in known if "/" not in path}
        names = [name for name in names if _WEIGHTS[name] in again]
    indexes = [name for name in names if name.endswith(".json")]
    return {*names, *(shard for index in indexes for shard in _read_names(folder, index, "weight_map"))}


def _list_side_files(folder: Folder, is_part: bool) -> frozenset[str]:
    has_tokenizer = is_part or any(map(folder.has, _TOKENIZER_CONFIGS))
    return _SIDE_FILES | _VOCABULARIES if has_tokenizer else _SIDE_FILES


def _list_parts(folder: Folder, folders: list[str]) -> list[str]:
    """The subfolders of a pipeline's models, of an adapter for them, or of sentence-transformers' layers."""
    if isinstance(index := read_leniently(folder, PIPELINE_INDEX), dict):
        return [name for name in folders if name in index]
    if isinstance(layers := read_leniently(folder, "modules.json"), list):
        paths = [layer.get("path") for layer in layers if isinstance(layer, dict)]
        return [name for name in folders if name in paths]
    if any(name in _WEIGHTS for name in folder.files()):
        return []
    return [name for name in folders if is_component(name) and folder.sub(name).has(ADAPTER_CONFIG)]


def _list_under(folder: str, paths: Iterable[str]) -> list[str]:
    return [path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/")]


def _read_names(folder: Folder, name: str, key: str) -> set[str]:
    values = read_leniently(folder, name)
    names = values.get(key) if isinstance(values, dict) else None
    names = list(names.values()) if isinstance(names, dict) else names
    return {name for name in names if isinstance(name, str)} if isinstance(names, list) else set()


def _is_own_report(folder: Folder, name: str) -> bool:
    """Whether `--report` wrote this file about the files around it, or about a failure."""
    report = next(map(read_report, open_files(folder, [name])), None) or {}
    files = report.get("files") if "replaced_paths" in report else None
    is_failure = isinstance(report.get("error"), dict)
    return is_failure or (isinstance(files, list) and all(folder.has(str(path)) for path in files))
