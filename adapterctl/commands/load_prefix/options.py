"""The options of `load-prefix`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from adapterctl.commands import options as shared
from adapterctl.commands.options import WRITING, Flag, Source
from adapterctl.errors import UsageError


@dataclass(frozen=True)
class LoadPrefixOptions(shared.WriterOptions, shared.SourceOptions):
    source: Annotated[
        Source, Flag("A ChatGLM P-tuning v2 checkpoint, or a PEFT prompt folder.", "CHECKPOINT")
    ]
    _: KW_ONLY
    output: Annotated[Source | None, Flag("Write this folder.", "PATH", WRITING, "-o", is_output=True)] = None  # type: ignore[assignment]
    base: shared.BaseModel = None
    checkpoint: shared.RunCheckpoint = None
    to: Annotated[
        str | None,
        Flag("model writes the base with the prefix, and peft only an adapter.", choices=("model", "peft")),
    ] = None
    fold_projection: Annotated[bool, Flag("Store the result of the prefix's MLP in place of the MLP.")] = (
        False
    )
    prompt: Annotated[str | None, Flag("Load the model, and print how it continues this text.", "TEXT")] = (
        None
    )
    max_new_tokens: Annotated[int, Flag("Generate at most this many tokens. The default is 32.", "N")] = 32
    dtype: Annotated[
        str | None,
        Flag(
            "With --prompt, load the base in this type. By default it keeps its own.",
            choices=("bfloat16", "float16", "float32"),
            more_in_python=True,
        ),
    ] = None
    trust_remote_code: shared.TrustRemoteCode = False
    max_shard_size: shared.MaxShardSize = None
    device: shared.Device = "cpu"

    def validate(self) -> None:
        if self.output is None and self.prompt is None:
            raise UsageError(
                "there is nothing to do", hint="Name an output with -o, or try it with --prompt TEXT."
            )
        if self.dtype is not None and self.prompt is None:
            raise UsageError(
                "--dtype is the type in which --prompt loads the base", hint="Add --prompt TEXT."
            )
        if self.prompt == "" or self.max_new_tokens < 1:
            raise UsageError("--prompt needs some text, and --max-new-tokens a number from 1 up")
