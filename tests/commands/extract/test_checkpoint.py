import copy
import json
import os

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import adapterctl
from tests.support.faithful import assert_faithful
from tests.support.files import P, Q, factors, random, read_json, read_tensors, write_adapter, write_base
from tests.support.models import assert_same_logits, disturb, load, lora, tiny_model, trained

CONFIGS = {
    "plain": {},
    "dora": {"use_dora": True},
    "all biases": {"bias": "all", "target_modules": ["q_proj"]},
    "own biases": {"bias": "lora_only", "target_modules": ["q_proj"]},
    "lora bias": {"lora_bias": True, "target_modules": ["v_proj"]},
    "embedding": {"target_modules": ["embed_tokens", "up_proj"]},
    "head": {"target_modules": ["lm_head", "up_proj"]},
    "saved modules": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "tokens": {"trainable_token_indices": [3, 5]},
    "patterns": {"rank_pattern": {"up_proj": 5}, "alpha_pattern": {"k_proj": 1}, "use_rslora": True},
}


def saved(folder, model, state=None, name="pytorch_model.bin", with_config=True):
    folder.mkdir(exist_ok=True)
    torch.save(model.state_dict() if state is None else state, folder / name)
    for adapter, config in model.peft_config.items() if with_config else ():
        config.save_pretrained(folder if adapter == "default" else folder / adapter)
    return folder


def assert_equals_pefts(folder, model, **arguments):
    expected = peft.get_peft_model_state_dict(model, **arguments)
    torch.testing.assert_close(read_tensors(folder), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_result_is_what_peft_saves(kind, tmp_path):
    base = tiny_model("qwen2")
    model = trained(base, lora(**CONFIGS[kind]))
    report = adapterctl.extract(saved(tmp_path / "run", model), output=tmp_path / "out")
    assert_equals_pefts(tmp_path / "out", model)
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "out"), model)
    assert report.mode == "checkpoint" and not report.left_out
    assert report.base_tensors + len(read_tensors(tmp_path / "out")) == len(model.state_dict())


@pytest.mark.parametrize("config", [peft.IA3Config, peft.LoHaConfig])
def test_other_methods(config, tmp_path):
    base = tiny_model()
    model = trained(base, config(target_modules=["v_proj", "down_proj"]))
    adapterctl.extract(saved(tmp_path / "run", model), output=tmp_path / "out")
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "out"), model)


@pytest.mark.parametrize("nesting", ["state_dict", "model", "module", "model_state_dict"])
def test_nested_beside_optimizer_state(nesting, tmp_path):
    model = trained(tiny_model(), lora())
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    model(input_ids=torch.tensor([[1, 2]])).logits.sum().backward()
    optimizer.step()
    state = {nesting: model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    run = saved(tmp_path / "run", model, state, "last.ckpt")
    assert adapterctl.extract(run / "last.ckpt", output=tmp_path / "out").training_tensors == 3 * 28
    assert_equals_pefts(tmp_path / "out", model)


def test_sharded_safetensors_beside_an_empty_adapter_file(tmp_path):
    model = trained(tiny_model(), lora())
    run = write_adapter(tmp_path / "run", {}, r=2, lora_alpha=6)
    names = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(model.state_dict())}
    for file in set(names.values()):
        save_file({n: t for n, t in model.state_dict().items() if names[n] == file}, run / file)
    (run / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    adapterctl.extract(run, output=tmp_path / "out")
    assert_equals_pefts(tmp_path / "out", model)
    assert_same_logits(peft.PeftModel.from_pretrained(tiny_model(), tmp_path / "out"), model)


def test_wrappers_go_at_any_depth(tmp_path):
    model = trained(tiny_model(), lora(modules_to_save=["lm_head"]))
    wrapped = copy.deepcopy(model)
    layers = wrapped.base_model.model.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    outer = torch.nn.DataParallel(torch._dynamo.OptimizedModule(wrapped, torch._dynamo.disable()))
    state = {
        f"_fsdp_wrapped_module.{P}{name}".replace(
            "layers.1.", "layers.1._fsdp_wrapped_module."
        ): parameter.data
        for name, parameter in outer.named_parameters()
    }
    assert any("module._orig_mod." in name and "._checkpoint_wrapped_module." in name for name in state)
    adapterctl.extract(saved(tmp_path / "run", model, state), output=tmp_path / "out")
    assert_equals_pefts(tmp_path / "out", model)


def test_only_whole_segments_are_wrappers_and_collapsing_keys_are_refused(tmp_path, cli):
    save_file(factors("my_module.module_list.0"), tmp_path / "a.safetensors")
    adapterctl.extract(tmp_path / "a.safetensors", alpha=4, output=tmp_path / "out")
    assert read_tensors(tmp_path / "out").keys() == factors("my_module.module_list.0").keys()
    save_file(factors() | factors(prefix=f"_orig_mod.{P}", seed=5), tmp_path / "b.safetensors")
    done = cli("extract", tmp_path / "b.safetensors", "--alpha", 4, "-o", tmp_path / "b", "--json")
    assert done.json["error"]["code"] == "collision"


def three_adapters():
    model = trained(tiny_model(), lora())
    model.add_adapter(
        "default_1", lora(r=3, lora_alpha=1, target_modules=["q_proj"], modules_to_save=["lm_head"])
    )
    model.add_adapter("lora", lora(r=1, lora_alpha=9, target_modules=["up_proj"]))
    disturb(p for name, p in model.named_parameters() if "lora_B" in name or "modules_to_save" in name)
    return model.eval()


def test_several_adapters_are_laid_out_as_peft_does(tmp_path):
    model = three_adapters()
    run = saved(tmp_path / "run", model)
    report = adapterctl.extract(run, output=tmp_path / "out")
    assert {a.name: a.folder for a in report.adapters} == {
        "default": "",
        "default_1": "default_1",
        "lora": "lora",
    }
    assert not report.left_out
    for entry in report.adapters:
        assert_equals_pefts(tmp_path / "out" / entry.folder, model, adapter_name=entry.name)
        model.set_adapter(entry.name)
        assert_same_logits(
            peft.PeftModel.from_pretrained(tiny_model(), tmp_path / "out" / entry.folder), model
        )
    report = adapterctl.extract(run, adapter_name="lora", output=tmp_path / "one")
    assert_equals_pefts(tmp_path / "one", model, adapter_name="lora")
    assert set(report.left_out.values()) == {
        "belongs to the adapter default",
        "belongs to the adapter default_1",
    }


def test_one_adapters_alpha_is_not_lent_to_another(tmp_path, cli):
    model = trained(tiny_model(), lora())
    model.add_adapter("other", lora(lora_alpha=64))
    run = saved(tmp_path / "run", model, with_config=False)
    model.peft_config["default"].save_pretrained(run)
    assert cli("extract", run, "-o", tmp_path / "out", "--json").json["error"]["code"] == "no-alpha"


def test_a_name_that_is_a_path_stays_out_of_the_file_system(tmp_path, cli):
    named = {n.replace(".weight", f".{name}.weight"): t for name in ("a", "/b") for n, t in factors().items()}
    save_file(named, tmp_path / "a.safetensors")
    done = cli("extract", tmp_path / "a.safetensors", "--alpha", 4, "-o", tmp_path / "out")
    assert done.status == 1 and "--adapter-name" in done.err


@pytest.mark.parametrize("old_layout", [False, True])
def test_without_a_config_alpha_is_asked_for_and_the_rest_follows_from_the_tensors(old_layout, tmp_path, cli):
    base = tiny_model()
    base.save_pretrained(tmp_path / "original")
    model = trained(
        base, lora(target_modules=["q_proj", "layers.1.mlp.up_proj"], rank_pattern={"up_proj": 3})
    )
    state = {
        n.replace(".base_layer", "" if old_layout else ".base_layer"): t
        for n, t in model.state_dict().items()
    }
    run = saved(tmp_path / "run", model, state, with_config=False)
    assert cli("extract", run, "-o", tmp_path / "out", "--json").json["error"]["code"] == "no-alpha"

    base.config.save_pretrained(run)
    assert (
        cli("extract", run, "--alpha", 6, "-o", tmp_path / "out", "--base-out", tmp_path / "base").status == 0
    )
    torch.testing.assert_close(
        read_tensors(tmp_path / "base"), read_tensors(tmp_path / "original"), rtol=0, atol=0
    )
    assert_same_logits(peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "out"), model)
    assert cli("merge", run, "--alpha", 6, "-o", tmp_path / "merged").status == 0
    assert_same_logits(load(tmp_path / "merged"), model)


@pytest.mark.parametrize("architecture", ["gpt2", "bert", "t5"])
def test_base_out_of_tied_models_takes_the_named_bases_config(architecture, tmp_path):
    tiny_model(architecture).save_pretrained(tmp_path / "original")
    base = load(tmp_path / "original")
    model = trained(base, lora())
    run = saved(tmp_path / "run", model)
    report = adapterctl.extract(run, output=tmp_path / "out", base_out=tmp_path / "base")
    assert_same_logits(load(tmp_path / "base"), base)
    assert_faithful(report, [run], model, load(tmp_path / "base"))
    outputs = {"output": tmp_path / "out", "base_out": tmp_path / "base"}
    replaced = adapterctl.extract(tmp_path / "run", force=True, dry_run=True, **outputs).replaced_paths
    assert {str(tmp_path / "base/config.json"), str(tmp_path / "out/adapter_config.json")} < set(replaced)


def test_neither_output_is_written_if_one_cannot_be(tmp_path, cli):
    run, taken = saved(tmp_path / "run", trained(tiny_model(), lora())), write_base(tmp_path / "taken")
    assert cli("extract", run, "-o", taken, "--base-out", tmp_path / "new").status == 1
    assert cli("extract", run, "-o", tmp_path / "new", "--base-out", taken).status == 1
    assert cli("extract", run, "-o", tmp_path / "new", "--base-out", tmp_path / "new/base").status == 2
    assert (
        cli(
            "extract",
            run,
            "-o",
            tmp_path / "new",
            "--base-out",
            tmp_path / "newer",
            "-n",
            "--allow",
            "no-config",
        ).status
        == 0
    )
    assert sorted(os.listdir(tmp_path)) == ["run", "taken"]


@pytest.mark.parametrize("bias", ["none", "all", "lora_only"])
def test_the_bias_flag_overrules_the_config(bias, tmp_path):
    model = trained(tiny_model("qwen2"), lora(target_modules=["q_proj"], bias="lora_only"))
    adapterctl.extract(saved(tmp_path / "run", model), output=tmp_path / "out", bias=bias)
    model.peft_config["default"].bias = bias
    assert_equals_pefts(tmp_path / "out", model)
    assert read_json(tmp_path / "out/adapter_config.json")["bias"] == bias


def test_the_base_shows_what_else_was_trained(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    model = trained(load(tmp_path / "base", dtype=torch.bfloat16), lora())
    disturb(model.base_model.model.model.norm.parameters())
    report = adapterctl.extract(
        saved(tmp_path / "run", model), base=tmp_path / "base", output=tmp_path / "out"
    )
    assert report.adapters[0].saved_whole == ["model.norm.weight"]
    loaded = peft.PeftModel.from_pretrained(load(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "out")
    assert_same_logits(loaded, model)


def test_another_base_than_the_runs_is_pointed_out(tmp_path):
    other = tiny_model()
    disturb(other.parameters())
    other.save_pretrained(tmp_path / "other")
    run = saved(tmp_path / "run", trained(tiny_model(), lora()))
    report = adapterctl.extract(run, base=tmp_path / "other", output=tmp_path / "out")
    assert "14 weights under the factors differ" in report.warnings[0]


def test_a_resized_vocabulary_is_kept(tmp_path):
    tiny_model().save_pretrained(tmp_path / "original")
    base = load(tmp_path / "original")
    base.resize_token_embeddings(51, mean_resizing=False)
    model = trained(base, lora())
    adapterctl.extract(saved(tmp_path / "run", model), output=tmp_path / "out", base_out=tmp_path / "base")
    assert_equals_pefts(tmp_path / "out", model)
    assert_same_logits(load(tmp_path / "base"), base)


def test_a_classifiers_head(tmp_path):
    base = tiny_model(model_class=tf.LlamaForSequenceClassification)
    model = trained(base, lora(task_type="SEQ_CLS"))
    adapterctl.extract(saved(tmp_path / "run", model, with_config=False), alpha=6, output=tmp_path / "out")
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "out"), model)


def test_loralibs_spelling(tmp_path):
    """loralib and ColossalAI keep bare factors beside the weight, and name an embedding's like any other."""
    base = tiny_model()
    base.save_pretrained(tmp_path / "base")
    model = trained(base, lora(target_modules=["embed_tokens", "k_proj"]))
    state = {
        name.removeprefix(P)
        .replace(".base_layer", "")
        .replace("_embedding_", "_")
        .partition(".default")[0]: tensor
        for name, tensor in model.state_dict().items()
    }
    run = saved(tmp_path / "run", model, state, with_config=False)
    report = adapterctl.extract(
        run, alpha=6, output=tmp_path / "out", base_out=tmp_path / "unwrapped", allow="no-config,maybe-merged"
    )
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "out"), model)
    assert any("eval mode" in warning for warning in report.warnings)


def test_llavas_projector_goes_to_its_own_file(tmp_path):
    projector = {f"{P}model.mm_projector.0.weight": random(8, 4)}
    step = write_adapter(tmp_path / "run/checkpoint-5", factors() | projector)
    (tmp_path / "run/config.json").write_text('{"model_type": "llava"}')
    adapterctl.extract(step, output=tmp_path / "out")
    torch.testing.assert_close(torch.load(tmp_path / "out/non_lora_trainables.bin"), projector)
    assert read_tensors(tmp_path / "out").keys() == factors().keys()
    assert read_json(tmp_path / "out/config.json") == {"model_type": "llava"}


def test_companions_and_the_tokenizer_come_along(tmp_path):
    tower = {f"{P}model.visual.merger.weight": random(8, 8)}
    run = write_adapter(tmp_path / "run")
    save_file(tower, run / "vit.safetensors")
    (run / "tokenizer.json").write_text("{}")
    adapterctl.extract(run, output=tmp_path / "out")
    torch.testing.assert_close(read_tensors(tmp_path / "out/vit.safetensors"), tower)
    assert (tmp_path / "out/tokenizer.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({f"{P}{Q}.lora_B.weight": torch.empty(0)}, "empty-tensor"),
        ({f"{P}{Q}.lora_A.weight": random(16)}, "flattened-tensor"),
        ({f"{P}{Q}.base_layer.weight": random(16, 8)}, "mismatched-factors"),
    ],
)
def test_broken_factors_are_refused(changes, code, tmp_path, cli):
    run = write_adapter(tmp_path / "run", factors() | changes)
    assert cli("extract", run, "-o", tmp_path / "out", "--json").json["error"]["code"] == code
    assert not (tmp_path / "out").exists()


def test_nothing_to_extract_and_bad_values_are_errors(tmp_path, cli):
    assert cli("extract", write_adapter(tmp_path / "empty", {}), "-o", tmp_path / "out").status == 1
    assert "--rank" in cli("extract", write_base(tmp_path / "base"), "-o", tmp_path / "out").err
    run = write_adapter(
        tmp_path / "run", factors() | {f"{P}{Q}.lora_B.weight": torch.full((8, 2), torch.nan)}
    )
    done = cli("extract", run, "-o", tmp_path / "out")
    assert done.status == 1 and "NaN" in done.err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("value", "warns"), [(-torch.inf, True), (-0.0, True), (6e4, False), (1e-6, False)])
def test_infinite_and_untrained_factors_are_told_from_extreme_ones(dtype, value, warns, tmp_path):
    b = {f"{P}{Q}.lora_B.weight": torch.full((8, 2), value, dtype=dtype)}
    report = adapterctl.extract(
        write_adapter(tmp_path / "run", factors() | b),
        output=tmp_path / "out",
        allow=["not-finite", "zero-update"],
    )
    assert bool(report.allowed) == warns


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_names_a_callable_runs_nothing(zipped, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(
        {"state_dict": factors(), "hook": Trap()}, tmp_path / "a.ckpt", _use_new_zipfile_serialization=zipped
    )
    adapterctl.extract(tmp_path / "a.ckpt", alpha=4, output=tmp_path / "out")
    torch.testing.assert_close(read_tensors(tmp_path / "out"), factors())
    assert not (tmp_path / "ran").exists()
    torch.load(tmp_path / "a.ckpt", weights_only=False)
    assert (tmp_path / "ran").exists()
