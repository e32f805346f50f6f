"""The three models of a trial: how each is loaded, what it gives on the same inputs, and how they differ."""

import contextlib
import copy
import gc
import math
import os
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import is_under, parents
from adapterctl.architectures.configs import text_configs
from adapterctl.binding.bind import HEADS
from adapterctl.checks.prompts import Example
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sources import list_homes
from adapterctl.errors import AdapterctlError, Code, InputError, UnsupportedError
from adapterctl.integrations.adapters import attach, prepare_restoration, read_stored
from adapterctl.integrations.pretrained import (
    Loading,
    explain_failures,
    find_stated_class,
    has_tokenizer,
    load_config,
    load_model,
    load_tokenizer,
    take_trained_tokenizer,
)
from adapterctl.integrations.tensors import ReadOnDemand
from adapterctl.integrations.trial.cases import Case, Inputs, append_answer, encode_examples
from adapterctl.integrations.trial.runners import Answer, LlamaServer, Runner, start_llama_server
from adapterctl.integrations.wrappers import unwrap

_HEADROOM = 1.25
"""For activations, and for the tensors that are being converted while a model loads."""


@dataclass(frozen=True)
class Recipe:
    base: Checkpoint
    adapters: Sequence[Adapter]
    config: dict[str, Any]
    """That of a correct merge, which has the trained class, labels and size of vocabulary."""
    loading: Loading
    is_altered: bool
    """Whether options have selected or scaled the updates, so that the adapters' files no longer say all."""
    is_residual: bool


def choose_loading(groups: Sequence[Sequence[Checkpoint]], device: str, spare_folder: str) -> Loading:
    """Choose float32 if each group fits in it, so that stored values alone tell models apart."""
    free, place = count_free_bytes(device), None if device == "cpu" else device
    for dtype, width in (("float32", 4), ("bfloat16", 2)):
        if max(_count_bytes(group, width) for group in groups) <= free:
            return Loading(dtype, device_map=place)
    return Loading("bfloat16", device_map=device, offload_folder=spare_folder)


def count_free_bytes(device: str) -> int:
    if device != "cpu":
        return int(torch.cuda.mem_get_info(device)[0])
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # A container's limit, where there is one.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - int(psutil.Process().memory_info().rss))
    return max(free, 0)


def _count_bytes(group: Sequence[Checkpoint], width: int) -> float:
    tensors = (tensor for checkpoint in group for tensor in checkpoint.tensors.values())
    return _HEADROOM * sum(t.numel * width if t.dtype.is_float else t.nbytes for t in tensors)


def load_whole(
    source: Checkpoint, config: Any, loading: Loading, saved: Collection[str] = ()
) -> torch.nn.Module:
    """Load a model that may lack those in `saved`. accelerate fetches the layers that do not fit."""
    if loading.offload_folder:
        loading = replace(loading, device_map=_divide_layers(config, loading, saved))
    return load_model(source.label, config, loading, lambda name: name in saved).eval()


def _divide_layers(config: Any, loading: Loading, saved: Collection[str]) -> dict[str, str]:
    """Put on the disk each layer that half of the free memory has no room for, unless an adapter saves it."""
    with torch.device("meta"):
        model = find_stated_class(config, loading)._from_config(copy.deepcopy(config))
    places = {}
    excess = 2 * model.num_parameters() - count_free_bytes(loading.device_map) / 2
    for name, module in reversed(list(model.named_modules())):
        is_layer = type(module).__name__ in (model._no_split_modules or ())
        if excess > 0 and is_layer and not any(key.startswith(f"{name}.") for key in saved):
            places[name] = "disk"
            excess -= 2 * sum(parameter.numel() for parameter in module.parameters())
    tensors = (
        name
        for name in (*model.state_dict(), *dict(model.named_buffers()))
        if places.keys().isdisjoint(parents(name))
    )
    return places | {_find_branch(name, places): loading.device_map for name in tensors}


def _find_branch(name: str, layers: Collection[str]) -> str:
    """Find the largest module around a tensor that holds none of `layers`."""
    modules = sorted([*parents(name), name], key=len)
    return next(module for module in modules if not any(is_under(layer, module) for layer in layers))


def load_untrained(recipe: Recipe) -> torch.nn.Module:
    """Load the base with only what it needs for the same inputs: a trained head, and rows for new tokens."""
    config = load_config(recipe.base.label, recipe.loading)
    config.architectures = recipe.config.get("architectures")
    if labels := recipe.config.get("id2label"):
        config.num_labels = len(labels)
    saved = {name: one.tensor for adapter in recipe.adapters for name, one in adapter.saved.items()}
    model = load_whole(recipe.base, config, recipe.loading, saved)
    if not model.can_generate():
        heads = ReadOnDemand({n: t for n, t in saved.items() if n.partition(".")[0] in HEADS})
        model.load_state_dict(dict(heads), strict=False)
    sizes = [part["vocab_size"] for part in text_configs(recipe.config) if "vocab_size" in part]
    if sizes and sizes[-1] != (old := model.config.get_text_config().vocab_size):
        model.resize_token_embeddings(sizes[-1], mean_resizing=False)
        with torch.no_grad():  # Random rows would give other figures on each run.
            for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
                table.weight[old:] = table.weight[:old].mean(0)
    return model.eval()


def add_adapters(model: torch.nn.Module, recipe: Recipe) -> torch.nn.Module:
    """Put peft's unmerged adapters on the base, so that no formula of ours judges itself."""
    adapters = {
        f"trial{number}": _prepare_adapter(adapter, recipe) for number, adapter in enumerate(recipe.adapters)
    }
    return attach(model, adapters, list(adapters), trainable=False).eval()


def swap_adapter(model: torch.nn.Module, recipe: Recipe) -> None:
    """Load the only adapter of `recipe` in place of one with the same config and tensors."""
    adapter = _prepare_adapter(recipe.adapters[0], recipe)
    prepare_restoration(model, "trial0", read_stored(model, adapter, "trial0")).apply()


def leaves_traces(recipe: Recipe) -> bool:
    """Whether the base differs once the adapters are on it and switched off."""
    return any(
        any(fault.code == Code.RESIDUAL_BASE for fault in adapter.faults)
        or any(saved.role == "base" for saved in adapter.saved.values())
        for adapter in recipe.adapters
    )


def _prepare_adapter(adapter: Adapter, recipe: Recipe) -> Adapter:
    if recipe.is_residual:  # peft would take the initial values out of the base a second time.
        adapter = replace(adapter, config=adapter.config | {"init_lora_weights": True})
    adapter = replace(adapter, faults=[f for f in adapter.faults if f.code != Code.RESIDUAL_BASE])
    is_misread = any(fault.code == Code.GROUPED_EXPERTS for fault in adapter.faults)
    if adapter.weight == 1 and not (recipe.is_altered or is_misread):
        return adapter
    updates, weight = adapter.updates, adapter.weight
    if weight != 1:
        if odd := {u.label for u in updates.values() if not u.is_additive or u.scale is None}:
            raise UnsupportedError(
                f"peft cannot run {adapter.label} at weight {weight:g}: it holds {', '.join(sorted(odd))}",
                hint="Leave out --run. The audit of the weights takes any weight.",
            )
        updates = {name: u.restated((u.scale or 0) * weight, None) for name, u in updates.items()}
    respelled = replace(adapter.dialect, loaded_by_peft=False)
    return replace(adapter, updates=updates, weight=1.0, dialect=respelled, configured_modules=frozenset())


@contextlib.contextmanager
def running(label: str) -> Iterator[None]:
    """Explain a model's failures, and free it afterwards, so that only one is in memory at a time."""
    failure = f"{label} does not run on these prompts"
    hint = "`adapterctl check MODEL` shows whether a model fits its config and its tokenizer."
    try:
        with explain_failures(UnsupportedError, failure, Code.CANNOT_RUN, hint), torch.no_grad():
            yield
    finally:
        gc.collect()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def silence_transformers() -> Iterator[None]:
    """Mute transformers, which would warn of the heads and rows that are filled in next."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


_RIVALS = 128
"""Of a larger vocabulary, only the trained model's likeliest tokens are kept apart."""
_SERVED_POSITIONS = 32
"""llama.cpp takes one request for each position, so it is compared at the first ones of each answer."""
_TRAINED = "the base with its adapters"


@dataclass
class Outputs:
    """What one model gives along the trained model's answers."""

    values: list[torch.Tensor] = field(default_factory=list)
    """For each case, [positions, choices] of log-probabilities, or the vectors of a model without choices."""
    best: list[list[int]] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    """The log-probability of each token of the reference answers."""
    ends: list[int] | None = None
    """The tokens at which it stops. llama.cpp does not tell."""
    settings: dict[str, Any] | None = None
    """Its generation config, which can change an answer, or keep it from ending."""

    @property
    def loss(self) -> float | None:
        return -statistics.fmean(self.scores) if self.scores else None


@dataclass
class Trial:
    """The cases, and what each model gave. The trained model comes first, because the others follow it."""

    cases: list[Case]
    tokenizer: Any
    trained: Outputs = field(default_factory=Outputs)
    base: Outputs = field(default_factory=Outputs)
    merged: Outputs | AdapterctlError | None = None
    has_choices: bool = True
    _inputs: list[Inputs] = field(default_factory=list)
    _rivals: list[torch.Tensor] = field(default_factory=list)

    def record(self, runner: Runner) -> None:
        model = runner.model
        answers = runner.answer(self.cases) if model.can_generate() else []
        self._inputs = [case.prompt for case in self.cases]
        for place, answer in enumerate(answers):
            prompt, is_apart = self._inputs[place], model.config.is_encoder_decoder
            start = (
                [model.generation_config.decoder_start_token_id]
                if is_apart
                else prompt["input_ids"][0].tolist()
            )
            self._inputs[place] = append_answer(prompt, torch.tensor([start + answer.tokens]), is_apart)
        self.has_choices = (
            not type(unwrap(model, keep_peft=False)).__name__.endswith("Model") or model.can_generate()
        )
        self._rivals = [torch.empty(0)] * len(self.cases)
        self.trained = replace(self.follow(runner), answers=answers)

    def follow(self, runner: Runner) -> Outputs:
        """Run a model on the prompts with the trained model's answers, and on the reference answers."""

        def read(place: int, values: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
            if not len(self._rivals[place]):
                self._rivals[place] = values.topk(min(_RIVALS, values.shape[1])).indices
            rivals = self._rivals[place]
            if len(values) != len(rivals) or values.shape[1] <= rivals.max():
                raise InputError(
                    f"{runner.label} gives outputs of {list(values.shape)}, unlike the trained model",
                    code=Code.CANNOT_RUN,
                    hint="It lacks the trained head or added tokens. Merge again with `adapterctl merge`.",
                )
            self.has_choices &= values.shape[1] > 1
            return _pool_rest(values, rivals) if self.has_choices else values, values.argmax(1).tolist()

        values, best = zip(*runner.map_outputs(read, self._inputs), strict=True)
        scores = runner.score_references(self.cases)
        return Outputs(list(values), list(best), [], scores, runner.ends, runner.settings)

    def add_merged(self, runner: Runner) -> None:
        """With the same settings and the same best tokens, the trained answer is its own too."""
        found = self.merged = self.follow(runner)
        found.answers = list(self.trained.answers)
        others = [
            place
            for place, answer in enumerate(found.answers)
            if found.best[place][-len(answer.tokens) :] != answer.tokens
            or found.settings != self.trained.settings
        ]
        for place, answer in zip(others, runner.answer([self.cases[place] for place in others]), strict=True):
            found.answers[place] = answer

    def add_served(self, server: LlamaServer) -> None:
        """Ask llama.cpp, and keep of the other models' outputs only the positions that it is asked for."""
        found = self.merged = Outputs(answers=server.answer(self.cases))
        scores = zip(server.score_references(self.cases), self.trained.scores, strict=True)
        found.scores = [trained if math.isnan(own) else own for own, trained in scores]
        prompts = [case.prompt["input_ids"][0].tolist() for case in self.cases]
        texts = [
            (p, a.tokens[:_SERVED_POSITIONS]) for p, a in zip(prompts, self.trained.answers, strict=True)
        ]
        for place, steps in enumerate(server.predict(texts, _RIVALS)):
            told = {len(prompts[place]) - 1 + at: step for at, step in enumerate(steps) if step}
            for outputs in (self.trained, self.base):
                outputs.values[place] = outputs.values[place][list(told)]
                outputs.best[place] = [outputs.best[place][at] for at in told]
            rivals = self._rivals[place].tolist()
            known = torch.tensor(
                [[*(step.get(t, math.nan) for t in rivals[at]), math.nan] for at, step in told.items()]
            )
            found.values.append(
                _share_rest(known.reshape(self.trained.values[place].shape), self.trained.values[place])
            )
            found.best.append([max(step, key=step.__getitem__) for step in told.values()])

    def measure_divergence(self, other: Outputs) -> float:
        """Give the mean KL divergence. Vectors count as the means of normal distributions of variance 1."""
        right, found = torch.cat(self.trained.values).double(), torch.cat(other.values).double()
        terms = right.exp() * (right - found) if self.has_choices else (right - found) ** 2 / 2
        return float(terms.sum(1).mean())

    def measure_agreement(self, other: Outputs) -> float:
        pairs = zip(self.trained.best, other.best, strict=True)
        return statistics.fmean(a == b for right, found in pairs for a, b in zip(right, found, strict=True))

    def project_effect(self, merged: Outputs) -> tuple[float, float]:
        """Give the multiple of the trained effect that fits best, and its standard error."""
        right, base, found = (torch.cat(one.values).double() for one in (self.trained, self.base, merged))
        effect, change, weights = right - base, found - base, torch.ones(1)
        if self.has_choices:
            weights = (right.exp() + base.exp()) / 2
            effect = effect - (weights * effect).sum(1, keepdim=True)
        products, squares = (weights * effect * change).sum(1), (weights * effect * effect).sum(1)
        times = products.sum() / squares.sum()
        return float(times), float((products - times * squares).norm() / squares.sum())

    def spell(self, answer: Answer) -> str:
        tokens = answer.tokens[:-1] if answer.has_ended else answer.tokens
        return str(self.tokenizer.decode(tokens) if self.tokenizer else tokens)


def _pool_rest(logits: torch.Tensor, rivals: torch.Tensor) -> torch.Tensor:
    """Give the log-probabilities of `rivals`, and in a last column that of all others together."""
    kept, rest = logits.gather(1, rivals), logits.scatter(1, rivals, -math.inf).logsumexp(1, keepdim=True)
    return torch.cat([kept, rest], 1).double().log_softmax(1).clamp(min=-100)


def _share_rest(known: torch.Tensor, trained: torch.Tensor) -> torch.Tensor:
    """Divide what is left among the choices that are NaN, as the trained model does."""
    left = (1 - known.double().exp().nansum(1, keepdim=True)).clamp(min=1e-7).log()
    shares = trained.masked_fill(~known.isnan(), -math.inf).log_softmax(1)
    return torch.where(known.isnan(), left + shares, known.double())


def run_trial(recipe: Recipe, examples: Sequence[Example], merged: Checkpoint, device: str) -> Trial:
    """Run the models in turn. If the merged one fails, that is a result, and not an error."""
    with running(_TRAINED):
        trial = _run_trained(recipe, examples, merged.label)
    if not trial.base.values:
        with running(recipe.base.label):
            trial.base = trial.follow(Runner(load_untrained(recipe), recipe.base.label))
    try:
        with running(merged.label):
            if merged.header:
                context = max(case.prompt["input_ids"].shape[1] + case.limit for case in trial.cases)
                with start_llama_server(os.path.expanduser(merged.label), context + 8, device) as server:
                    trial.add_served(server)
            else:
                loading = replace(recipe.loading, revision=None)
                trial.add_merged(
                    Runner(load_whole(merged, load_config(merged.label, loading), loading), merged.label)
                )
    except (InputError, UnsupportedError) as error:
        if error.code.startswith("hub-") or error.code == Code.REMOTE_CODE:
            raise
        trial.merged = error
    return trial


def _run_trained(recipe: Recipe, examples: Sequence[Example], merged: str) -> Trial:
    model = add_adapters(load_untrained(recipe), recipe)
    trial = _prepare_trial(model, recipe, examples, merged)
    trial.record(Runner(model, _TRAINED))
    if not leaves_traces(recipe):
        with model.disable_adapter():
            trial.base = trial.follow(Runner(model, recipe.base.label))
    return trial


def _prepare_trial(
    model: torch.nn.Module, recipe: Recipe, examples: Sequence[Example], merged: str | None
) -> Trial:
    """Encode the prompts once for all models, with the tokenizer of training if one was saved."""
    base, tokenizer = recipe.base.label, None
    homes = [
        [f.label for f in list_homes(one.checkpoint) if has_tokenizer(f.label)] for one in recipe.adapters
    ]
    own = [labels[0] for labels in homes if labels]
    # Of several adapters' tokenizers, the merge has had to choose one.
    source = own[0] if len(own) == 1 else merged if merged and has_tokenizer(merged) else base
    if model.main_input_name == "input_ids" or (model.can_generate() and has_tokenizer(source)):
        tokenizer = take_trained_tokenizer(model, source, base, recipe.loading)
    return Trial(encode_examples(model, examples, tokenizer, base, recipe.loading), tokenizer)


def encodes_otherwise(merged: str, inputs: Sequence[Checkpoint], texts: list[str], is_trusted: bool) -> bool:
    """Whether a model's tokenizer splits texts unlike each input's that has the same vocabulary."""
    if not has_tokenizer(merged):
        return False
    with running(merged), silence_transformers():
        found = load_tokenizer(merged, Loading(trust_remote_code=is_trusted))
        homes = (home for one in inputs for home in list_homes(one) if has_tokenizer(home.label, home.commit))
        known = (
            load_tokenizer(f.label, Loading(revision=f.commit, trust_remote_code=is_trusted)) for f in homes
        )
        alike = [one(texts).input_ids for one in known if one.get_vocab() == found.get_vocab()]
        return bool(alike) and found(texts).input_ids not in alike


def rank_adapters(
    recipes: Sequence[Recipe], examples: Sequence[Example], device: str
) -> tuple[Trial, list[float | None], int]:
    """Give each adapter's loss and the place of the best, whose answers the trial holds.

    The base is loaded once, unless an adapter has another config or other tensors than the one before it.
    """
    model, loaded = None, None

    def put_on(recipe: Recipe) -> tuple[Runner, Trial]:
        nonlocal model, loaded
        if model is not None and loaded == _describe_shape(recipe):
            swap_adapter(model, recipe)
        else:
            model, loaded = None, _describe_shape(recipe)  # The old one goes before the new one comes.
            gc.collect()
            model = add_adapters(load_untrained(recipe), recipe)
        trial = _prepare_trial(model, recipe, examples, None)  # Each may have a chat template of its own.
        return Runner(model, recipe.adapters[0].label), trial

    def score(runner: Runner, trial: Trial) -> Outputs:
        return Outputs(scores=runner.score_references(trial.cases))

    with running(_TRAINED):
        model, loaded = load_untrained(recipes[0]), _describe_shape(recipes[0])
        cases = _prepare_trial(model, recipes[0], examples, None).cases
        untrained = Outputs(scores=Runner(model, recipes[0].base.label).score_references(cases))
        model = add_adapters(model, recipes[0])
        scored = [score(*put_on(recipe)) for recipe in recipes]
        losses = [outputs.loss for outputs in scored]
        best = min(
            range(len(recipes)), key=lambda at: loss if (loss := losses[at] or 0) == loss else math.inf
        )
        runner, trial = put_on(recipes[best])
        trial.base, trial.trained = untrained, scored[best]
        trial.trained.answers = runner.answer(trial.cases) if runner.model.can_generate() else []
    return trial, losses, best


def _describe_shape(recipe: Recipe) -> tuple[Any, ...]:
    """Adapters that agree in this can take each other's place."""
    adapter = recipe.adapters[0]
    config = {
        key: sorted(map(str, value))
        if isinstance(value, list) and key != "trainable_token_indices"
        else value
        for key, value in adapter.config.items()
    }
    return config, adapter.weight, {name: tensor.shape for name, tensor in adapter.checkpoint.tensors.items()}
