"""What a trainer leaves: its `checkpoint-N` folders, what it says of each, and the shards inside them."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint, ShardedContainer
from adapterctl.containers.registry import SHARDED_CONTAINERS
from adapterctl.errors import Code, InputError
from adapterctl.storage.files import Folder
from adapterctl.storage.text import as_number, read_json_object, read_text

STEP_NAME = re.compile(r"checkpoint-(\d{1,15})")
_STATE = "trainer_state.json"


@dataclass
class SavedStep:
    step: int
    folder: Folder

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        return read_json_object(self.folder.file(_STATE)) if self.folder.has(_STATE) else {}

    @property
    def train_loss(self) -> float | None:
        """The last that was logged up to this step."""
        logged = self._read_log("loss")
        return logged[max(logged)] if logged else None

    @property
    def eval_loss(self) -> float | None:
        """Only an evaluation at this very step speaks for these weights."""
        return self._read_log("eval_loss").get(self.step)

    def _read_log(self, metric: str) -> dict[float, float]:
        history = self.state.get("log_history")
        return {
            step: entry[metric]
            for entry in (history if isinstance(history, list) else ())
            if isinstance(entry, dict) and isinstance(entry.get(metric), (int, float))
            if (step := as_number(entry.get("step"))) is not None and step <= self.step
        }


def list_steps(folder: Folder) -> list[SavedStep]:
    """In the order of training. Empty unless `folder` is a run's."""
    found = filter(None, map(STEP_NAME.fullmatch, folder.folders()))
    return sorted((SavedStep(int(name[1]), folder.sub(name[0])) for name in found), key=lambda s: s.step)


def choose_step(run: Folder, steps: list[SavedStep], choice: str) -> tuple[SavedStep, str]:
    """`choice` is `best`, `last` or a step's number. Also returns the reason, in a report's words."""
    if choice == "best":
        return find_best_step(run, steps)
    if choice == "last":
        return steps[-1], f"the last of {len(steps)}"
    for saved in steps:
        if saved.step == int(choice):
            return saved, f"one of {len(steps)}"
    raise _make_choice_error(f"{run.label} has no checkpoint of step {choice}", Code.NOT_FOUND, steps)


def find_best_step(run: Folder, steps: list[SavedStep]) -> tuple[SavedStep, str]:
    """The trainer's own choice, which follows `metric_for_best_model`, or else the lowest eval_loss."""
    state = next((saved.state for saved in reversed(steps) if saved.state), {})
    if named := re.search(rf"{STEP_NAME.pattern}[/\\]*$", str(state.get("best_model_checkpoint"))):
        best = next((saved for saved in steps if saved.step == int(named[1])), None)
        if best is None:
            message = f"the trainer's best checkpoint, of step {named[1]}, is no longer in {run.label}"
            raise _make_choice_error(message, Code.NO_BEST_CHECKPOINT, steps)
        score = as_number(state.get("best_metric"))
        if score is None:
            return best, f"the trainer's best of {len(steps)}"
        metric = "eval_loss" if score == best.eval_loss else "the trainer's metric"
        return best, f"{metric} {score:.3g}, the best of {len(steps)}"
    losses = [
        (loss, n) for n, s in enumerate(steps) if (loss := s.eval_loss) is not None and math.isfinite(loss)
    ]
    if not losses:
        message = f"no {_STATE} in {run.label} names a best checkpoint or has an eval_loss for its step"
        raise _make_choice_error(message, Code.NO_BEST_CHECKPOINT, steps)
    loss, place = min(losses)
    among = f"{len(steps)}" if len(losses) == len(steps) else f"the {len(losses)} that were evaluated"
    return steps[place], f"eval_loss {loss:.3g}, the best of {among}"


def _make_choice_error(message: str, code: Code, steps: list[SavedStep]) -> InputError:
    return InputError(
        message,
        code=code,
        details=[saved.folder.label for saved in steps],
        hint="Pass --checkpoint last, or the number of one of these steps.",
    )


LATEST = "latest"
STEP_FOLDER = re.compile(r"global_step.*|pytorch_model.*")
"""What DeepSpeed and accelerate call the folder of one save."""

_OPTIMIZER_FOLDER = re.compile(r"optim(izer)?(_0)?")


def is_partial(name: str) -> bool:
    """Whether a file means nothing without the other files of its folder."""
    return any(container.is_partial(name) for container in SHARDED_CONTAINERS)


def holds_shards(folder: Folder) -> bool:
    return _find_container(folder) is not None


def _find_container(folder: Folder) -> ShardedContainer | None:
    names = folder.files()
    return next((container for container in SHARDED_CONTAINERS if any(map(container.owns, names))), None)


def find_shards(folder: Folder, tag: str | None = None) -> str | None:
    """The subfolder with the shards, "" if they lie in `folder` itself, or None if there are none."""
    if tag is None and holds_shards(folder):
        return ""
    steps = _list_step_folders(folder, any_name=tag is not None or folder.has(LATEST))
    wanted = tag and tag.rstrip("/")
    if tag is None and steps and folder.has(LATEST):
        wanted = read_text(folder.file(LATEST)).strip()
    if wanted is None and len(steps) < 2:
        return next(iter(steps), None)
    if wanted is None:
        raise InputError(
            f"{folder.label} holds the shards of several steps, and no `{LATEST}` file",
            code=Code.AMBIGUOUS,
            details=steps,
            hint="Pick one with --tag, or name its folder.",
        )
    if wanted not in steps:
        namer = "--tag" if tag else f"`{LATEST}`"
        raise InputError(
            f"{folder.label} holds no shards in {wanted[:80]}, which {namer} names",
            code=Code.MISSING_SHARD,
            details=steps,
            hint="Pick one of these with --tag." if steps else "Name the folder that DeepSpeed saved into.",
        )
    return wanted


def _list_step_folders(folder: Folder, any_name: bool) -> list[str]:
    names = [name for name in folder.folders() if any_name or STEP_FOLDER.fullmatch(name) or name == "model"]
    return [name for name in names if not _OPTIMIZER_FOLDER.match(name) and holds_shards(folder.sub(name))]


def point_to_adapter(folder: Folder) -> None:
    """The shards hold the whole base too, which is rarely what a reader of adapters is meant to get."""
    container = _find_container(folder)
    if container and container.adapter_folder in folder.folders():
        raise InputError(
            f"{folder.label} holds {container.name}'s shards, with the adapter in a subfolder",
            code=Code.AMBIGUOUS,
            hint=f"Name {folder.label}/{container.adapter_folder}, or take the adapter out of the shards "
            "with `adapterctl extract`.",
        )


def open_shards(folder: Folder, step: str, label: str) -> Checkpoint:
    """`step` is what `find_shards` gave. Side files are looked for in `folder`."""
    inner = folder.sub(step) if step else folder
    optimizers = [folder.sub(name) for name in folder.folders() if _OPTIMIZER_FOLDER.fullmatch(name)]
    container = _find_container(inner)
    if container is None:
        raise InputError(f"{inner.label} holds no shards", code=Code.MISSING_SHARD, hint="Check the path.")
    checkpoint = container.read(inner, next(iter(optimizers), None))
    shards: dict[str, list[str]] = {f"{step}/{name}" if step else name: [] for name in checkpoint.shards}
    return replace(checkpoint, label=label, folder=folder, shards=shards, is_sharded=True)
