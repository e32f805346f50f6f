"""Adapters as Tinker, unsloth and mistral-finetune save them. transformers computes what they should give."""

import copy
import json

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file
from transformers.core_model_loading import PermuteForRope

import adapterctl
from tests.support.files import P, Q, factors, random, read_json, read_tensors, write_adapter, write_base
from tests.support.models import assert_same_logits, load, lora, tiny_model, trained
from tests.support.peft_loading import load_strictly
from tests.sweep import tiny

SCALE = 2  # That of `write_adapter`.


def product(tensors, module):
    return SCALE * tensors[f"{P}{module}.lora_B.weight"] @ tensors[f"{P}{module}.lora_A.weight"]


def merged_weights(model, tensors, folder):
    model.save_pretrained(folder / "base")
    adapter = write_adapter(folder / "adapter", tensors, target_modules="all-linear")
    assert adapterctl.check(adapter, base=folder / "base").ok
    adapterctl.merge(adapter, base=folder / "base", output=folder / "out")
    return load(folder / "out").state_dict()


def test_tinkers_unembedding_updates_the_head_of_a_tied_model_alone(tmp_path):
    model, tensors = tiny_model("qwen3", tie_word_embeddings=True), factors("model.unembed_tokens", 48, 16)
    expected = model.state_dict()
    expected["lm_head.weight"] = expected["lm_head.weight"] + product(tensors, "model.unembed_tokens")
    torch.testing.assert_close(merged_weights(model, tensors, tmp_path), expected)
    adapterctl.remap_keys(tmp_path / "adapter", base=tmp_path / "base", output=tmp_path / "peft")
    assert_same_logits(load_strictly(model, tmp_path / "peft"), load(tmp_path / "out"))


def test_tinkers_three_projections_are_stacked_by_rows(tmp_path):
    model = tiny.tiny_model("qwen3_5")
    name, expected = (
        "model.language_model.layers.0.linear_attn.in_proj_qkv.weight",
        copy.deepcopy(model.state_dict()),
    )
    rows, columns = expected[name].shape
    heights = {"q": rows // 4, "k": rows // 4, "v": rows // 2}
    modules = {f"model.layers.0.linear_attn.in_proj_{part}": height for part, height in heights.items()}
    tensors = {}
    for seed, (module, height) in enumerate(modules.items()):
        tensors |= factors(module, height, columns, seed=10 * seed)
    expected[name] += torch.cat([product(tensors, module) for module in modules])
    torch.testing.assert_close(merged_weights(model, tensors, tmp_path), expected)


def test_tinkers_stacks_of_experts_may_share_a_factor(tmp_path):
    model, owner = tiny.tiny_model("qwen3_moe"), "model.layers.1.mlp.experts"
    shapes = {"w1": ((1, 2, 32), (4, 24, 2)), "w3": ((1, 2, 32), (4, 24, 2)), "w2": ((4, 2, 24), (1, 32, 2))}
    tensors = {
        f"{P}{owner}.{layer}.lora_{role}.weight": random(*shape, seed=ord(layer[1])) / 4
        for layer, pair in shapes.items()
        for role, shape in zip("AB", pair, strict=True)
    }
    expected = copy.deepcopy(model.state_dict())
    expected[f"{owner}.gate_up_proj"] += torch.cat(
        [product(tensors, f"{owner}.{w}") for w in ("w1", "w3")], 1
    )
    expected[f"{owner}.down_proj"] += product(tensors, f"{owner}.w2")
    torch.testing.assert_close(merged_weights(model, tensors, tmp_path), expected)


def test_unsloths_listed_experts_go_transposed_into_their_slices(tmp_path):
    model, owner = tiny.tiny_model("gpt_oss"), "model.layers.0.mlp.experts"
    expected, tensors = copy.deepcopy(model.state_dict()), {}
    for fused in ("gate_up_proj", "down_proj"):
        for index in (0, 3):
            weight, module = expected[f"{owner}.{fused}"][index], f"{owner}.{fused}s.{index}"
            tensors |= factors(module, *weight.T.shape, seed=index)
            weight += product(tensors, module).T
    torch.testing.assert_close(merged_weights(model, tensors, tmp_path), expected)


_NATIVE = {
    "base_model.model.": "",
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "self_attn": "attention",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    **{f"{part}_proj": f"w{part}" for part in "qkvo"},
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def save_natively(tensors, path):
    """transformers' own permutation, reversed, gives the rows the order of Mistral's code."""
    native = {}
    for name, tensor in tensors.items():
        heads = 4 if "q_proj" in name else 2 if "k_proj" in name else None
        if heads and "lora_A" not in name:
            tensor = PermuteForRope(inverse=True)._permute_for_rope(
                tensor, tf.PreTrainedConfig(num_attention_heads=heads)
            )
        for old, new in _NATIVE.items():
            name = name.replace(old, new)
        native[name] = tensor.contiguous()
    path.parent.mkdir()
    save_file(native, path)
    params = {"n_heads": 4, "n_kv_heads": 2} | (
        {"lora": {"rank": 2, "scaling": 3.0}} if "lora" in path.name else {}
    )
    (path.parent / "params.json").write_text(json.dumps(params))
    return path


@pytest.fixture
def mistral(tmp_path):
    model = tiny_model(model_class=tf.MistralForCausalLM, head_dim=8)
    wrapped = trained(model, lora())
    wrapped.save_pretrained(tmp_path / "peft")
    save_natively(read_tensors(tmp_path / "peft"), tmp_path / "run/lora.safetensors")
    return model, wrapped


def test_mistral_finetune_converts_with_its_rows_reordered(mistral, tmp_path):
    model, wrapped = mistral
    adapterctl.remap_keys(tmp_path / "run", to="peft", output=tmp_path / "out")
    assert_same_logits(load_strictly(model, tmp_path / "out"), wrapped)


@pytest.mark.parametrize("adapter", ["run/lora.safetensors", "peft"])
@pytest.mark.parametrize("base", ["base", "base/consolidated.safetensors"])
def test_merge_keeps_mistrals_own_layout(adapter, base, mistral, tmp_path):
    model, wrapped = mistral
    save_natively(model.state_dict(), tmp_path / "base/consolidated.safetensors")
    report = adapterctl.merge(tmp_path / adapter, base=tmp_path / base, output=tmp_path / "out")
    expected = save_natively(
        wrapped.merge_and_unload().state_dict(), tmp_path / "right/consolidated.safetensors"
    )
    torch.testing.assert_close(
        read_tensors(tmp_path / "out/consolidated.safetensors"), read_tensors(expected)
    )
    assert read_json(tmp_path / "out/params.json") == read_json(tmp_path / "base/params.json")
    assert not report.warnings


def strange_pairs(a="w_in", b="w_out"):
    modules = [f"model.layers.0.self_attn.{name}_proj" for name in "qo"]
    shapes = {a: (2, 8), b: (8, 2)}
    return {
        f"{m}.{role}": random(*shape, seed=len(m + role)) for m in modules for role, shape in shapes.items()
    }


UNPLACED = {
    "names": strange_pairs(),
    "with-a-head": strange_pairs() | {"score.weight": random(3, 5)},
    "stacked-in-a": {f"{P}{Q}.lora_A.weight": random(4, 8), f"{P}{Q}.lora_B.weight": random(8, 2)},
    "blocks": {"blocks.q.down": random(3, 2, 8), "blocks.q.up": random(3, 8, 2)},
    "mlx-stack": {
        "model.layers.0.bank.lora_a": random(3, 2, 8),
        "model.layers.0.bank.lora_b": random(3, 8, 2),
    },
}


@pytest.mark.parametrize("case", UNPLACED)
def test_pairs_without_a_place_are_an_adapter_of_an_unknown_layout(case, tmp_path, cli):
    save_file(UNPLACED[case], file := tmp_path / "tuned.safetensors")
    base, out = write_base(tmp_path / "base"), tmp_path / "out"
    for command, *flags in (
        ["inspect"],
        ["check"],
        ["extract", "-o", out],
        ["merge", "--base", base, "-o", out],
    ):
        done = cli(command, file, "--alpha", "4", *flags)
        said = " ".join((done.out + done.err).split())
        assert "adapter of an unknown layout" in said and "plain model" not in said and "pieces" not in said
        assert (done.status or command == "inspect") and not out.exists()


def test_renaming_gives_unknown_pairs_their_place(tmp_path, cli):
    save_file(tensors := strange_pairs(), file := tmp_path / "tuned.safetensors")
    rules = ["--rename", "w_in=lora_A.weight", "--rename", "w_out=lora_B.weight"]
    done = cli("remap-keys", file, *rules, "--to", "peft", "--alpha", "4", "-o", tmp_path / "out")
    assert done.status == 0, done.err
    assert torch.equal(read_tensors(tmp_path / "out")[f"{P}{Q}.lora_A.weight"], tensors[f"{Q}.w_in"])


def test_a_model_of_narrow_and_wide_layers_is_no_adapter(tmp_path):
    layers = [torch.nn.Linear(*sizes) for sizes in ((8, 32), (32, 8))]
    save_file(torch.nn.Sequential(*layers).state_dict(), tmp_path / "model.safetensors")
    assert adapterctl.inspect(tmp_path).content == "model"


LIT = "transformer.h.0.attn.qkv"
LIT_FILES = {
    "hyperparameters.yaml": "lora_alpha: 6\nlora_query: true\nlora_key: false\nlora_value: true\n",
    "model_config.yaml": "n_head: 2\nn_query_groups: 1\nhead_size: 4\n",
    "config.json": '{"model_type": "llama"}',
}


def write_litgpt(folder, changes=None, module=LIT, inputs=8):
    folder.mkdir()
    tensors = {f"{module}.lora_A": random(4, inputs), f"{module}.lora_B": random(12, 2, seed=1)}
    torch.save({"model": tensors}, folder / "lit_model.pth.lora")
    torch.save({"transformer.wte.weight": random(16, 8)}, folder / "lit_model.pth")
    for name, text in (LIT_FILES | (changes or {})).items():
        if text:
            (folder / name).write_text(text)
    return tensors.values()


def test_litgpts_stacked_factors_are_split(tmp_path):
    a, b = write_litgpt(tmp_path / "final")
    adapterctl.remap_keys(tmp_path / "final", output=tmp_path / "out")
    written, stem = read_tensors(tmp_path / "out"), f"{P}model.layers.0.self_attn"
    expected = {
        "q_proj.lora_A": a[:2],
        "q_proj.lora_B": b[:8],
        "v_proj.lora_A": a[2:],
        "v_proj.lora_B": b[8:],
    }
    torch.testing.assert_close(written, {f"{stem}.{name}.weight": t for name, t in expected.items()})
    assert read_json(tmp_path / "out/adapter_config.json")["lora_alpha"] == 6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"changes": {"hyperparameters.yaml": None}}, "without the run's hyperparameters.yaml"),
        ({"changes": {"hyperparameters.yaml": "lora_query: true\nlora_value: true"}}, "states no alpha"),
        ({"changes": {"hyperparameters.yaml": "a: ["}}, "not valid YAML"),
        ({"changes": {"model_config.yaml": None}}, "without the run's model_config.yaml"),
        ({"changes": {"config.json": None}}, "name the model with --base"),
        ({"changes": {"config.json": '{"model_type": "falcon"}'}}, "falcon is not known"),
        ({"module": "transformer.h.0.attn.attn"}, "before 0.5.5"),
        ({"inputs": 6}, "before 0.5.13"),
    ],
)
def test_what_litgpts_files_leave_open_is_refused(arguments, cause, tmp_path, cli):
    write_litgpt(tmp_path / "final", **arguments)
    done = cli("remap-keys", tmp_path / "final", "-o", tmp_path / "out")
    assert done.status == 1 and cause in " ".join(done.err.split())


def test_ms_swifts_run_is_found_and_its_prompt_is_carried_without_paths(tmp_path, cli):
    prompt = {"system": "You are terse.", "template": "qwen"}
    (tmp_path / "output/v0-20260101-090000").mkdir(parents=True)  # A launch that saved nothing.
    step = write_adapter(tmp_path / "output/v1-20260101-100000/checkpoint-5")
    (step / "args.json").write_text(json.dumps(prompt | {"model": "/home/alice/m", "dataset": ["/d.jsonl"]}))
    base = write_base(tmp_path / "base")
    for command, flags in (("merge", ["--base", base]), ("resize", ["--rank", "1"])):
        done = cli(command, tmp_path / "output", "--checkpoint", "last", *flags, "-o", tmp_path / command)
        assert done.status == 0, done.err
        assert read_json(tmp_path / command / "args.json") == prompt
    assert cli("check", tmp_path / "output").status == 0
    write_adapter(tmp_path / "output/v2-20260101-110000/checkpoint-5")
    assert "holds 2 runs" in cli("inspect", tmp_path / "output").err
