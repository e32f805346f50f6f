"""One part of a model: a set of weights, by their names in the files and in memory, and its config."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from adapterctl.adapters.names import parents, pattern_of
from adapterctl.architectures.configs import nested_configs
from adapterctl.architectures.language import gguf, mistral
from adapterctl.architectures.language.architecture import Architecture, Tie, find_architecture
from adapterctl.architectures.language.conversions import Assembled
from adapterctl.architectures.language.experts import locate_experts
from adapterctl.architectures.language.family import Family, Outline
from adapterctl.architectures.language.moves import Found, find_moved
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.tensors import Shape, TensorRef, ggml, views

_IN_PROJECTION = ".in_proj_weight"  # peft takes this for the weight of a MultiheadAttention.


@dataclass
class Part:
    checkpoint: Checkpoint
    config: dict[str, Any]
    """Empty where there is none."""
    tensors: dict[str, TensorRef]
    """By their names in the files. A quantized weight is one floating-point view here."""
    trusts_code: bool = False
    """Whether the model's own code may run to describe it."""
    folder: str = ""
    """Its place in its model: empty, or a pipeline's component and `/`."""
    origins: dict[str, gguf.Origin] = field(default_factory=dict)
    """For a llama.cpp model, whose `tensors` have transformers' names and layout: where each one lies."""
    has_values: bool = True
    """False where only the shapes of its quantized weights are known."""
    earlier_tables: Mapping[str, int] = field(default_factory=dict)
    """The hashes that its token tables had before merges changed them, each with the number of rows."""

    @property
    def label(self) -> str:
        return self.checkpoint.label

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type") or "").lower()

    @functools.cached_property
    def model_types(self) -> frozenset[str]:
        """Its own model type, and those of the models inside it."""
        return frozenset(str(one.get("model_type") or "").lower() for one in nested_configs(self.config))

    @functools.cached_property
    def architecture(self) -> Architecture:
        folder, shapes = self.checkpoint.folder, {name: tensor.shape for name, tensor in self.tensors.items()}
        if mistral.is_native(shapes) and (params := self.checkpoint.read_side_json(mistral.PARAMS)):
            return Architecture(Family({}), *mistral.describe_native(params), shapes)
        code = (str(folder.path or folder.label), folder.commit) if folder and self.trusts_code else None
        return find_architecture(Family(self.config or _guess_config(shapes), code), self.config, shapes)

    @property
    def outline(self) -> Outline | None:
        """The class that loads it, if transformers describes one."""
        return self.architecture.outline

    @property
    def ties(self) -> list[Tie]:
        return self.architecture.ties

    def describe(self, name: str | None) -> Outline | None:
        """Describe another class of its family."""
        return self.architecture.family.describe(name)

    @property
    def embedding(self) -> str | None:
        """The stored name of its main token embedding."""
        return next(iter(self.architecture.embeddings), None)

    @functools.cached_property
    def all_tensors(self) -> dict[str, TensorRef]:
        """`tensors`, and the tied ones that the files leave out."""
        tensors = dict(self.tensors)
        for tie in self.ties:
            for member in tie.members:
                tensors.setdefault(member, self.tensors[tie.members[0]])
        return tensors

    @functools.cached_property
    def stored(self) -> dict[str, str]:
        """From each name in memory to its key in `all_tensors`."""
        tied = {self.memory_name(member): member for tie in self.ties for member in tie.members}
        return self.architecture.stored | tied

    @functools.cached_property
    def memory_names(self) -> list[str]:
        """The names of all tensors in memory, also of those that have none of their own in the files."""
        fused = (name for name in self.stored if name.endswith(_IN_PROJECTION))
        aliases = (name.replace(_IN_PROJECTION, ".weight") for name in fused)
        return [*self.stored, *aliases, *self.architecture.conversions]

    @functools.cached_property
    def modules(self) -> frozenset[str]:
        return frozenset(module for name in self.memory_names for module in parents(name))

    def is_torch_attention(self, module: str) -> bool:
        """Whether it is a MultiheadAttention, which never calls its out_proj. A loader may take one apart."""
        stored = self.stored.get(module + _IN_PROJECTION)
        return stored is not None and stored not in self.architecture.converted

    @functools.cached_property
    def patterns(self) -> frozenset[str]:
        """The names in memory, with each layer's number as `*`."""
        return frozenset(map(pattern_of, self.memory_names))

    @functools.cached_property
    def sizes(self) -> frozenset[int]:
        return frozenset(size for tensor in self.tensors.values() for size in tensor.shape)

    @functools.cached_property
    def has_conv1d(self) -> bool:
        """Whether some bias is as long as its weight is wide, and not as it is high."""
        return any(
            len(tensor.shape) == 2 and tensor.shape[:1] != bias.shape == tensor.shape[1:]
            for name, tensor in self.all_tensors.items()
            if (bias := self.all_tensors.get(name.removesuffix("weight") + "bias"))
        )

    @functools.cached_property
    def assemble(self) -> Callable[[str], Assembled | None]:
        """Gives the stored rows of a tensor in memory that the files hold in another arrangement."""
        own, stored, tensors = self.architecture, self.stored, self.all_tensors

        @functools.lru_cache(64)
        def assemble(name: str) -> Assembled | None:
            return own.assemble(name) or (None if name in stored else locate_experts(name, stored, tensors))

        return assemble

    def list_stored(self, name: str) -> list[str]:
        """List the stored tensors that hold a tensor in memory, or a part of it."""
        if assembled := self.assemble(name):
            return [run.tensor for run in assembled.runs]
        return [self.stored[name]] if name in self.stored else []

    def memory_name(self, name: str) -> str:
        return self.architecture.memory_name(name)

    def stored_shape(self, name: str) -> Shape | None:
        return self.all_tensors[self.stored[name]].shape if name in self.stored else None

    def shape(self, name: str) -> Shape | None:
        """The shape of a tensor in memory, which may be a part of a stored tensor or several together."""
        if assembled := self.assemble(name):
            return assembled.shape
        if name not in self.stored and name.endswith(".weight"):
            name = name.removesuffix(".weight") + _IN_PROJECTION
        return self.stored_shape(name)

    def find(self, wanted: Mapping[str, Callable[[Shape], bool]]) -> Found:
        """Find each name in memory. Its test of a shape decides between changes of prefix."""
        renamed = {name: self.architecture.rename(name) for name in wanted}
        # Where renamings form a chain, as from fc0 to fc1 to fc2, only all names together show their release.
        exact = {name for name in wanted if self.shape(name) is not None}
        if len(exact) == len(wanted) or not all(map(self.shape, renamed.values())):
            renamed |= {name: name for name in exact}
        found = Found({name: new for name, new in renamed.items() if self.shape(new) is not None})
        if pending := {renamed[n]: (n, fits) for n, fits in wanted.items() if n not in found.names}:
            find_moved(found, pending, self.memory_names, self.shape)
        return found

    def list_tied(self, stored: str) -> list[str]:
        """List a tensor's name, and then those of the tensors that are tied to it."""
        tied = (name for tie in self.ties if stored in tie.members for name in tie.members)
        return list(dict.fromkeys((stored, *tied)))

    def has_token_rows(self, stored: str) -> bool:
        """Whether a tensor is a token embedding, belongs to the head over the vocabulary, or is tied."""
        is_named = stored in self.architecture.embeddings or self.architecture.is_token_head(stored)
        return is_named or len(self.list_tied(stored)) > 1

    def is_table(self, stored: str) -> bool:
        """Whether a tensor is a matrix that `has_token_rows`."""
        is_matrix = stored in self.all_tensors and len(self.all_tensors[stored].shape) == 2
        return is_matrix and self.has_token_rows(stored)

    def holds(self, stored: str, tensor: TensorRef) -> bool:
        """Whether `tensor` is just the model's own, loaded in `tensor`'s type."""
        return stored in self.all_tensors and views.has_same_values(tensor, self.all_tensors[stored])

    def estimate_block_noise(self, name: str) -> float:
        """The relative error that a GGUF weight's quantization explains. It halves with each bit."""
        if self.checkpoint.header is None or name not in self.origins:
            return 0.0
        dtype = self.checkpoint.header.stored[self.origins[name].name].dtype
        values = ggml.count_block_values(dtype)
        return 4 * 0.5 ** (dtype.bits / values) if values > 1 else 0.0

    def is_conv1d(self, module: str) -> bool:
        """Whether the architecture stores this layer's weight as [in, out]."""
        return self.architecture.find_layer(self.memory_name(f"{module}.weight")) == "conv1d"


def _guess_config(names: Iterable[str]) -> dict[str, Any]:
    """Guess the config of a lone file, for the two layouts that need their family's renamings."""
    roots = {name.removeprefix("model.").partition(".")[0] for name in names}
    return {"model_type": "qwen2_vl" if "visual" in roots else "llava" if "vision_tower" in roots else None}
