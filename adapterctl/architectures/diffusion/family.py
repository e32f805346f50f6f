"""The components of a diffusion pipeline, and what is known of a family of such models.

A module has two names: the one in diffusers, and the native one in the model's original code.
"""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, Self

from adapterctl.architectures.diffusion.rules import Names, Rule
from adapterctl.tensors import Shape


def guess_from_class(class_name: str) -> str:
    """The component that a class of diffusers is, or an empty string."""
    parts = {
        "UNet": "unet",
        "Transformer": "transformer",
        "TextConditioner": "text_conditioner",
        "TextConnectors": "connectors",
    }
    return next((component for part, component in parts.items() if part in class_name), "")


_TELLING_DEPTH = 16  # People train the first few blocks alone, but hardly as many as this.


@dataclass(eq=False)
class DiffusionFamily:
    title: str
    rules: Sequence[Rule]
    """Where several have the same module, the first one that suits the dialect is written."""
    other_modules: Sequence[str] = ()
    """Those that have no native name."""
    _: KW_ONLY
    component: str = "transformer"
    """Its usual folder in a pipeline."""

    @functools.cached_property
    def _natives(self) -> Names[Rule]:
        return Names((rule.native, rule) for rule in self.rules)

    @functools.cached_property
    def _modules(self) -> Names[Rule | None]:
        ruled = ((module, rule) for rule in self.rules for module in rule.modules)
        return Names([*ruled, *((module, None) for module in self.other_modules)])

    def find_module(self, path: str) -> str | None:
        """The name in diffusers that `path` spells, flattened or not."""
        return self._modules.find(path)

    def list_rules_for_native(self, path: str) -> list[Rule]:
        """List the rules for a native name, which may be flattened."""
        return [rule.fill_in(numbers) for _, numbers, rule in self._natives.match(path)]

    def list_rules_for_module(self, module: str) -> list[Rule]:
        found = self._modules.match(module)
        return [rule.fill_in(numbers) for name, numbers, rule in found if rule and name == module]

    def fit_to_model(self, modules: Collection[str]) -> Self:
        """The family with the rules for the model that has `modules`, where those depend on its layout."""
        return self

    def choose_component(self, class_name: str, is_native: bool) -> str:
        """The component that a lone model of this family is."""
        return self.component


class Reads(NamedTuple):
    """A spelling that diffusers' loader converts correctly."""

    stems: str
    """A pattern for the start of a key."""
    endings: Collection[str]
    """The words for A, with `+alpha` where a module has that tensor."""
    per_block: int = 0
    """The modules that each block must have, from the first one on."""


PEFT_ENDING = ("lora_A",)
KOHYA_ENDINGS = ("lora_down", "lora_down+alpha")
ANY_ENDING = ("lora_A", "lora_A+alpha", *KOHYA_ENDINGS)


@dataclass(eq=False, kw_only=True)
class Denoiser(DiffusionFamily):
    name: str
    """As `--family` takes it."""
    classes: str
    """A pattern for the start of the names of its classes in diffusers."""
    in_header: str = ""
    """A pattern for what a header calls it, in lower-case letters and digits. By default, `name`."""
    stacks: Sequence[str] = ("transformer_blocks",)
    releases: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """By the width of each released model, the most blocks that it has in each of `stacks`."""
    telling_module: str | None = None
    """The start of a name by which its models differ from those of another family of the same class."""
    encoders: Mapping[str, str] = field(default_factory=lambda: {"text_encoder": "llm"})
    """Its pipeline's text encoders by component, under ComfyUI's names for them."""
    not_linear: str | None = None
    """A pattern for the modules whose weight is a matrix that LoRA has no layer for."""
    is_trained_under_diffusers_names: bool = False
    """Whether trainers put those behind the prefixes that otherwise stand before native names."""
    is_variant: bool = False
    """Whether it has another family's blocks, so that its names never show it. Its trainer has diffusers'."""
    comfy_reads: Collection[str] | None = ()
    """The prefixes behind which ComfyUI takes diffusers' names. None if ComfyUI lacks the family."""
    comfy_skips: tuple[str, ...] = ()
    """The starts of those of diffusers' names that it does not take behind any of them."""
    comfy_reads_natives: Collection[str] = ()
    """The prefixes behind which it takes native names, besides `diffusion_model.` and `lora_unet_`."""
    diffusers_reads: Sequence[Reads] = ()
    """Besides its own spelling."""
    diffusers_loads_lokr: bool = False
    header_alpha: str | None = None
    """The header entry in which its makers' LoRAs state their alpha."""
    has_one_text_encoder: bool = False
    assumption: str | None = None
    """What its native names rest on, where neither the adapter nor a base settled it."""

    def claims(self, known: Collection[str], count: int) -> bool:
        """Whether an adapter is for it, if of its `count` modules the rules explain those in `known`."""
        return len(known) == count  # Relatives share many names.

    def has_class(self, class_name: str) -> bool:
        return re.match(self.classes, class_name) is not None

    def is_named_in(self, header_text: str) -> bool:
        pattern = self.in_header or self.name.replace("-", "")
        return re.search(pattern, re.sub(r"[^a-z0-9]", "", header_text.lower())) is not None

    def lacks_layer_for(self, module: str) -> bool:
        return self.not_linear is not None and re.search(self.not_linear, module) is not None

    def fits_release(self, shapes: Mapping[str, Shape], fills: bool = False) -> bool:
        """Whether a released model has these modules. With `fills`, they must reach all of its blocks."""
        numbers: list[set[int]] = [set() for _ in self.stacks]
        sizes = []
        for module, shape in shapes.items():
            stack, number, *_ = [*module.split("."), ""]
            if stack in self.stacks and number.isdecimal():
                numbers[self.stacks.index(stack)].add(int(number))
                sizes.append(shape[:2])
        for width, depths in self.releases.items():
            used = [(own, depth) for own, depth in zip(numbers, depths, strict=True) if own]
            is_inside = all(max(own) < depth for own, depth in used)
            is_full = all(len(own) == depth >= _TELLING_DEPTH for own, depth in used)
            if 2 * sum(width in size for size in sizes) > len(sizes) and is_inside and (is_full or not fills):
                return True
        return False

    def fit_to_adapter(self, modules: Sequence[str], shapes: Sequence[Shape], has_two_clips: bool) -> Self:
        """The family with the rules that an adapter's modules and shapes show, where no base does."""
        return self

    def restore_native(self, module: str, keys: Iterable[str]) -> str | None:
        """The native name in `keys`, if reading it as `module` took a layout that this model lacks."""
        return None

    def is_native_in_kohya(self, module: str) -> bool:
        """Whether a kohya file has `module` under its native name."""
        return not self.is_variant


@dataclass(eq=False, kw_only=True)
class TextEncoder(DiffusionFamily):
    component: str = "text_encoder"
    roots: Mapping[str, str] = field(default_factory=dict)
    """The prefixes under which a single-file model holds it, each with the component that it is there."""
    comfy_names: Mapping[str, str]
    """ComfyUI's names for it, each with the component that it usually is."""
    comfy_reads: str
    """A pattern for the start of the stems that ComfyUI reads besides its own."""
    comfy_reads_only_as: str | None = None
    """Set where it reads those under only one of `comfy_names`."""
    after_second_clip: str | None = None
    """Set where it is another component in a pipeline that has two CLIPs."""
    kohya_prefixes: Mapping[str, str] = field(default_factory=dict)
    """Those that do not go by the component: where it is `alone`, and `beside` other encoders."""
    is_loaded_by_diffusers: bool = False

    def find_core(self, module: str) -> str | None:
        """What all spellings of one module have in common."""
        return self.find_module(module)

    def knows(self, module: str) -> bool:
        return bool(self.find_module(module) or self.list_rules_for_native(module))

    def choose_place(self, has_second_clip: bool) -> str:
        """Its component, where the prefix leaves that open and the denoiser's family is not known."""
        return self.after_second_clip if has_second_clip and self.after_second_clip else self.component

    def choose_comfy_name(self, component: str, shapes: Sequence[Shape]) -> str | None:
        """Choose ComfyUI's name for it, if the denoiser's family is not known."""
        return next(iter(self.comfy_names))

    def spell_for_comfy(self, name: str, module: str) -> str:
        return f"text_encoders.{name}.transformer.{module}"
