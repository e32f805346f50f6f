"""The reader, which opens a command's inputs and their base as its flags say."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.containers.checkpoint import Checkpoint, Source
from adapterctl.containers.sources import choose_step, has_weights, list_steps, locate, open_in, spell_path
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.peft.companions import find_unread_weights
from adapterctl.dialects.peft.keys import parse_key
from adapterctl.dialects.registry import read_adapter
from adapterctl.errors import AdapterctlError, Code, InputError, UsageError
from adapterctl.errors.findings import note
from adapterctl.models.model import Model, decode_if_known, open_base, open_local_base
from adapterctl.storage.files import Folder


@dataclass(frozen=True)
class Reader:
    reading: ReadOptions = field(default_factory=ReadOptions)
    selection: Selection = field(default_factory=Selection)
    revision: str | None = None
    base: Source | None = None

    def locate_step(self, source: Source) -> tuple[Folder, str | None, str | None]:
        """As `locate`, but inside the folder that `--checkpoint` chooses, and with the reason for that."""
        folder, file_name = locate(source, self.revision)
        if self.reading.checkpoint is None:
            return folder, file_name, None
        if steps := [] if file_name else list_steps(folder):
            saved, reason = choose_step(folder, steps, self.reading.checkpoint)
            return saved.folder, None, reason
        if not self.reading.one_of_several:
            raise _make_no_run_error([spell_path(source)])
        return folder, file_name, None

    def open_checkpoint(self, source: Source) -> Checkpoint:
        """Open the checkpoint, from the subfolder of `--adapter-name` if there is one."""
        folder, file_name, chosen_as = self.locate_step(source)
        name, outer = self.reading.adapter_name, None
        if name and file_name is None and name in folder.folders() and has_weights(folder.sub(name)):
            outer, folder = folder, folder.sub(name)
        return replace(open_in(folder, file_name), chosen_as=chosen_as, outer=outer)

    def options_for(self, checkpoint: Checkpoint) -> ReadOptions:
        """The options that are left to apply. A name that chose a subfolder is not one in its keys."""
        return replace(self.reading, adapter_name=None) if checkpoint.outer else self.reading

    def read(self, checkpoint: Checkpoint) -> Adapter:
        """Read leniently. Whoever goes on to use the values calls `require_sound` first."""
        return read_adapter(checkpoint, self.options_for(checkpoint), self.selection)

    def open_adapter(self, source: Source) -> Adapter:
        """Open and read an adapter, with any further files beside it that fit its base."""
        adapter = self.read(checkpoint := self.open_checkpoint(source))
        if not (fitting := _find_fitting_files(adapter, self.reading)):
            return adapter
        note(Code.INPUT_CHOSEN, f"the tensors in {', '.join(fitting)} fit the base, so they are applied too")
        return self.read(replace(checkpoint, companions=fitting))

    def open_base(self, adapter: Adapter) -> Model:
        return open_base(self.base, [adapter], self.revision)

    def require_alpha_used(self, adapters: Sequence[Adapter]) -> None:
        """`--alpha` must stand in for some adapter's, or be what one states."""
        stated = (update.alpha for adapter in adapters for update in adapter.updates.values())
        is_read = any(one.alpha_source == "--alpha" or one.faults for one in adapters)
        if self.reading.alpha is not None and not is_read and self.reading.alpha not in stated:
            raise UsageError(
                "--alpha would do nothing: each input states its own alpha, or is of a kind that has none",
                hint="To change an adapter's strength, use --scale or a weight.",
            )

    def require_run(self, inputs: Sequence[Checkpoint]) -> None:
        """Of several inputs, `--checkpoint` must apply to at least one."""
        if self.reading.checkpoint and not any(checkpoint.chosen_as for checkpoint in inputs):
            raise _make_no_run_error([checkpoint.label for checkpoint in inputs])


def _make_no_run_error(labels: Sequence[str]) -> InputError:
    return InputError(
        f"--checkpoint chooses among checkpoint-N folders, and there are none in {' or '.join(labels)}",
        code=Code.NOT_A_RUN,
        hint="Name the trainer's output folder, or leave out --checkpoint.",
    )


def _find_fitting_files(adapter: Adapter, options: ReadOptions) -> tuple[str, ...]:
    """The unknown files beside `adapter` in which each tensor is one of the base's, and no other file's."""
    files = {} if adapter.dialect.for_diffusion else find_unread_weights(adapter)
    if not any(files.values()):
        return ()
    try:
        base = options.open_base() if options.open_base else (own := open_local_base(adapter)) and own.stored
        if not base:
            return ()
        base = decode_if_known(base)
    except AdapterctlError:  # A command that needs the base says what is wrong with it.
        return ()
    names = {key: base.memory_name(parse_key(key).name) for tensors in files.values() for key in tensors}
    # A weight that the adapter updates may hold that update already.
    taken = map(base.memory_name, (*adapter.saved, *(f"{module}.weight" for module in adapter.updates)))
    uses = Counter([*taken, *(names[key] for tensors in files.values() for key in tensors)])
    return tuple(
        path
        for path, tensors in files.items()
        if tensors
        and all(uses[names[k]] == 1 and base.shape(names[k]) == t.shape for k, t in tensors.items())
    )
