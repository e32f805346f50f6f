import copy

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import adapterctl
from tests.support import multimodal as mm
from tests.support.docs import run_examples
from tests.support.faithful import assert_faithful
from tests.support.files import (
    P,
    modules_imported_by,
    read_json,
    read_tensors,
    snapshot,
    write_adapter,
    write_base,
)
from tests.support.launching import launch
from tests.support.models import disturb, load


@pytest.fixture(scope="module", params=["llava", "qwen2_vl"])
def family(request, tmp_path_factory):
    """A model, and the folder that it is saved in."""
    model, folder = mm.tiny_multimodal(request.param), tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    return model, folder


@pytest.fixture(scope="module")
def llava():
    return mm.tiny_multimodal("llava")


def with_peft(model, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).eval()


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    assert all(found[n].dtype == t.dtype and torch.equal(found[n], t) for n, t in expected.items())


def assert_every_route_agrees(model, base, live, split, folder):
    mm.assert_sees_alike(mm.load_with_tower(model, split), live)
    assert_faithful(adapterctl.merge(split, base=base, output=folder / "merged"), [split, base], live)
    for name, known_base in (("joined", None), ("joined-with-base", base)):
        report = adapterctl.split_vit(split, join=True, base=known_base, output=folder / name)
        assert not (folder / name / "vit.safetensors").exists()
        assert_faithful(report, [split], live, model)


def test_a_whole_checkpoint_splits_merges_and_joins(family, tmp_path):
    model, base = family
    live = mm.tuned(model)
    source = mm.save_whole(live, tmp_path / "run")
    before = snapshot(source)
    report = adapterctl.split_vit(source, output=tmp_path / "split")

    assert snapshot(source) == before
    assert_same_tensors(
        read_tensors(tmp_path / "split"), read_tensors(mm.save_with_tower(live, tmp_path / "swift"))
    )
    with safe_open(tmp_path / "split/vit.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
    sizes = {name: p.numel() for name, p in live.named_parameters() if p.requires_grad}
    assert report.language.parameters == sum(n for name, n in sizes.items() if "lora_" in name)
    assert report.aligner.parameters == sum(n for k, n in sizes.items() if "merger" in k or "projector" in k)
    assert (
        report.tower.parameters
        == sum(sizes.values()) - report.language.parameters - report.aligner.parameters
    )
    assert len(report.left_out) == len(live.state_dict()) - len(sizes)
    assert_every_route_agrees(model, base, live, tmp_path / "split", tmp_path)
    # The tower matters to this input, or the comparisons above would prove nothing.
    assert (mm.image_logits(with_peft(model, tmp_path / "split")) - mm.image_logits(live)).abs().max() > 0.01


@pytest.mark.parametrize("whole", [False, True])
def test_a_tower_in_modules_to_save_comes_back_byte_for_byte(family, tmp_path, whole):
    model, base = family
    towers = mm.TOWERS[model.config.model_type]
    # These targets would select the tower's layers too, were it not in modules_to_save.
    live = mm.tuned(
        model,
        target_modules=["q_proj", "qkv", "up_proj"],
        modules_to_save=[*towers, "lm_head"],
        use_rslora=True,
    )
    live.save_pretrained(tmp_path / "adapter")
    source = mm.save_whole(live, tmp_path / "run") if whole else tmp_path / "adapter"
    report = adapterctl.split_vit(source, output=tmp_path / "split")

    assert report.modules_to_save == ["lm_head"]
    assert_every_route_agrees(model, base, live, tmp_path / "split", tmp_path)
    for name in ("joined", "joined-with-base"):
        assert_same_tensors(read_tensors(tmp_path / name), read_tensors(tmp_path / "adapter"))
    listed = read_json(tmp_path / "joined-with-base/adapter_config.json")["modules_to_save"]
    assert set(listed) == {*towers, "lm_head"}


@pytest.mark.parametrize("save", [mm.save_whole, mm.save_with_tower])
def test_lora_on_the_tower_is_kept(family, tmp_path, save):
    model, base = family
    live = mm.tuned(model, target_modules=["q_proj", "qkv", "fc1"])
    report = adapterctl.split_vit(save(live, tmp_path / "run"), output=tmp_path / "split")

    on_tower = [p.numel() for n, p in live.named_parameters() if "lora_" in n and "language_model" not in n]
    assert report.tower.adapter_parameters == sum(on_tower) > 0
    assert_every_route_agrees(model, base, live, tmp_path / "split", tmp_path)
    adapterctl.split_vit(tmp_path / "joined", output=tmp_path / "again")
    assert_same_tensors(read_tensors(tmp_path / "again"), read_tensors(tmp_path / "split"))


def test_a_saved_modules_name_stops_selecting_the_tower(llava, tmp_path):
    llava.save_pretrained(tmp_path / "base")
    live = mm.tuned(llava, target_modules=["q_proj"], modules_to_save=["mlp"])
    live.save_pretrained(tmp_path / "adapter")
    adapterctl.split_vit(tmp_path / "adapter", output=tmp_path / "split")
    assert_every_route_agrees(llava, tmp_path / "base", live, tmp_path / "split", tmp_path)


def test_the_base_shows_what_else_was_trained(llava, tmp_path):
    llava.save_pretrained(tmp_path / "base")
    live = mm.tuned(llava)
    disturb(live.get_base_model().get_decoder().norm.parameters())
    run = mm.save_whole(live, tmp_path / "run")
    adapterctl.split_vit(run, base=tmp_path / "base", output=tmp_path / "split")
    assert_every_route_agrees(llava, tmp_path / "base", live, tmp_path / "split", tmp_path)


def test_a_tower_trained_in_part_joins(llava, tmp_path):
    llava.save_pretrained(tmp_path / "base")
    live = mm.tuned(llava)
    frozen = [name for name in live.state_dict() if "vision_tower" in name and "layers.1." not in name]
    live.load_state_dict({name: llava.state_dict()[name.removeprefix(P)] for name in frozen}, strict=False)
    vit = mm.save_with_tower(live, tmp_path / "split") / "vit.safetensors"
    save_file({name: t.clone() for name, t in load_file(vit).items() if name not in frozen}, vit)
    assert_every_route_agrees(llava, tmp_path / "base", live, tmp_path / "split", tmp_path)


def test_a_plain_model_splits_and_joins(family, tmp_path):
    model, base = family
    report = adapterctl.split_vit(base, output=tmp_path / "split", max_shard_size="10kB")
    tower = load_file(tmp_path / "split/vit.safetensors")
    prefixes = mm.TOWERS[model.config.model_type]

    assert_same_tensors(tower, {P + n: t for n, t in model.state_dict().items() if n.startswith(prefixes)})
    assert (report.content, report.prefixes_from) == ("model", "model_type")
    assert (
        report.language.parameters + report.tower.parameters + report.aligner.parameters
        == model.num_parameters()
    )
    rest, info = type(model).from_pretrained(tmp_path / "split", output_loading_info=True)
    assert {P + name for name in info["missing_keys"]} == tower.keys()
    assert torch.equal(rest.lm_head.weight, model.lm_head.weight)

    adapterctl.split_vit(tmp_path / "split", join=True, output=tmp_path / "joined")
    assert_same_tensors(read_tensors(tmp_path / "joined"), read_tensors(base))
    assert {name for name in snapshot(tmp_path / "joined") if not name.startswith("model")} == {
        "config.json",
        "generation_config.json",
    }


def test_flags_name_the_parts_and_the_longest_wins(cli, tmp_path):
    extra = {
        "eye.0.weight": torch.ones(3, 4),
        "eye.out.weight": torch.ones(2, 4),
        "eyelid.bias": torch.ones(5),
    }
    model = write_base(tmp_path / "model", extra)
    lost = cli("split-vit", model, "-o", tmp_path / "out", "--json").json["error"]
    assert lost["code"] == "no-tower" and {"eye", "lm_head", "model.layers"} <= set(lost["details"])
    typo = cli("split-vit", model, "-o", tmp_path / "out", "--vision-prefix", "ey", "--json")
    assert typo.json["error"]["code"] == "unused-pattern" and not (tmp_path / "out").exists()

    flags = ("--vision-prefix", "eye.", "--aligner-prefix", "eye.out", "--dtype", "float16")
    report = cli("split-vit", model, "-o", tmp_path / "out", *flags, "--json").json
    assert (report["tower"]["parameters"], report["aligner"]["parameters"]) == (12, 8)
    assert load_file(tmp_path / "out/vit.safetensors").keys() == {f"{P}eye.0.weight", f"{P}eye.out.weight"}
    assert {tensor.dtype for tensor in read_tensors(tmp_path / "out").values()} == {torch.float16}
    joined = cli("split-vit", tmp_path / "out", "--join", "-o", tmp_path / "joined", "--json").json
    assert joined["tower"]["parameters"] == 20
    assert read_tensors(tmp_path / "joined").keys() == read_tensors(model).keys()


def test_a_packed_tower_stays_out(llava, tmp_path):
    run = mm.save_whole(mm.tuned(llava), tmp_path / "run")
    weight = f"{P}model.vision_tower.encoder.layers.0.mlp.fc1.weight"
    packed = {weight: torch.ones(192, 1, dtype=torch.uint8), f"{weight}.absmax": torch.ones(6)}
    save_file({n: t.clone() for n, t in read_tensors(run).items()} | packed, run / "model.safetensors")
    report = adapterctl.split_vit(run, output=tmp_path / "split")
    assert packed.keys() <= report.left_out.keys()
    assert packed.keys().isdisjoint(read_tensors(tmp_path / "split"))


def test_inputs_with_nothing_to_move_are_refused(llava, cli, tmp_path):
    def code(*arguments):
        return cli("split-vit", *arguments, "-o", tmp_path / "out", "--json").json["error"]["code"]

    text_only = write_adapter(tmp_path / "text")
    mm.tuned(llava, target_modules=["q_proj"]).save_pretrained(tmp_path / "lora")
    split = mm.save_with_tower(mm.tuned(llava), tmp_path / "split")
    assert code(text_only) == code(tmp_path / "lora") == "no-tower"
    assert code(text_only, "--join") == "no-companion"
    assert code(split / "vit.safetensors") == "no-language-model"
    assert code(split, "--join", "--base", write_base(tmp_path / "llama")) == "unmatched"
    assert not (tmp_path / "out").exists()


def test_splitting_and_joining_import_no_numeric_library(llava, tmp_path):
    source = mm.save_whole(mm.tuned(llava), tmp_path / "run")
    imported = modules_imported_by("split-vit", source, "-o", tmp_path / "split")
    imported |= modules_imported_by("split-vit", tmp_path / "split", "--join", "-o", tmp_path / "joined")
    assert imported.isdisjoint({"torch", "numpy", "transformers", "peft"})


def test_smolvlm_sees_an_image_alike_by_both_routes(tmp_path):
    model, inputs = mm.smolvlm()
    live = mm.tuned(model, size=0.002, in_place=True)
    expected = mm.image_logits(live, inputs)
    report = adapterctl.split_vit(mm.save_whole(live, tmp_path / "run"), output=tmp_path / "split")
    del live, model
    assert (report.tower.prefixes, report.aligner.prefixes) == (["model.vision_model"], ["model.connector"])
    adapterctl.merge(tmp_path / "split", output=tmp_path / "merged", dtype="float32")
    adapterctl.split_vit(tmp_path / "split", join=True, output=tmp_path / "joined")

    def error(model):
        return (mm.image_logits(model, inputs) - expected).abs().max()

    assert error(load(tmp_path / "merged")) < 2e-3
    joined = peft.PeftModel.from_pretrained(mm.smolvlm()[0], tmp_path / "joined")
    assert error(joined) < 1e-5
    assert error(peft.PeftModel.from_pretrained(joined.unload(), tmp_path / "split")) > 0.1


def test_zero_shards_give_the_tower_and_llavas_projector(tmp_path):
    launched = launch("deepspeed", 1, "tests.support.tower_training", tmp_path, folder=tmp_path)
    assert launched.status == 0, launched.err
    live = read_tensors(tmp_path / "tower/live")
    # The trainer's adapter file lies beside the shards, without the tower.
    adapterctl.split_vit(tmp_path / "tower/run", output=tmp_path / "split")
    assert_same_tensors(read_tensors(tmp_path / "split"), live)
    assert len(load_file(tmp_path / "split/vit.safetensors")) == sum("lora_" not in name for name in live)

    adapterctl.extract(tmp_path / "projector/run", output=tmp_path / "step")
    found = torch.load(tmp_path / "step/non_lora_trainables.bin")
    assert_same_tensors(found, load_file(tmp_path / "projector/live/vit.safetensors"))
    report = adapterctl.merge(
        tmp_path / "step", base=tmp_path / "projector/base", output=tmp_path / "merged", allow="no-config"
    )
    assert {P + name for name in report.added} == found.keys()


def test_dcp_shards_split(llava, tmp_path):
    live = mm.tuned(llava)
    live.peft_config["default"].save_pretrained(tmp_path / "run")
    dcp.save({"model": live.state_dict()}, checkpoint_id=tmp_path / "run/pytorch_model_fsdp_0", no_dist=True)
    adapterctl.split_vit(tmp_path / "run", output=tmp_path / "split")
    mm.assert_sees_alike(mm.load_with_tower(llava, tmp_path / "split"), live)


def test_the_manual(llava, tmp_path):
    llava.save_pretrained(tmp_path / "llava")
    mm.save_whole(mm.tuned(llava), tmp_path / "run/checkpoint-500")
    assert run_examples("docs/vision.md", tmp_path) == 6
