"""The commands, each with its help and its way to show a report. Flags come from its options type."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import adapterctl
from adapterctl.cli import reports
from adapterctl.cli.screen import Screen
from adapterctl.cli.session import SessionOptions
from adapterctl.commands.options import Flag, Option, Options


@dataclass(frozen=True)
class CompletionsOptions(Options):
    shell: Annotated[str, Flag("The shell to write it for.", choices=("bash", "zsh", "fish"))]


class Command(NamedTuple):
    name: str
    summary: str
    details: str
    examples: tuple[str, ...]
    common_flags: tuple[str, ...]
    """The options that the help lists first."""
    show: Callable[[Any, Screen], object]

    @property
    def function_name(self) -> str:
        return self.name.replace("-", "_")

    @property
    def help(self) -> str:
        return f"{self.summary}\n\n{self.details}".strip()

    def list_options(self) -> list[Option]:
        """List the command's own options, and then those that every command has."""
        is_own = self.name == "completions"
        kind = CompletionsOptions if is_own else getattr(adapterctl, self.function_name).options_type
        return [*kind.describe(), *SessionOptions.describe()]


COMMANDS = (
    Command(
        "merge",
        "Fold adapters into their base, and write a complete model.",
        "Without --base, the base is the model that the adapter's config names.",
        (
            "run --checkpoint best -o merged",
            "style:0.7 facts --base ./llama -o merged --dtype float32",
            "adapter --base llama-q4_k_m.gguf -o tuned.gguf",
            "run --base ./llama -o tuned.gguf --quantize q4_k_m --modelfile Modelfile",
            "qlora --base ./llama --as-quantized nf4 -o merged",
        ),
        ("output", "base", "checkpoint", "quantize", "dtype", "force"),
        reports.show_merge,
    ),
    Command(
        "inspect",
        "Say what a checkpoint is, from its headers.",
        "A trainer's output folder gets one row for each checkpoint, and a folder of LoRAs one for each "
        "file.\nWith --base, also say how many of an adapter's modules are found in that model, and why the "
        "others are not.",
        ("run", "adapter --base ./llama --stats", "HuggingFaceTB/SmolLM2-135M --keys"),
        ("base", "keys", "stats"),
        reports.show_inspect,
    ),
    Command(
        "check",
        "Find everything that would make an adapter fail or do nothing.",
        "The exit status is 3 if there is an error. Each finding has a stable code and, where one exists, "
        "the command that repairs it. A whole model is checked on its own: its index, config, tokenizer and "
        "values.",
        (
            "run",
            "adapter --base ./llama --for vllm --strict",
            "adapter --base ./llama --merged merged --run",
            "run --run --prompts eval.jsonl",
            "merged",
        ),
        ("base", "merged", "run", "prompts", "for_", "strict"),
        reports.show_check,
    ),
    Command(
        "diff",
        "Compare two models by their tensors, or two adapters by their effect.",
        "The exit status is 3 if they differ by more than the tolerances.",
        (
            "run/checkpoint-400 run/checkpoint-500",
            "merged other-merge --atol 1e-3",
            "adapter kohya.safetensors",
        ),
        ("atol", "rtol"),
        reports.show_diff,
    ),
    Command(
        "extract",
        "Get a loadable adapter out of a checkpoint, its shards, or two full models.",
        "With --base and either --rank or --keep, SOURCE is a fully tuned model, and its difference from the "
        "base becomes a LoRA.",
        (
            "run/checkpoint-500 -o adapter",
            "last.ckpt --alpha 32 -o adapter --base-out base",
            "./tuned --base ./llama --rank 32 -o adapter",
        ),
        ("output", "base", "rank", "alpha"),
        reports.show_extract,
    ),
    Command(
        "remap-keys",
        "Repair or rename an adapter's keys, or convert it for another loader.",
        "Without a rule, it removes the names that training wrappers added, and writes a standard PEFT "
        "adapter. With --base, the keys become the names that this model's modules have once it is loaded.",
        (
            "run/checkpoint-500 -o adapter",
            "adapter --base ./llava -o served",
            "model --strip-prefix module --rename 'ffn=mlp' -o renamed --dry-run",
            "adapter --to kohya -o style.safetensors",
            "adapter --base ./llama -o adapter.gguf",
        ),
        ("output", "base", "to", "rename", "dry_run"),
        reports.show_remap_keys,
    ),
    Command(
        "split-vit",
        "Split a vision-language fine-tune into an adapter and vit.safetensors, or join the two.",
        "The base is optional. If you pass it, every name is checked against it.",
        (
            "run/checkpoint-500 -o split",
            "model --vision-prefix encoder --aligner-prefix bridge -o split",
            "split --join -o adapter",
        ),
        ("output", "join", "base"),
        reports.show_split_vit,
    ),
    Command(
        "load-prefix",
        "Put a learned prefix or prompt together with its base.",
        "The tensors tell how long the prefix is and whether it has a projection. Its width is checked "
        "against the base.",
        (
            "run/checkpoint-3000 --base ./chatglm3-6b -o deploy",
            "run/checkpoint-3000 --base ./chatglm3-6b --to peft -o prefix",
            "prefix --base ./llama --prompt 'Once upon a time'",
        ),
        ("output", "base", "to", "prompt"),
        reports.show_load_prefix,
    ),
    Command(
        "combine",
        "Make one adapter from several, without a base.",
        "Each module's rank is the sum of its ranks in the inputs, unless --rank or --keep lowers it. "
        "--method mean also averages whole models.",
        (
            "style:0.7 facts -o both",
            "run --last 3 --method mean -o average",
            "helpful toxic:-1 --rank 16 -o cleaned",
            "math code chat --method ties --density 0.3 --rank 32 -o all-three",
        ),
        ("output", "method", "last", "rank"),
        reports.show_combine,
    ),
    Command(
        "resize",
        "Lower an adapter's rank, losing as little as is possible.",
        "Pass --rank or --keep. The report gives the error of each module.",
        ("adapter --rank 8 -o small", "style.safetensors --keep 0.95 -o style-small.safetensors"),
        ("output", "rank", "keep"),
        reports.show_resize,
    ),
    Command(
        "completions",
        "Print a completion script for a shell.",
        "",
        (
            "bash > ~/.local/share/bash-completion/completions/adapterctl",
            "zsh > ~/.zfunc/_adapterctl",
            "fish > ~/.config/fish/completions/adapterctl.fish",
        ),
        (),
        lambda report, _: sys.stdout.write(report.script),
    ),
)
