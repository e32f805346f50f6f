import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import adapterctl
from tests.support import multimodal as mm
from tests.support.files import P, Q, random, read_json, read_tensors, write_adapter, write_base
from tests.support.models import load

PROJECTOR = "model.mm_projector.0.weight"
_TOWER_LEVEL = (r"vision_tower\.", "vision_tower.vision_model.")
# From the names in memory under transformers 5.
GENERATIONS = {
    "llava": {
        "5": [],
        "4.52": [_TOWER_LEVEL],
        "4.51": [
            _TOWER_LEVEL,
            (r"model\.(vision_tower|multi_modal_projector)", r"\1"),
            (r"model\.language_model\.", "language_model.model."),
            ("lm_head", "language_model.lm_head"),
        ],
    },
    "qwen2_vl": {"5": [], "4.51": [(r"model\.visual", "visual"), (r"model\.language_model\.", "model.")]},
}


def llava_run(folder, tensors=None):
    write_adapter(folder)
    torch.save(tensors or {P + PROJECTOR: random(8, 4)}, folder / "non_lora_trainables.bin")
    (folder / "config.json").write_text(json.dumps({"model_type": "llava_llama", "mm_hidden_size": 4}))
    return folder


@pytest.mark.parametrize(
    "targets", [mm.LANGUAGE_LAYERS, ["q_proj", "qkv", "lm_head"]], ids=["language", "both"]
)
@pytest.mark.parametrize("family", GENERATIONS)
def test_every_generation_of_names_meets_every_other(tmp_path, family, targets):
    model = mm.tiny_multimodal(family)
    live = mm.tuned(model, target_modules=targets)
    for generation, rules in GENERATIONS[family].items():
        model.save_pretrained(tmp_path / f"base-{generation}", save_original_format=False)
        adapter = mm.save_with_tower(live, tmp_path / f"adapter-{generation}")
        for file in (tmp_path / f"base-{generation}/model.safetensors", *adapter.glob("*.safetensors")):
            mm.respell(file, *rules)
        config = read_json(adapter / "adapter_config.json")
        if isinstance(targets, str) and generation == "4.51":
            config["target_modules"] = r".*model\.layers\..*\.(q_proj|v_proj|up_proj)"
        (adapter / "adapter_config.json").write_text(json.dumps(config))
    for base in tmp_path.glob("base-*"):
        for adapter in tmp_path.glob("adapter-*"):
            adapterctl.merge(adapter, base=base, output=tmp_path / "merged", force=True)
            assert read_tensors(tmp_path / "merged").keys() == read_tensors(base).keys()
            mm.assert_sees_alike(load(tmp_path / "merged"), live)


def test_a_language_update_never_lands_on_the_tower(tmp_path):
    """The tower has a layer of the same name and shape, and the language model's is missing."""
    twin = {"model.vision_tower.layers.1.self_attn.q_proj.weight": random(8, 8)}
    base = write_base(tmp_path / "base", twin)
    factors = {
        f"{P}model.layers.1.self_attn.q_proj.lora_{n}.weight": random(*s)
        for n, s in (("A", (2, 8)), ("B", (8, 2)))
    }
    with pytest.raises(adapterctl.InputError, match="not in"):
        adapterctl.merge(write_adapter(tmp_path / "adapter", factors), base=base, output=tmp_path / "out")


def test_the_towers_file_is_applied_unasked_and_strictly(cli, tmp_path):
    base = write_base(tmp_path / "base", {"visual.merger.mlp.0.weight": random(8, 8)}, model_type="qwen2_vl")
    adapter, key = write_adapter(tmp_path / "adapter"), f"{P}model.visual.merger.mlp.0.weight"
    tuned = random(8, 8, seed=5)
    save_file({key: tuned, f"{P}model.visual.stray.weight": random(8)}, adapter / "vit.safetensors")
    refused = cli("merge", adapter, "--base", base, "-o", tmp_path / "out")
    assert refused.status == 1 and "model.visual.stray.weight" in refused.err

    assert cli("merge", adapter, "--base", base, "-o", tmp_path / "out", "--exclude", "*stray*").status == 0
    assert torch.equal(read_tensors(tmp_path / "out")["visual.merger.mlp.0.weight"], tuned)
    report = adapterctl.inspect(adapter, keys=True)
    assert (report.companions, report.tensor_count) == (["vit.safetensors"], 4)
    assert key in [info.name for info in report.keys]
    adapterctl.extract(adapter, output=tmp_path / "extracted")
    assert torch.equal(load_file(tmp_path / "extracted/vit.safetensors")[key], tuned)


@pytest.mark.parametrize(
    ("tensors", "code"),
    [
        ({f"{P}model.norm.weight": torch.ones(0)}, "empty-tensor"),
        ({f"{P}model.norm.weight": torch.ones(9)}, "shape-mismatch"),
        ({f"{P}{Q}.lora_A.default.weight": torch.ones(2, 8)}, "collision"),
        ({f"{P}lm_head.lora_A.default.weight": torch.ones(2, 8)}, "unknown-tensor"),
    ],
)
def test_a_faulty_companion_stops_the_merge(tmp_path, tensors, code):
    adapter = write_adapter(tmp_path / "adapter")
    save_file(tensors, adapter / "vit.safetensors")
    with pytest.raises(adapterctl.InputError) as raised:
        adapterctl.merge(adapter, base=write_base(tmp_path / "base"), output=tmp_path / "out")
    assert raised.value.code == code


def test_llavas_projector_joins_a_text_model_with_its_config(tmp_path):
    base = write_base(tmp_path / "base", dtype=torch.float32)
    report = adapterctl.merge(llava_run(tmp_path / "run"), base=base, output=tmp_path / "out")
    assert report.added == [PROJECTOR]
    assert torch.equal(read_tensors(tmp_path / "out")[PROJECTOR], random(8, 4))
    assert read_json(tmp_path / "out/config.json")["model_type"] == "llava_llama"


def test_a_tied_head_follows_llavas_embedding(tmp_path):
    base = write_base(tmp_path / "base", {"lm_head.weight": None}, tie_word_embeddings=True)
    run = llava_run(tmp_path / "run", {f"{P}model.embed_tokens.weight": random(16, 8)})
    assert not adapterctl.merge(run, base=base, output=tmp_path / "out").added


@pytest.mark.parametrize(
    ("name", "in_base"),
    [
        ("model.layers.7.mlp.up_proj.weight", {}),
        (PROJECTOR, {"multi_modal_projector.linear_1.weight": random(8, 4)}),
        (PROJECTOR, {"model.mm_projector.weight": random(8, 4)}),
    ],
)
def test_only_llavas_own_modules_may_be_new(tmp_path, name, in_base):
    run = llava_run(tmp_path / "run", {P + name: random(8, 4)})
    with pytest.raises(adapterctl.InputError, match=name):
        adapterctl.merge(run, base=write_base(tmp_path / "base", in_base), output=tmp_path / "out")


def test_llavas_file_runs_no_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    run = llava_run(tmp_path / "run", {P + PROJECTOR: random(8, 4), "extra": Marker()})
    assert adapterctl.inspect(run).companions == ["non_lora_trainables.bin"]
    assert not (tmp_path / "ran").exists()


def test_llavas_file_is_written_for_torch_load(tmp_path):
    tensors = {
        P + PROJECTOR: random(4, 8, dtype=torch.bfloat16).T,
        f"{P}model.image_newline": random(8, dtype=torch.float16),
        f"{P}model.mm_projector.steps": torch.tensor(7),
    }
    adapterctl.extract(llava_run(tmp_path / "run", tensors), output=tmp_path / "out")
    found = torch.load(tmp_path / "out/non_lora_trainables.bin", weights_only=True)
    torch.testing.assert_close(found, tensors, atol=0, rtol=0)


def test_a_step_does_not_borrow_the_last_steps_projector(tmp_path):
    step = write_adapter(llava_run(tmp_path / "run") / "checkpoint-100")
    with pytest.raises(adapterctl.InputError, match="only at the end") as raised:
        adapterctl.merge(step, base=write_base(tmp_path / "base"), output=tmp_path / "out")
    assert raised.value.code == "trained-tensors-lost"
