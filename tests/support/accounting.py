"""Each file and header entry of a writer's inputs is in its output, or its report lists it as left out."""

import filecmp
import functools
import inspect
import os
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

import adapterctl

WRITERS = ("merge", "resize", "combine", "remap_keys", "extract", "split_vit", "load_prefix")

# What a writer reads and writes anew. Any other weight file must be accounted for like the rest.
_READ = re.compile(
    r"adapter_config\.json|vit\.safetensors|vit_names\.json|non_lora_trainables\.bin|.*\.index\..*json"
)
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|pth\.lora|ckpt|distcp|metadata)", re.IGNORECASE)
_EDITED = re.compile(r"((generation|tokenizer|processor)_)?config\.json")
_LICENCE = re.compile(r"licen[cs]e|notice|copying", re.IGNORECASE)  # It may get its input's name.
_OF_THE_FORMAT = ("format", "DCP_SHARDING_INFO", "DCP_VERSION")
_SETTINGS = ("format", "adapter_config", "lora_adapter_metadata", "ss_network_dim", "ss_network_alpha")


def accounted(name):
    """The public function of a writer, followed by `assert_accounted` on its local inputs."""
    writer = adapterctl.__getattr__(name)
    first = next(iter(inspect.signature(writer).parameters))

    @functools.wraps(writer)
    def call(*arguments, **keywords):
        report = writer(*arguments, **keywords)
        given = arguments[0] if arguments else keywords[first]
        if any(keywords.get(flag) is not None for flag in ("checkpoint", "last")):
            given = [step for path in _paths(given) for step in _list_chosen(path, report)]
        if report.output and not report.dry_run and not getattr(report, "members", None):
            writes_base = name == "merge" or getattr(report, "copied", 0)
            assert_accounted(report, *_paths([given, report.base] if writes_base else given))
        return report

    return call


def assert_accounted(report, *inputs):
    output = Path(report.output).expanduser()
    written = [output] if output.is_file() else [path for path in output.rglob("*") if path.is_file()]
    headers = [_header(path) for path in written]
    for source in inputs:
        unlisted = [
            path
            for path in ([source] if source.is_file() else sorted(source.rglob("*")))
            if not path.name.startswith("._")  # macOS keeps a file's attributes there.
            if path.is_file() and path not in written and not _is_listed(path, source, report.left_out_files)
        ]
        lost = [path for path in unlisted if not _is_carried(path, written, report)]
        weights = [path for path in lost if _WEIGHTS.fullmatch(path.name) and not _READ.fullmatch(path.name)]
        lost = [path for path in lost if not (path in weights and _is_edited(path.name, report))]
        weights = [path for path in weights if path in lost]
        # Of the weight files in one folder, only one, or the shards of one, can have been read.
        whole = [
            path.parent
            for path in weights
            if not re.search(r"\d|metadata", path.name) and "zero" not in path.parts
        ]
        assert source.is_file() or len(whole) == len(set(whole)), weights
        others = [path for path in lost if path not in weights and not _READ.fullmatch(path.name)]
        assert source.is_file() or not others, others
        for key, text in (entry for path in weights for entry in _header(path).items()):
            is_kept = any(key in header and (header[key] == text or key in _SETTINGS) for header in headers)
            is_listed = any(name.rpartition("/")[2] == key for name in report.left_out_header)
            is_listed |= any(key in header for header in headers) and _is_edited(key, report)
            assert is_kept or is_listed or key in _OF_THE_FORMAT, (
                f"the header entry {key} of {source} is lost"
            )


def _paths(given):
    if isinstance(given, (list, tuple)):
        return [path for item in given for path in _paths(item)]
    if not isinstance(given, (str, os.PathLike)):
        return []
    candidates = (Path(given), Path(re.sub(r":[-\d.e]+$", "", os.fspath(given))))
    return [path for path in candidates if path.exists()][:1]


def _list_chosen(run, report):
    """The checkpoints of a run that the report names, or a plain input itself."""
    steps = [*run.glob("checkpoint-*"), *run.glob("v*/checkpoint-*")]
    return [step for step in steps if f"{step}'" in str(report.to_dict())] if steps else [run]


def _is_listed(path, source, left_out):
    names = {*left_out, *(re.sub(r"^(base|adapter)/", "", name) for name in left_out)}  # load-prefix's pair.
    listed = {source / name for name in names} | {Path(name) for name in names}
    return not listed.isdisjoint((path, *path.parents))


def _is_edited(name, report):
    return any(name in note for note in report.notes)


def _is_carried(path, written, report):
    name = re.sub(r"\.fp16(?=\.)", "", path.name)  # A pipeline's variant gets the plain name.
    copies = [copy for copy in written if copy.name in (name, path.name) or _LICENCE.search(name)]
    is_edited = _EDITED.fullmatch(name) or _is_edited(name, report)
    return any(is_edited or filecmp.cmp(copy, path, shallow=False) for copy in copies)


def _header(path):
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except SafetensorError:
        return {}
