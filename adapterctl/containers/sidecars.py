"""The files around the weights: which ones a loader reads, and why each of the others is left out."""

import contextlib
import functools
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.registry import is_export, list_suffixes
from adapterctl.containers.shards import holds_shards, is_partial
from adapterctl.containers.sources import SHARD_NUMBER, has_weights, list_homes
from adapterctl.errors import InputError
from adapterctl.storage.files import EditedFile, Folder, InputFile, stays_inside
from adapterctl.storage.names import ADAPTER_CONFIG, HUB_SNAPSHOT, MODEL_CONFIG, PIPELINE_INDEX
from adapterctl.storage.text import as_section, encode_json, read_leniently, read_text

TOKENIZER_FILE = re.compile(
    r"tokenizer.*\.(json|model(\.v\d+)?)|(\w+_)?vocab(-\w+)?\.(json|txt)|(merges|dict)\.txt|bpe\.codes"
    r"|(added_tokens|special_tokens_map|normalizer|tekken|byte_maps|emoji|word_(shape|pronunciation))\.json"
    r"|.*\.(spm|tiktoken|tokenizer)|(spiece|spm\w*|sentencepiece.*|ice_text|tiktoken)\.model|tokenization_\w+\.py"
)
TEMPLATE_FILE = re.compile(r"chat_template\.(json|jinja)|additional_chat_templates/.*")
EMBEDDER_FILE = re.compile(r"(modules|config_sentence_transformers|sentence_[\w-]+_config)\.json|\d+_\w+/.*")
"""sentence-transformers' settings, and its further layers in 1_Pooling, 2_Dense and so on."""
PROCESSOR_FILE = re.compile(
    r"(\w*processor|audio_tokenizer|generation)_config\.json|(\w*processing|feature_extraction)_\w+\.py"
    # The statistics by which LeRobot and OpenVLA scale observations and actions.
    r"|policy_\w+processor(\.json|_step_\w+\.safetensors)|dataset_statistics\.json"
)
LICENCE_FILE = re.compile(
    r"(([\w .-]*[ _.-])?(LICEN[CS]E|NOTICE|COPYING|COPYRIGHT|PATENTS|USE_POLICY|TERMS)S?([ _.-][\w .-]*)?"
    r"(?i:(?<!\.json)(?<!\.jsonl)(?<!\.csv))"
    r"|(?i:([\w .-]*[ _-])?(licen[cs]e([ _-]agreement)?|notice|copying|use[ _-]policy|terms[ _-]of[ _-]use)s?"
    r"(\.(md|txt|rst|pdf|html|docx))?)|(?i:licen[cs]es)/.*)"
)
MODEL_PART = re.compile(
    # transformers: voices, wav2vec2's languages and decoder, further tokenizers, heads and custom generation.
    r"spk_dict\.pt|speaker_embeddings(_path\.json|/)|adapter\.[\w-]+\.(bin|safetensors)|alphabet\.json"
    r"|language_model/[^/]+\.(arpa|bin|binary)|(language_model|custom_generate|\w*tokenizer|\w*processor|feature_extractor)/"
    r"|(attention_mask|head|readout)\.safetensors|(calibration|(decision|judge)_config)\.json"
    # Libraries that put a layer of their own on a transformers model: TRL, SetFit, FlagEmbedding, LLaVA.
    r"|(\w+_(head|linear|projector)|mtp)\.(safetensors|bin|pt|pkl)"
)
"""Parts of a model that lie apart from its weights, however large they are."""
_SETTINGS_FILE = re.compile(
    r"config(\.\d[\d.]*)?\.json|(modular_)?model_index\.json|README\.md|adapterctl_receipt\.json"
    r"|(scheduler|guider|mel|modular|mellon_pipeline|router|cnn|lstm|wordembedding|(phrase|whitespace)tokenizer"
    r"|open_clip|(hf_)?quant|quantize|quantization)_config\.json"
    r"|(params|configuration|config_setfit|idf|vit_names)\.json"
    r"|(modeling|configuration)_\w+\.py"
    r"|artifact\.metadata|selected_tags\.csv|vit\.safetensors|\w+\.jinja|[A-Z_]*SYSTEM_PROMPT\.txt"
)
_RUN_FILE = re.compile(
    r"(.*[\W_])?(args|arguments|hparams|logs?|logging|(pre)?train(er|ing)?|fine_?tun\w+|eval\w*|val|valid\w*"
    r"|dev|tests?|results?|metrics|loss(es)?|predictions?|completions|samples?|data|datasets?|corpus|cached?"
    r"|runs?|outputs?|wandb|mlruns|tensorboard|deepspeed|ds_config|accelerate|axolotl|slurm|sft|dpo|grpo"
    r"|notes|secrets?|credentials|hf_token|api_key)\d*([\W_].*)?"
    r"|.*\.(jsonl|ndjson|csv|tsv|xlsx|parquet|arrow|db|sqlite3?|out|err|ipynb|sh|sbatch|env|pem|key"
    r"|zip|tar|t?gz|zst)|images/|token(\.txt)?",
    re.IGNORECASE,
)
RUN_FIELD = re.compile(
    r"(\w+_)?(output|logging|log|cache|save|run|data|dataset|train|eval|validation|test|image|video|resume)"
    r"(_\w+)?_(dir|folder|root|path|file)s?|adapter_path|resume_from\w*|pretrain_mm_mlp_adapter"
)
"""The fields of a config in which a trainer notes where its own files were."""
_MODELS_OWN = re.compile(r"config\.json|(modeling|configuration)_\w+\.py")
_MAY_NAME_FILES = re.compile(r"config|^modules\.json$|^policy_")
_PLACE_FIELD = re.compile(r"(?!_?name_or_path).*(path|dir|folder|tower)|structure")
_IMPORT = re.compile(r"^[ \t]*from[ \t]+(\.+)([\w.]*)[ \t]+import[ \t]+(\([^)]*|.*)", re.MULTILINE)
_LITERAL = re.compile(r"""["'}]/?([\w][\w./-]*)(?=["'])""")
_JOINS_PATH = re.compile(r"""join\(|subfolder|Path\(|/ ["']""")


def is_library_file(name: str) -> bool:
    """Whether a known library reads a file or folder of this name from a model's folder."""
    kinds = (TOKENIZER_FILE, TEMPLATE_FILE, EMBEDDER_FILE, PROCESSOR_FILE, MODEL_PART, _SETTINGS_FILE)
    is_numbered = name.endswith("/") and name[0].isdigit()  # Only modules.json tells a layer from a data set.
    return not is_numbered and any(kind.fullmatch(name) for kind in kinds)


def is_run_file(name: str) -> bool:
    """Whether the name is that of a training run's arguments, scripts, logs, results or data."""
    return bool(_RUN_FILE.fullmatch(name)) and not is_library_file(name) and not LICENCE_FILE.fullmatch(name)


def find_named_files(folder: Folder, with_model: bool = True) -> set[str]:
    """The files and folders that the configs in `folder` name, with the code they name and what that uses.

    Without `with_model`, the model's own config and code are not followed.
    """
    entries, named = set(folder.list_entries()), set()
    modules = []
    for name in (name for name in entries if with_model or not _MODELS_OWN.fullmatch(name)):
        if name.endswith(".py") and is_library_file(name):
            modules.append(name)
        elif name.endswith(".json") and is_library_file(name) and _MAY_NAME_FILES.search(name):
            for fields, text in _list_texts(read_leniently(folder, name)):
                if {"auto_map", "custom_pipelines", "type"}.intersection(fields):
                    modules.append(text.rpartition("--")[2].rpartition(".")[0].replace(".", "/") + ".py")
                elif not any(map(RUN_FIELD.fullmatch, fields)):
                    named |= _match_entry(text, entries, any(map(_PLACE_FIELD.fullmatch, fields)))
    for module, code in _follow_imports(folder, modules).items():
        named |= {module, module.partition("/")[0] + "/"}
        for line in code.splitlines():
            for text in _LITERAL.findall(line):
                is_opened = bool(_JOINS_PATH.search(line))
                named |= _match_entry(text, entries, is_opened)
                if is_opened and "." in text:
                    named.add(text)
    return named


def _list_texts(value: Any, fields: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each string in a JSON value, after the names of the fields that lead to it."""
    if isinstance(value, str):
        yield fields, value
    elif isinstance(value, list):
        for item in value:
            yield from _list_texts(item, fields)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _list_texts(item, (*fields, key))


def _match_entry(text: str, entries: set[str], is_place: bool) -> set[str]:
    """The entries that `text` names. A bare word is taken for a folder only where it `is_place`."""
    first, slash, _ = text.removeprefix("./").partition("/")
    names = {f"{first}/"} if slash or is_place else set()
    names |= {first} if "." in first and not slash else set()
    return {name for name in names & entries if not is_run_file(name)}


def _follow_imports(folder: Folder, modules: list[str]) -> dict[str, str]:
    """The text of each of `modules` that exists, and of all that they import from the same model."""
    found: dict[str, str] = {}
    while modules:
        module = modules.pop()
        if module in found or not stays_inside(module) or not folder.has(module):
            continue
        found[module] = ""
        with contextlib.suppress(InputError):
            found[module] = read_text(folder.file(module))
        for dots, source, names in _IMPORT.findall(found[module]):
            start = posixpath.join(module, *[".."] * len(dots), *source.split("."))
            for name in ("", *re.findall(r"\w+", names)):
                stem = posixpath.normpath(posixpath.join(start, name))
                modules += [f"{stem}.py", posixpath.normpath(f"{stem}/__init__.py")]
    return found


_MODEL_STEM = re.compile(r"(model|pytorch_model|diffusion_pytorch_model|consolidated)\b", re.IGNORECASE)
_OTHER_FORMATS = re.compile(r".*\.(onnx|onnx_data|h5|msgpack|ot|tflite|mlmodel|nemo|llamafile)")
_INDEX = re.compile(r".*\.index(\.\w+)?\.json")
_LEFTOVER = re.compile(
    r".*(\.(bak|backup|orig|old|tmp|part|partial|crdownload|download|incomplete|aria2|lock)\d*|~)",
    re.IGNORECASE,
)
_UNFINISHED = re.compile(r"(.*)\.(\d+|[\w-]{6,})")  # As wget, rsync and the AWS client name their files.
_ADAPTER = re.compile(r"adapter_(config|model)\b.*")
_TRAINER_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|dl_state_dict|custom_checkpoint)"
    r"[\w.-]*\.(pt|pth|bin|pkl)|training_args\.bin|pytorch_model_fsdp(_\d+)?\.bin"
    r"|trainer_state\.json|trainer_log\.jsonl|(all|train|eval)_results\.json|latest(_universal)?|zero_to_\w+\.py"
    r"|events\.out\.tfevents.*"
)
_FOREIGN_FOLDER = re.compile(
    r"checkpoint-.*|global_step.*|runs|wandb|logs|original|onnx|openvino|coreml|metal|.*\.mlpackage"
    r"|(pytorch_model_fsdp|optimizer)_\d+"
)
_VALUE_HEAD = re.compile(r"value_head\.(safetensors|bin)")
_DATA_FOLDER = re.compile(r"(data|dataset|cache|sample)s?")
SWIFT_ARGUMENTS = "args.json"
_PROMPT_FIELDS = ("system", "template", "agent_template", "use_chat_template", "response_prefix")
_UNREAD = "no loader is known to read it"
_LEFT_BY_RUN = "a training run's arguments, logs or data"
_MAX_DEPTH = 6

_Explain = Callable[[str], str | None]
"""Why an entry of a folder is left out, or None."""


@dataclass
class Sidecars:
    """The entries of a checkpoint's folder beside its weights, each either kept or left out."""

    files: dict[str, InputFile] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Each name, with the reason. A folder's name ends in `/`."""
    unknown: list[str] = field(default_factory=list)
    """Those of `files` that are there only because an unknown loader may read them."""

    def add(self, folder: Folder, names: Iterable[str], explain: _Explain, prefix: str = "") -> None:
        """Sort entries of `folder`. A subfolder is kept whole, without its hidden files and leftovers."""
        for name in names:
            if reason := explain(name):
                self.left_out[prefix + name] = reason
            elif not name.endswith("/"):
                self.files[prefix + name] = folder.file(name)
            elif prefix.count("/") == _MAX_DEPTH:  # Links can form a loop.
                self.left_out[prefix + name] = f"more than {_MAX_DEPTH} folders deep"
            else:
                inner = folder.sub(name[:-1])
                self.add(inner, inner.list_entries(), _explain_clutter, prefix + name)


def list_model_sidecars(checkpoint: Checkpoint, is_known: bool = True) -> Sidecars:
    """The files that belong to a model. From the Hub, that is all but other weights, state and leftovers.

    Of any other folder it is what a loader reads, the model's code and the licences. Unless its loader
    `is_known`, that may be any file at the top that does not look like a training run's.
    """
    if (folder := checkpoint.folder) is None or not checkpoint.owns_folder:
        return Sidecars()
    weight_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())

    def explain(name: str) -> str | None:
        if MODEL_PART.fullmatch(name):
            return None
        if name.endswith("/"):
            is_other_model = not _is_embedder_file(folder, name) and has_weights(folder.sub(name[:-1]))
            return "other weights or trainer state" if is_other_model else None
        if _ADAPTER.fullmatch(name):
            return "adapter file"
        is_copy = _is_weights(name) and folder.file(name).size > weight_bytes / 4
        return "another copy of the weights" if is_copy else None

    names = _list_beside_weights(folder, checkpoint.shards)
    sidecars = _keep_model_files(folder, names, _explain_never_carried, explain, is_known)
    return _add_prompt_settings(sidecars, folder)


def list_pipeline_sidecars(folder: Folder, find_reason: Callable[[Folder, str], str | None]) -> Sidecars:
    """The files that belong to a pipeline, from its own folder or that of a component without weights."""
    explain, is_known = functools.partial(find_reason, folder), folder.has(PIPELINE_INDEX)
    return _keep_model_files(folder, folder.list_entries(), _explain_clutter, explain, is_known)


def list_adapter_sidecars(checkpoint: Checkpoint, stays_adapter: bool = True) -> Sidecars:
    """What loaders read beside an adapter. Its folder is often a run's, with data that is not for sharing.

    Its model card and the like are kept only where the output `stays_adapter`.
    """
    sidecars = Sidecars()
    if (folder := checkpoint.folder) is None or not checkpoint.owns_folder:
        return sidecars
    # A model's config.json beside an adapter would make transformers look for that model there.
    has_model = any(map(has_model_name, folder.files()))
    is_alone = any(map(_ADAPTER.fullmatch, checkpoint.shards)) and not has_model
    named = find_named_files(folder, with_model=False)

    def explain(name: str) -> str | None:
        kinds = (TOKENIZER_FILE, TEMPLATE_FILE, PROCESSOR_FILE, LICENCE_FILE, _VALUE_HEAD)
        if (reason := _explain_never_carried(name)) or name in named or any(k.fullmatch(name) for k in kinds):
            return reason
        if _is_embedder_file(folder, name):
            return _LEFT_BY_RUN if name.endswith("/") and not _holds_layer(folder.sub(name[:-1])) else None
        if name == MODEL_CONFIG:
            return None if stays_adapter and is_alone else "the output has its own config"
        if name == "README.md":
            return None if stays_adapter else "belongs to the adapter, not to the model"
        return "adapter file" if _ADAPTER.fullmatch(name) else _UNREAD

    sidecars.add(folder, _list_beside_weights(folder, checkpoint.shards), explain)
    _leave_out_run_files(sidecars, named)
    for home in list_homes(checkpoint)[1:]:
        _add_files_of_run(sidecars, home, keeps_config=stays_adapter and is_alone)
    return _add_prompt_settings(sidecars, folder)


def _add_files_of_run(sidecars: Sidecars, home: Folder, keeps_config: bool) -> None:
    """Add what many scripts save once in the run's folder, and not with each step."""
    if not any(map(TOKENIZER_FILE.fullmatch, sidecars.files)):
        sidecars.files = list_tokenizer_files(home) | sidecars.files
    names = [name for name in home.files() if PROCESSOR_FILE.fullmatch(name) or LICENCE_FILE.fullmatch(name)]
    config = read_leniently(home, MODEL_CONFIG) if keeps_config else None
    for name in [*names, MODEL_CONFIG] if "model_type" in as_section(config) else names:
        sidecars.files.setdefault(name, home.file(name))


def _add_prompt_settings(sidecars: Sidecars, folder: Folder) -> Sidecars:
    """Keep of ms-swift's arguments those by which it builds prompts. The others name the run's files."""
    stated = as_section(SWIFT_ARGUMENTS in sidecars.left_out and read_leniently(folder, SWIFT_ARGUMENTS))
    if kept := {field: stated[field] for field in _PROMPT_FIELDS if stated.get(field) is not None}:
        del sidecars.left_out[SWIFT_ARGUMENTS]
        sidecars.files[SWIFT_ARGUMENTS] = EditedFile(folder.file(SWIFT_ARGUMENTS).label, encode_json(kept))
    return sidecars


def list_tokenizer_files(folder: Folder) -> dict[str, InputFile]:
    """A tokenizer's files, with its chat templates."""
    names = [n for n in folder.list_entries() if TOKENIZER_FILE.fullmatch(n) or TEMPLATE_FILE.fullmatch(n)]
    sidecars = Sidecars()
    sidecars.add(folder, names, lambda name: None)
    return sidecars.files


def list_tensor_files(folder: Folder, depth: int = _MAX_DEPTH) -> Iterator[str]:
    """The paths that may hold tensors, but for trainer state, data, exports and further PEFT adapters."""
    for name in folder.files():
        is_arrays = name.endswith((".npy", ".pkl", ".h5", ".msgpack")) and not is_run_file(name)
        is_state = _TRAINER_STATE.fullmatch(name) or is_partial(name) or _explain_clutter(name)
        if (_is_weights(name) or is_arrays) and not is_state:
            yield name
    for name in folder.folders() if depth and not folder.has(PIPELINE_INDEX) else ():
        if _FOREIGN_FOLDER.fullmatch(name) or _DATA_FOLDER.fullmatch(name) or _explain_clutter(f"{name}/"):
            continue
        if not (inner := folder.sub(name)).has(ADAPTER_CONFIG) and not holds_shards(inner):
            yield from (f"{name}/{path}" for path in list_tensor_files(inner, depth - 1))


def _holds_layer(folder: Folder) -> bool:
    """Whether a numbered folder is a layer of sentence-transformers'. People number their data sets too."""
    return has_weights(folder) or any(map(is_library_file, folder.files()))


def _is_embedder_file(folder: Folder, name: str) -> bool:
    return bool(EMBEDDER_FILE.fullmatch(name)) and folder.has("modules.json")


def _list_beside_weights(folder: Folder, shards: Collection[str]) -> list[str]:
    """The entries of a folder other than these weight files, their index and their folder."""
    read = {*shards, *(shard.partition("/")[0] + "/" for shard in shards)}
    stems = [set(SHARD_NUMBER.sub("", shard).split(".")) for shard in shards]
    names = [name for name in folder.list_entries() if name not in read]
    return [n for n in names if not (_INDEX.fullmatch(n) and set(n.split(".")) - {"index", "json"} in stems)]


def _keep_model_files(
    folder: Folder, names: list[str], explain_first: _Explain, explain: _Explain, is_known: bool
) -> Sidecars:
    """Sort `names`. Of a folder that is not on the Hub, keep only the model, its code and its licences.

    There, an entry that the model names is kept unless `explain_first` gives a reason.
    """
    sidecars = Sidecars()
    if folder.commit is not None or (folder.path and HUB_SNAPSHOT.search(folder.path.resolve().as_posix())):
        sidecars.add(folder, names, lambda name: explain_first(name) or explain(name))
        return sidecars
    named = find_named_files(folder)
    has_own_classes = folder.has(PIPELINE_INDEX) or any(n.startswith("diffusion_") for n in folder.files())

    def explain_locally(name: str) -> str | None:
        if name in named and not _ADAPTER.fullmatch(name):
            return None
        if (reason := explain(name)) or is_library_file(name) or LICENCE_FILE.fullmatch(name):
            return reason
        if is_run_file(name):
            return _LEFT_BY_RUN
        if name.endswith("/"):
            is_layer = _is_embedder_file(folder, name) and _holds_layer(folder.sub(name[:-1]))
            return None if is_layer else _UNREAD
        if is_known and not name.endswith((".safetensors", *[".py"] * has_own_classes)):
            return _UNREAD
        sidecars.unknown.append(name)
        return None

    sidecars.add(folder, names, lambda name: explain_first(name) or explain_locally(name))
    _leave_out_run_files(sidecars, named)
    return sidecars


def _leave_out_run_files(sidecars: Sidecars, named: set[str]) -> None:
    """Leave out a run's files where they lie in a folder that a loader reads."""
    for path in list(sidecars.files):
        *folders, name = path.split("/")
        inner = [*(f"{one}/" for one in folders[1:]), name] if folders else []
        if path not in named and not MODEL_PART.fullmatch(path) and any(map(is_run_file, inner)):
            del sidecars.files[path]
            sidecars.left_out[path] = _LEFT_BY_RUN


def _explain_clutter(name: str) -> str | None:
    if name.startswith(".") or name == "__pycache__/":
        return "hidden"
    name = name.removesuffix("/")
    found = None if _is_weights(name) else _UNFINISHED.fullmatch(name)
    is_unfinished = found and (_is_weights(found[1]) or is_export(found[1]))
    return "a backup or an unfinished download" if is_unfinished or _LEFTOVER.fullmatch(name) else None


def _is_weights(name: str) -> bool:
    return name.lower().endswith((*list_suffixes(), ".npz"))


def has_model_name(name: str) -> bool:
    """Whether a library saves a whole model under this name."""
    return bool(_MODEL_STEM.match(name)) and _is_weights(name)


def _explain_never_carried(name: str) -> str | None:
    if name.endswith("/") and _FOREIGN_FOLDER.fullmatch(name[:-1]):
        return "other weights or trainer state"
    if _TRAINER_STATE.fullmatch(name):
        return "trainer state"
    if has_model_name(name) or is_export(name) or _OTHER_FORMATS.fullmatch(name) or _INDEX.fullmatch(name):
        return "another copy of the weights"
    return _explain_clutter(name)
