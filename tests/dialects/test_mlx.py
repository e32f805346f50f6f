"""MLX adapters, against peft and, under `interop`, mlx-lm."""

import copy
import json

import peft
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import adapterctl
from tests.support.files import P, Q, factors, random, read_json, read_tensors, write_adapter, write_base
from tests.support.models import (
    _DECODER,
    assert_same_logits,
    disturb,
    load,
    logits,
    lora,
    save_pair,
    tiny_model,
)
from tests.support.peft_loading import load_strictly
from tests.support.runtimes import mlx_logits, mlx_python

TOKENS = torch.arange(3, 15).reshape(2, 6)
UNPROVEN = ["unsupported-architecture"]
CONFIGS = {
    "uneven": lora(use_rslora=True, rank_pattern={"k_proj": 3}, alpha_pattern={"up_proj": 2.5}),
    "dora": lora(target_modules=["q_proj", "down_proj"], use_dora=True, layers_to_transform=[0]),
    "last-layer": lora(target_modules=["v_proj"], layers_to_transform=[1]),
    "embedding": lora(target_modules=["embed_tokens", "lm_head", "o_proj"]),
}
MIXTURES = {
    "qwen3_moe": (tf.Qwen3MoeForCausalLM, {"num_experts": 3, "moe_intermediate_size": 12, "head_dim": 8}),
    "mixtral": (tf.MixtralForCausalLM, {"num_local_experts": 3}),
}
_TRAIN = """
import json, sys
import mlx.core as mx
from pathlib import Path
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model
model, folder = load_model(Path(sys.argv[1]))[0], Path(sys.argv[2])
config = json.loads((folder / "adapter_config.json").read_text())
model.freeze()
is_dora = config["fine_tune_type"] == "dora"
linear_to_lora_layers(model, config["num_layers"], config["lora_parameters"], is_dora)
mx.random.seed(0)
tensors = {k: v + mx.random.normal(v.shape) / 50 for k, v in tree_flatten(model.trainable_parameters())}
mx.save_safetensors(str(folder / "adapters.safetensors"), tensors)
"""


def write_mlx(folder, tensors=None, **config):
    folder.mkdir(exist_ok=True)
    tensors = tensors or {f"{Q}.lora_a": random(8, 2), f"{Q}.lora_b": random(2, 8, seed=1)}
    save_file(tensors, folder / "adapters.safetensors")
    defaults = {"num_layers": 1, "lora_parameters": {"rank": 2, "scale": 20.0, "dropout": 0.0}}
    (folder / "adapter_config.json").write_text(json.dumps(defaults | config))
    return folder


def save_mixture(family, folder):
    model_class, settings = MIXTURES[family]
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**_DECODER, **settings, num_experts_per_tok=2)).eval()
    disturb(model.parameters(), 0.05)
    config = lora(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    return model, *save_pair(folder, model, config)


def test_factors_are_transposed_and_scale_becomes_alpha_over_rank(tmp_path):
    source = write_mlx(tmp_path / "in")
    assert adapterctl.inspect(source).dialect == "mlx"
    with pytest.raises(adapterctl.InputError, match="family is not known"):
        adapterctl.remap_keys(source, output=tmp_path / "out")
    adapterctl.remap_keys(source, allow=UNPROVEN, output=tmp_path / "out")
    expected = {f"{P}{Q}.lora_A.weight": random(8, 2).T, f"{P}{Q}.lora_B.weight": random(2, 8, seed=1).T}
    torch.testing.assert_close(read_tensors(tmp_path / "out"), expected)
    config = read_json(tmp_path / "out/adapter_config.json")
    assert (config["r"], config["lora_alpha"]) == (2, 40)


@pytest.mark.parametrize("case", CONFIGS)
def test_there_and_back_and_merged_give_pefts_logits(case, tmp_path):
    model = tiny_model()
    base, adapter, wrapped = save_pair(tmp_path, model, copy.deepcopy(CONFIGS[case]))
    adapterctl.remap_keys(adapter, to="mlx", base=base, output=tmp_path / "mlx")
    assert read_json(tmp_path / "mlx/adapter_config.json")["num_layers"] == (1 if case == "last-layer" else 2)
    adapterctl.remap_keys(tmp_path / "mlx", base=base, output=tmp_path / "back")
    assert_same_logits(load_strictly(model, tmp_path / "back"), wrapped)
    adapterctl.merge(tmp_path / "mlx", base=base, output=tmp_path / "merged")
    assert_same_logits(load(tmp_path / "merged"), wrapped)


@pytest.mark.parametrize("family", MIXTURES)
def test_experts_are_stacked_and_come_back_fused(family, tmp_path):
    model, base, adapter, wrapped = save_mixture(family, tmp_path)
    adapterctl.remap_keys(adapter, to="mlx", base=base, output=tmp_path / "mlx")
    adapterctl.remap_keys(tmp_path / "mlx", base=base, output=tmp_path / "back")
    assert_same_logits(load_strictly(model, tmp_path / "back"), wrapped)


def test_a_full_fine_tune_merges_as_whole_tensors(tmp_path):
    source = write_mlx(tmp_path / "in", {f"{Q}.weight": random(8, 8)}, fine_tune_type="full")
    adapterctl.merge(source, base=write_base(tmp_path / "base", dtype=torch.float32), output=tmp_path / "out")
    assert torch.equal(read_tensors(tmp_path / "out")[f"{Q}.weight"], random(8, 8))


def save_tied(folder):
    """A tied base, an MLX LoRA on its embedding, and the model that mlx-lm makes of them."""
    model = tiny_model(tie_word_embeddings=True)
    model.save_pretrained(folder / "base")
    a, b = random(48, 2) / 20, random(2, 16) / 20
    parameters = {"rank": 2, "scale": 20.0, "dropout": 0.0, "keys": ["model.embed_tokens"]}
    tensors = {"model.embed_tokens.lora_a": a, "model.embed_tokens.lora_b": b}
    write_mlx(folder / "mlx", tensors, lora_parameters=parameters)
    expected = copy.deepcopy(model)
    expected.lm_head.weight.data += 20 * a @ b
    return model, expected


def test_lora_on_a_tied_embedding_changes_the_head_too(tmp_path):
    model, expected = save_tied(tmp_path)
    adapterctl.merge(tmp_path / "mlx", base=tmp_path / "base", output=tmp_path / "merged")
    assert_same_logits(load(tmp_path / "merged"), expected)
    assert read_json(tmp_path / "merged/config.json")["tie_word_embeddings"]
    adapterctl.remap_keys(tmp_path / "mlx", base=tmp_path / "base", output=tmp_path / "peft")
    assert_same_logits(load_strictly(model, tmp_path / "peft"), expected)
    with pytest.raises(adapterctl.UsageError, match="--base"):
        adapterctl.remap_keys(tmp_path / "mlx", output=tmp_path / "guess")
    with pytest.raises(adapterctl.UnsupportedError, match="to the head too"):
        adapterctl.resize(tmp_path / "mlx", rank=1, to="peft", output=tmp_path / "guess")


def test_a_full_fine_tune_of_a_tied_embedding_changes_the_head_too(tmp_path):
    _, expected = save_tied(tmp_path)
    tensors = {"model.embed_tokens.weight": expected.lm_head.weight.data}
    source = write_mlx(tmp_path / "full", tensors, fine_tune_type="full")
    adapterctl.merge(source, base=tmp_path / "base", output=tmp_path / "merged")
    assert_same_logits(load(tmp_path / "merged"), expected)


@pytest.mark.interop
def test_merge_onto_a_tied_base_gives_mlx_lms_logits(tmp_path):
    save_tied(tmp_path)
    adapterctl.merge(tmp_path / "mlx", base=tmp_path / "base", output=tmp_path / "merged")
    theirs = mlx_logits(tmp_path / "base", tmp_path / "mlx", TOKENS)
    torch.testing.assert_close(logits(load(tmp_path / "merged")), theirs, atol=1e-4, rtol=1e-4)


def test_a_file_without_its_config_needs_alpha(cli, tmp_path):
    (write_mlx(tmp_path / "in") / "adapter_config.json").unlink()
    arguments = ("remap-keys", tmp_path / "in", "-o", tmp_path / "out", "--allow", *UNPROVEN, "--json")
    assert cli(*arguments).json["error"]["code"] == "no-alpha"
    assert cli(*arguments, "--alpha", 40).status == 0
    assert adapterctl.inspect(tmp_path / "out").groups[0].scale == 20


def test_an_old_config_with_alpha_too_is_in_doubt(tmp_path):
    parameters = {"rank": "2", "alpha": 16, "scale": "10.0"}
    source = write_mlx(tmp_path / "in", lora_layers=1, lora_parameters=parameters)
    assert adapterctl.inspect(source).groups[0].scale == 10
    with pytest.raises(adapterctl.InputError, match="both scale and alpha"):
        adapterctl.remap_keys(source, allow=UNPROVEN, output=tmp_path / "out")


@pytest.mark.parametrize(
    ("extra", "fields", "reason"),
    [
        ({f"{P}score.weight": random(3, 8)}, {"modules_to_save": ["score"]}, "is a whole tensor"),
        ({f"{P}{Q}.lora_B.bias": random(8)}, {"lora_bias": True}, "has a lora_bias"),
    ],
)
def test_what_mlx_cannot_hold_is_refused(extra, fields, reason, tmp_path):
    source = write_adapter(tmp_path / "in", factors() | extra, **fields)
    with pytest.raises(adapterctl.UnsupportedError, match=reason):
        adapterctl.remap_keys(source, to="mlx", output=tmp_path / "out")


_VALUES = st.sampled_from([None, True, 0, 2, -1.5, 1e300, "2", "x", [], {}])
_SHAPES = st.lists(st.integers(0, 3), max_size=3)


@given(
    module=st.sampled_from([Q, "model.embed_tokens", "model.layers.0.mlp.switch_mlp.up_proj"]),
    shapes=st.dictionaries(st.sampled_from(["lora_b", "m", "x"]), _SHAPES),
    shape=_SHAPES,
    parameters=st.dictionaries(st.sampled_from(["rank", "scale", "alpha", "dropout"]), _VALUES) | _VALUES,
)
def test_no_input_gives_a_traceback(tmp_path_factory, module, shapes, shape, parameters):
    tensors = {f"{module}.{role}": torch.ones(size) for role, size in (shapes | {"lora_a": shape}).items()}
    folder = write_mlx(tmp_path_factory.getbasetemp() / "fuzzed-mlx", tensors, lora_parameters=parameters)
    try:
        report = adapterctl.remap_keys(folder, to="mlx", output=f"{folder}-out", dry_run=True)
    except adapterctl.AdapterctlError as error:
        assert error.hint
    else:
        assert report.inputs[0].tensors_written == len(tensors)


@pytest.mark.interop
@pytest.mark.parametrize("case", [*CONFIGS, "no-base", *MIXTURES])
def test_mlx_lm_gives_pefts_logits(case, tmp_path):
    if case in MIXTURES:
        _, base, adapter, wrapped = save_mixture(case, tmp_path)
        older_fields = {"num_experts": 3, "rope_theta": wrapped.config.rope_parameters["rope_theta"]}
        (base / "config.json").write_text(json.dumps(read_json(base / "config.json") | older_fields))
    else:
        config = copy.deepcopy(CONFIGS["dora" if case == "no-base" else case])
        base, adapter, wrapped = save_pair(tmp_path, tiny_model(), config)
    adapterctl.remap_keys(
        adapter,
        to="mlx",
        base=None if case == "no-base" else base,
        allow=UNPROVEN * (case == "no-base"),
        output=tmp_path / "mlx",
    )
    torch.testing.assert_close(
        mlx_logits(base, tmp_path / "mlx", TOKENS), logits(wrapped), atol=1e-4, rtol=1e-4
    )


@pytest.mark.interop
@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_peft_gives_mlx_lms_logits_with_an_adapter_that_mlx_lm_saved(kind, tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path / "base")
    source = write_mlx(tmp_path / "mlx", fine_tune_type=kind)
    mlx_python("-c", _TRAIN, tmp_path / "base", source)
    adapterctl.remap_keys(source, base=tmp_path / "base", output=tmp_path / "out")
    ours = logits(peft.PeftModel.from_pretrained(model, tmp_path / "out"))
    torch.testing.assert_close(ours, mlx_logits(tmp_path / "base", source, TOKENS), atol=1e-4, rtol=1e-4)
