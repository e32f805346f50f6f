"""`--tokenizer` and `--labels`: what trainers forget to save with an adapter."""

from __future__ import annotations

from collections.abc import Sequence

from adapterctl.containers.loader_files import TOKENIZER_FILE
from adapterctl.containers.opening import Source, locate
from adapterctl.containers.sidecars import list_model_sidecars, list_tokenizer_files
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.model_config import LABEL_LAYERS
from adapterctl.plan.tokenizer import Tokenizer
from adapterctl.storage.files import Folder
from adapterctl.text import counted


def parse_labels(labels: str | Sequence[str] | None) -> list[str]:
    if labels is None:
        return []
    names = [str(name).strip() for name in (labels.split(",") if isinstance(labels, str) else labels)]
    if not names or "" in names or len(set(names)) < len(names):
        raise UsageError(
            "--labels has a name that is empty or comes twice",
            hint="Give one name for each output of the head, in order, as in negative,positive.",
        )
    return names


def set_labels(model: MergedPart, labels: Sequence[str]) -> None:
    lookup = model.lookup
    base, classes = lookup.base.label, model.config.get("architectures")
    outline = (
        lookup.base.architecture.family.describe(str(classes[0]))
        if isinstance(classes, list) and classes
        else None
    )
    own = f"{outline.labels}.weight" if outline and outline.labels else None
    heads = [s for s in model.steps if (s.name == own if own else LABEL_LAYERS.fullmatch(s.name))]
    if not heads or not model.config:
        raise InputError(
            f"--labels names the outputs of a classifier, and merging into {base} gives "
            + ("no config.json to hold them" if heads else "no such head"),
            code=Code.CONFIG_MISMATCH,
            hint="Leave out --labels.",
        )
    if (rows := heads[0].source.rows) != len(labels):
        raise InputError(
            f"--labels gives {counted(len(labels), 'name')}, and the head has {counted(rows, 'output')}",
            code=Code.CONFIG_MISMATCH,
            hint="Give one name for each output, in the order of their ids.",
        )
    model.config["id2label"] = {str(number): name for number, name in enumerate(labels)}
    model.config["label2id"] = {name: number for number, name in enumerate(labels)}
    model.config.pop("num_labels", None)


def open_tokenizer(source: Source) -> Folder:
    folder, _ = locate(source)
    if not any(map(TOKENIZER_FILE.fullmatch, folder.files())):
        raise InputError(
            f"{folder.label} holds no tokenizer",
            code=Code.NO_TOKENIZER,
            hint="Give --tokenizer a Hub id, or a folder that tokenizer.save_pretrained() has written.",
        )
    return folder


def require_rows(folder: Folder, model: MergedPart) -> None:
    lookup = model.lookup
    tables = lookup.base.architecture.embeddings[:1]
    rows = next((step.source.rows for step in model.steps if step.name.endswith(tuple(tables))), None)
    tokens = Tokenizer(list_tokenizer_files(folder)).size
    # Some published tokenizers have more entries than their own model has rows.
    if rows and tokens > max(rows, Tokenizer(list_model_sidecars(lookup.base.checkpoint).files).size):
        raise InputError(
            f"the tokenizer in {folder.label} has {tokens:,} tokens, and the merged embedding {rows:,} rows",
            code=Code.VOCABULARY_MISMATCH,
            hint="Pass the tokenizer that training used. If this is it, the adapter lacks the added rows.",
        )
