import copy

import peft
import pytest
import torch
import transformers as tf
from peft.utils import merge_utils
from safetensors.torch import save_file

import adapterctl
from tests.support.docs import run_examples
from tests.support.files import UP, P, Q, factors, random, read_json, read_tensors, snapshot, write_adapter
from tests.support.models import ARCHITECTURES, assert_same_logits, lora, tiny_model, trained
from tests.support.peft_loading import load_strictly

FIRST = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "up_proj"], "use_rslora": True}
SECOND = {"r": 3, "target_modules": ["up_proj", "embed_tokens", "v_proj"], "alpha_pattern": {"v_proj": 1}}


def save_all(folder, base, *configs):
    for index, config in enumerate(configs):
        model = trained(base, lora(**config) if isinstance(config, dict) else config, seed=index + 1)
        model.save_pretrained(folder / str(index), save_embedding_layers=False)
    return [folder / str(index) for index in range(len(configs))]


def updates(base, adapter):
    """What peft's own merge adds to each tensor."""
    merged = peft.PeftModel.from_pretrained(copy.deepcopy(base), adapter).merge_and_unload().state_dict()
    return {name: merged[name] - tensor for name, tensor in base.state_dict().items()}


def assert_sum(base, paths, weights, output):
    parts = [updates(base, path) for path in paths]
    expected = {
        name: sum(w * part[name] for w, part in zip(weights, parts, strict=True)) for name in parts[0]
    }
    assert any(tensor.any() for tensor in expected.values())
    torch.testing.assert_close(updates(base, output), expected, atol=2e-6, rtol=1e-5)


def assert_best(report, exact, found, rank):
    for module in report.modules:
        matrix = exact[f"{module.module}.weight"].flatten(1)
        least = torch.linalg.svdvals(matrix)[rank:].norm() / matrix.norm()
        error = (found[f"{module.module}.weight"].flatten(1) - matrix).norm() / matrix.norm()
        assert module.rank <= rank
        assert (module.error, float(error)) == pytest.approx((float(least),) * 2, abs=1e-4)


@pytest.mark.parametrize("weights", [(1, 1), (1, 0), (1, -1), (-0.3, 2.5)])
def test_the_sum_is_exact_for_mixed_ranks_scales_and_targets(weights, tmp_path):
    base = tiny_model()
    paths = save_all(tmp_path, base, FIRST, SECOND)
    report = adapterctl.combine(list(zip(paths, weights, strict=True)), output=tmp_path / "out")
    assert_sum(base, paths, weights, tmp_path / "out")
    assert report.error == 0 and {m.rank for m in report.modules} == ({2, 3, 5} if weights[1] else {2})
    config = read_json(tmp_path / "out/adapter_config.json")
    # One scale for all modules, so loaders that ignore the patterns are right too.
    assert (config["lora_alpha"], config["alpha_pattern"]) == (config["r"], config["rank_pattern"])


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
        ("vit", {"target_modules": ["projection"]}),
        ("qwen2", {"target_modules": ["k_proj"], "lora_bias": True}),
    ],
)
def test_layer_kinds(architecture, settings, tmp_path):
    base = tiny_model(architecture)
    paths = save_all(tmp_path, base, settings, settings | {"r": 3})
    adapterctl.combine([paths[0], (paths[1], -2)], output=tmp_path / "out")
    assert_sum(base, paths, (1, -2), tmp_path / "out")
    adapterctl.resize(tmp_path / "out", keep=1, output=tmp_path / "again")
    assert_sum(base, paths, (1, -2), tmp_path / "again")


def test_experts(tmp_path):
    sizes = ARCHITECTURES["qwen3"][1] | {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 6,
    }
    base = tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(**sizes))
    settings = {
        "target_modules": ["q_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    paths = save_all(tmp_path, base, settings, settings | {"r": 1})
    adapterctl.combine([paths[0], (paths[1], -2)], output=tmp_path / "out")
    assert_sum(base, paths, (1, -2), tmp_path / "out")
    report = adapterctl.resize(tmp_path / "out", rank=1, output=tmp_path / "small")
    name = "model.layers.0.mlp.experts.down_proj"
    exact, found = (updates(base, tmp_path / folder)[name] for folder in ("out", "small"))
    assert float((found - exact).norm() / torch.linalg.svdvals(exact)[:, 1:].norm()) == pytest.approx(
        1, rel=1e-4
    )
    assert {module.rank for module in report.modules} == {1}


def test_a_lower_rank_is_the_best_one_and_its_error_is_reported(tmp_path):
    base = tiny_model()
    paths = save_all(tmp_path, base, FIRST, SECOND)
    adapterctl.combine(paths, output=tmp_path / "exact")
    exact = updates(base, tmp_path / "exact")
    report = adapterctl.combine(paths, rank=2, output=tmp_path / "out")
    assert_best(report, exact, updates(base, tmp_path / "out"), 2)
    report = adapterctl.resize(tmp_path / "exact", rank=1, output=tmp_path / "one")
    assert_best(report, exact, updates(base, tmp_path / "one"), 1)
    report = adapterctl.resize(tmp_path / "exact", keep=0.8, output=tmp_path / "most")
    for module in report.modules:
        squares = torch.linalg.svdvals(exact[f"{module.module}.weight"]) ** 2
        assert squares[: module.rank - 1].sum() < 0.8 * squares.sum() <= squares[: module.rank].sum()


@pytest.mark.parametrize("density", [0.2, 0.75, 1])
def test_ties_equals_pefts_on_the_updates(density, tmp_path):
    base, weights = tiny_model(), (1, 0.5, 2)
    paths = save_all(tmp_path, base, {}, {"r": 3}, {"r": 1})
    adapterctl.combine(
        list(zip(paths, weights, strict=True)),
        method="ties",
        density=density,
        keep=1,
        output=tmp_path / "out",
    )
    parts, found = [updates(base, path) for path in paths], updates(base, tmp_path / "out")
    for name in (f"{Q}.weight", f"{UP}.weight"):
        expected = merge_utils.ties([part[name] for part in parts], torch.tensor(weights), density)
        torch.testing.assert_close(found[name], expected, atol=1e-5, rtol=0)


def test_dare_drops_and_rescales_entries_by_its_seed(tmp_path):
    base = tiny_model(hidden_size=64)
    (path,) = save_all(tmp_path, base, {"target_modules": ["q_proj"]})

    def dared(seed, jobs):
        adapterctl.combine(
            [(path, -2)],
            method="dare",
            density=0.25,
            seed=seed,
            keep=1,
            jobs=jobs,
            output=tmp_path / "out",
            force=True,
        )
        return snapshot(tmp_path / "out")

    assert dared(1, 1) != dared(2, 1) == dared(2, 2)
    whole, found = updates(base, path), updates(base, tmp_path / "out")
    masks = [found[name].abs() > 1e-5 for name in found if "q_proj" in name]
    assert not torch.equal(*masks) and masks[0].float().mean() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(found[f"{Q}.weight"], whole[f"{Q}.weight"] * masks[0] * -8, atol=2e-5, rtol=0)


@pytest.mark.parametrize("config", [peft.LoHaConfig, peft.LoKrConfig])
def test_other_additive_kinds_need_a_size(config, tmp_path):
    base = tiny_model()
    paths = save_all(tmp_path, base, config(r=2, alpha=3, target_modules=["up_proj"]), FIRST)
    with pytest.raises(adapterctl.UnsupportedError, match="--rank or --keep"):
        adapterctl.combine(paths, output=tmp_path / "out")
    adapterctl.combine(paths, keep=1, output=tmp_path / "out")
    assert_sum(base, paths, (1, 1), tmp_path / "out")
    report = adapterctl.resize(paths[0], rank=2, output=tmp_path / "small")
    assert_best(report, updates(base, paths[0]), updates(base, tmp_path / "small"), 2)


@pytest.mark.parametrize(
    "extras",
    [{"use_dora": True}, {"modules_to_save": ["lm_head"], "bias": "all"}, {"trainable_token_indices": [3]}],
)
def test_resize_keeps_all_else(extras, tmp_path):
    base = tiny_model("qwen2")
    model = trained(base, lora(r=4, use_rslora=True, **extras))
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            parameter.data[2:] = parameter.data[:2]
    model.save_pretrained(tmp_path / "in")
    assert adapterctl.resize(tmp_path / "in", rank=2, output=tmp_path / "out").error < 1e-6
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "out"), model)


def test_tensors_saved_whole_pass_through(tmp_path):
    base = tiny_model()
    paths = save_all(
        tmp_path, base, FIRST | {"modules_to_save": ["lm_head"]}, SECOND | {"modules_to_save": ["model.norm"]}
    )
    assert adapterctl.combine(paths, output=tmp_path / "out").saved_whole == [
        "lm_head.weight",
        "model.norm.weight",
    ]
    assert_sum(base, paths, (1, 1), tmp_path / "out")


def test_diffusion_dialects_meet_under_one_name(tmp_path):
    module = "down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q"
    flat = "lora_unet_" + module.replace(".", "_")
    down, up, a, b = random(2, 8), random(6, 2), random(3, 8), random(6, 3)
    kohya = {
        f"{flat}.lora_down.weight": down,
        f"{flat}.lora_up.weight": up,
        f"{flat}.alpha": torch.tensor(1.0),
    }
    save_file(kohya, tmp_path / "a.safetensors")
    save_file(
        {f"unet.{module}.lora_A.weight": a, f"unet.{module}.lora_B.weight": b}, tmp_path / "b.safetensors"
    )
    inputs = [tmp_path / "a.safetensors", (tmp_path / "b.safetensors", -1)]
    assert adapterctl.combine(inputs, output=tmp_path / "c.safetensors").dialect == "kohya"
    adapterctl.resize(tmp_path / "c.safetensors", keep=1, output=tmp_path / "d.safetensors")
    for name in "cd":
        out = read_tensors(tmp_path / f"{name}.safetensors")
        product = (
            out[f"{flat}.lora_up.weight"] @ out[f"{flat}.lora_down.weight"] * out.get(f"{flat}.alpha", 5) / 5
        )
        torch.testing.assert_close(product, up @ down / 2 - b @ a)


def test_comfyuis_differences_are_summed(tmp_path):
    layer, norm = "diffusion_model.blocks.0.attn.q", "diffusion_model.blocks.0.norm"
    files = [
        {
            f"{layer}.lora_down.weight": random(2, 8, seed=seed),
            f"{layer}.lora_up.weight": random(6, 2, seed=seed),
            f"{layer}.diff_b": random(6, seed=seed),
            f"{norm}.diff": random(8, seed=seed),
        }
        for seed in (1, 2)
    ]
    for index, tensors in enumerate(files):
        save_file(tensors, tmp_path / f"{index}.safetensors")
    adapterctl.combine([tmp_path / "0.safetensors", (tmp_path / "1.safetensors", 3)], output=tmp_path / "out")
    out = read_tensors(tmp_path / "out")
    for name in (f"{layer}.diff_b", f"{norm}.diff"):
        torch.testing.assert_close(out[name], files[0][name] + 3 * files[1][name])


@pytest.mark.parametrize(
    ("tensors", "config", "code"),
    [
        (factors() | {f"{P}{Q}.lora_magnitude_vector": random(8)}, {"use_dora": True}, "not-additive"),
        ({f"{P}{Q}.ia3_l": random(8, 1)}, {"peft_type": "IA3"}, "not-additive"),
        (factors(), {"init_lora_weights": "pissa"}, "residual-base"),
        (factors(outputs=6), {}, "shape-mismatch"),
        (factors(Q.replace("model.", "model.language_model.")), {}, "different-naming"),
        (
            factors() | {f"{P}lm_head.weight": random(16, 8, seed=1)},
            {"modules_to_save": ["lm_head"]},
            "conflicting-tensors",
        ),
        (factors("lm_head", 16), {}, "conflicting-tensors"),
        (factors() | {f"{P}{Q}.lora_A.weight": torch.full((2, 8), torch.nan)}, {}, "not-finite"),
    ],
)
def test_what_cannot_be_combined_is_refused(tensors, config, code, tmp_path, cli):
    first = write_adapter(
        tmp_path / "a", factors() | {f"{P}lm_head.weight": random(16, 8)}, modules_to_save=["lm_head"]
    )
    done = cli(
        "combine", first, write_adapter(tmp_path / "b", tensors, **config), "-o", tmp_path / "out", "--json"
    )
    assert (done.status, done.json["error"]["code"]) == (1, code)
    assert not (tmp_path / "out").exists()


def test_updates_that_cancel_are_pointed_out(tmp_path, cli):
    path = write_adapter(tmp_path / "a")
    for flags in ([], ["--keep", 0.9], ["--method", "ties"]):
        done = cli("combine", path, f"{path}:-1", *flags, "-o", tmp_path / "out", "-f")
        assert done.status == 0 and ("cancel out" in done.err) == ("ties" not in flags)
    assert cli("combine", f"{path}:0", "-o", tmp_path / "none").status == 1


@pytest.mark.parametrize(
    "line",
    [
        "resize",
        "resize --rank 0",
        "combine --density 0.5",
        "combine --method dare --density 0",
        "combine --seed 1",
    ],
)
def test_bad_usage(line, tmp_path, cli):
    assert cli(*line.split(), write_adapter(tmp_path / "a"), "-o", tmp_path / "out").status == 2


def test_the_manuals_examples(tmp_path):
    for seed, name in enumerate(("style", "facts", "toxic")):
        write_adapter(tmp_path / name, factors(seed=seed))
    assert run_examples("docs/combine.md", tmp_path) == 8


@pytest.mark.parametrize("method", [peft.LoHaConfig, peft.LoKrConfig])
@pytest.mark.parametrize("kernel", [1, 3])
def test_a_flattened_convolution_loads_after_the_advised_step(tmp_path, method, kernel):
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 6, kernel))
    save_file(model.state_dict(), tmp_path / "base.safetensors")
    wrapped = trained(model, method(r=2, alpha=3, target_modules=["0"]))
    wrapped.save_pretrained(tmp_path / "a")
    with pytest.raises(adapterctl.InputError, match="may adapt convolutions"):
        adapterctl.resize(tmp_path / "a", rank=6, output=tmp_path / "b")
    adapterctl.resize(tmp_path / "a", rank=6, output=tmp_path / "b", allow="kernels-unknown")
    adapterctl.remap_keys(tmp_path / "b", base=tmp_path / "base.safetensors", output=tmp_path / "c")
    image = torch.randn(1, 4, 5, 5)
    torch.testing.assert_close(load_strictly(model, tmp_path / "c")(image), wrapped(image))
