"""The laws that relate commands to each other. Each holds for every kind of adapter, or is refused."""

import functools
import itertools
import random

import peft
import pytest
import torch
import transformers as tf

import adapterctl
from tests.support.models import _DECODER, disturb, load, lora, tiny_model, trained

Q = ["q_proj", "down_proj"]
KINDS = {
    "lora": lambda: lora(target_modules=Q),
    "biases": lambda: lora(target_modules=Q, bias="all"),
    "dora": lambda: lora(target_modules=Q, use_dora=True),
    "loha": lambda: peft.LoHaConfig(r=2, target_modules=Q),
    "lokr": lambda: peft.LoKrConfig(r=2, target_modules=Q),
    "ia3": lambda: peft.IA3Config(target_modules=Q, feedforward_modules=Q[1:]),
    "oft": lambda: peft.OFTConfig(r=0, oft_block_size=4, target_modules=Q),
    "vera": lambda: peft.VeraConfig(r=2, target_modules=Q),
    "embedding": lambda: lora(target_modules=[*Q, "embed_tokens"]),
    "head": lambda: lora(target_modules=[*Q, "lm_head"]),
    "saved head": lambda: lora(target_modules=Q, modules_to_save=["lm_head"]),
    "saved norm": lambda: lora(target_modules=Q, modules_to_save=["model.norm"]),
    "tokens": lambda: lora(target_modules=Q, trainable_token_indices=[5, 9]),
    "added tokens": lambda: lora(target_modules=[*Q, "embed_tokens", "lm_head"]),
    "experts": lambda: lora(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj"]),
}
CASES = [
    *((base, kind) for base in ["untied"] for kind in KINDS if kind != "experts"),
    *(("tied", kind) for kind in ("embedding", "head", "saved head", "tokens", "added tokens")),
    ("mixtral", "experts"),
]
ADDITIVE = ("lora", "loha", "lokr", "vera", "embedding", "head", "experts")
every_case = pytest.mark.parametrize(("base", "kind"), CASES)


class Workshop:
    """Bases and adapters that are made once, and outputs under new names."""

    def __init__(self, folder):
        self.folder, self.numbers = folder, itertools.count()
        self.base, self.adapter = functools.cache(self._save_base), functools.cache(self._save_adapter)

    def _save_base(self, name):
        if name == "mixtral":
            model = tf.MixtralForCausalLM(tf.MixtralConfig(**_DECODER, num_local_experts=3))
        else:
            model = tiny_model(tie_word_embeddings=name == "tied", attention_bias=True)
        model.save_pretrained(self.folder / name)
        return self.folder / name

    def _save_adapter(self, base, kind, seed=1):
        model = load(self.base(base))
        if kind == "added tokens":
            torch.manual_seed(0)
            model.resize_token_embeddings(50, mean_resizing=False)
        trained(model, KINDS[kind](), seed).save_pretrained(folder := self.folder / f"{base}-{kind}-{seed}")
        return folder

    def write(self, command, *inputs, **flags):
        """The output's path, or None if the command is refused."""
        output = self.folder / f"output-{next(self.numbers)}"
        try:
            getattr(adapterctl, command)(*inputs, output=output, **flags)
        except adapterctl.AdapterctlError:
            assert not output.exists()
            return None
        return output

    def merge(self, base, *adapters, **flags):
        return base and all(adapters) and self.write("merge", list(adapters), base=base, **flags)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("laws"))


def weights_of(folder):
    assert folder, "the command was refused"
    return load(folder).state_dict()


def assert_same_models(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second), atol=2e-5, rtol=1e-4)


def draw_pairs(shop, base, kind):
    """The adapter with another of its kind, and with one of another kind that fits its base."""
    draws = random.Random(f"{base} {kind}")
    other = draws.choice([own for on, own in CASES if on == base and own != kind] or ["lora"])
    return [(own, shop.adapter(base, kind), shop.adapter(base, own, 2)) for own in (kind, other)]


@every_case
def test_merging_in_turn_equals_merging_at_once(shop, base, kind):
    for other, first, second in draw_pairs(shop, base, kind):
        at_once = shop.merge(shop.base(base), first, second)
        in_turn = shop.merge(shop.merge(shop.base(base), first), second)
        assert (at_once and in_turn) or not {kind, other} <= set(ADDITIVE)
        assert at_once or not in_turn or "added tokens" in (kind, other)
        if at_once and in_turn:
            assert_same_models(in_turn, at_once)


@every_case
def test_taking_out_gives_the_base(shop, base, kind):
    model, adapter = shop.base(base), shop.adapter(base, kind)
    restored = shop.merge(shop.merge(model, adapter), (adapter, -1))
    assert bool(restored) == (kind in ADDITIVE)
    if restored:
        assert_same_models(restored, model)


@every_case
def test_weight_blends_the_base_with_the_full_merge(shop, base, kind):
    model, adapter = shop.base(base), shop.adapter(base, kind)
    weight = random.Random(f"{base} {kind}").choice([-0.5, 0.25, 1.5])
    blend = shop.merge(model, (adapter, weight))
    assert bool(blend) == (kind != "added tokens")
    if blend:
        before, after = weights_of(model), weights_of(shop.merge(model, adapter))
        expected = {name: torch.lerp(before[name], after[name], weight) for name in before}
        torch.testing.assert_close(weights_of(blend), expected, atol=2e-5, rtol=1e-4)


@every_case
def test_combining_and_merging_equals_merging_the_inputs(shop, base, kind):
    for (other, first, second), weight in zip(draw_pairs(shop, base, kind), (-0.5, 1.0), strict=True):
        inputs = [first, (second, weight)]
        combined = shop.write("combine", inputs, **({"rank": 16} if {kind, other} & {"loha", "lokr"} else {}))
        assert combined or kind not in ADDITIVE or other != kind or kind == "vera"
        if combined and (at_once := shop.merge(shop.base(base), *inputs)):
            assert_same_models(shop.merge(shop.base(base), combined), at_once)


@every_case
def test_converting_there_and_back_changes_nothing(shop, base, kind):
    model, adapter = shop.base(base), shop.adapter(base, kind)
    ways = [{"to": "mlx"}, {"to": "gguf"}, {"fold_scale": True}, {"experts": "per-expert"}]
    converted = list(filter(None, (shop.write("remap_keys", adapter, base=model, **way) for way in ways)))
    assert len(converted) == 3 or kind != "lora"
    expected = converted and shop.merge(model, adapter)
    for there in converted:
        back = shop.write("remap_keys", next(there.glob("*.gguf"), there), base=model, to="peft")
        assert_same_models(shop.merge(model, back), expected)


_READING = {
    "alpha": 1.0,
    "scale": "*=2",
    "include": "*q_proj*",
    "layers": "0",
    "family": "wan",
    "component": "unet",
    "adapter_name": "other",
    "checkpoint": "last",
    "dtype": "bfloat16",
}
FLAGS = {
    "merge": _READING | {"max_shard_size": "9KB", "labels": "a,b", "as_quantized": "nf4"},
    "combine": _READING | {"rank": 1, "to": "mlx"},
    "remap_keys": _READING | {"max_shard_size": "1KB", "experts": "fused"},
}


@pytest.mark.parametrize("kind", ["lora", "dora", "ia3", "saved head", "model"])
@pytest.mark.parametrize("command", FLAGS)
def test_flag_changes_the_result_or_is_refused(shop, command, kind):
    def describe(**flags):
        source = shop.base("untied") if kind == "model" else shop.adapter("untied", kind)
        if command == "merge":
            flags["base"] = shop.base("untied")
        elif command == "combine":
            source, flags["method"] = [source, source], "mean"
        output = shop.write(command, source, **flags)
        files = output and [*output.glob("*.safetensors"), *output.glob("*config.json")]
        return files and {file.name: file.read_bytes() for file in files}

    plain = describe()
    assert not [
        flag for flag, value in FLAGS[command].items() if plain and describe(**{flag: value}) == plain
    ]


@pytest.mark.parametrize("glob", ["*", "*q_proj*"])
def test_receipt_counts_scales(shop, glob):
    adapter = shop.adapter("untied", "lora")
    once = shop.merge(shop.merge(shop.base("untied"), adapter, scale=f"{glob}=2"), (adapter, -1))
    with pytest.raises(adapterctl.InputError, match="at weight 1, which would become 2"):
        adapterctl.merge(adapter, base=once, output=shop.folder / "twice")


def test_receipt_counts_selections(shop):
    model, adapter = shop.base("untied"), shop.adapter("untied", "lora")
    half = shop.merge(model, adapter, layers="0")
    assert not shop.merge(half, adapter)
    assert_same_models(shop.merge(half, adapter, layers="1"), shop.merge(model, adapter))


def test_quantized_model_is_not_cast(shop):
    packed = shop.merge(
        shop.base("untied"), shop.adapter("untied", "lora"), quantize="nf4", allow="update-lost"
    )
    with pytest.raises(adapterctl.UsageError, match="would cast its scales"):
        adapterctl.remap_keys(packed, dtype="bfloat16", output=shop.folder / "cast")


def test_weight_on_a_saved_head_needs_the_base(shop):
    inputs = [shop.adapter("untied", "lora"), (shop.adapter("untied", "saved head"), -1)]
    with pytest.raises(adapterctl.InputError) as caught:
        adapterctl.combine(inputs, output=shop.folder / "combined")
    assert caught.value.code == "not-weighted"


def test_second_stage_may_train_the_head_again(shop):
    first = shop.merge(shop.base("untied"), shop.adapter("untied", "saved head"))
    second = trained(load(first), KINDS["saved head"](), seed=3)
    second.save_pretrained(shop.folder / "second")
    expected = second.merge_and_unload().state_dict()
    torch.testing.assert_close(weights_of(shop.merge(first, shop.folder / "second")), expected)


def test_frozen_table_of_another_model_stops_a_merge(shop):
    other = load(shop.base("untied"))
    disturb([other.model.embed_tokens.weight])
    other.save_pretrained(shop.folder / "other")
    with pytest.raises(adapterctl.InputError) as caught:
        adapterctl.merge(
            shop.adapter("untied", "embedding"), base=shop.folder / "other", output=shop.folder / "x"
        )
    assert caught.value.code == "embedding-replaced"
