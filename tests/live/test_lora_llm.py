import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.nn.parallel import DistributedDataParallel

import adapterctl
from adapterctl import InputError, OutputError, UsageError, live
from tests.support import multimodal
from tests.support.files import P, read_json, read_tensors, snapshot
from tests.support.live_models import assert_equal_tensors, copies, image_batch, llava, one_rank, trainable
from tests.support.models import disturb, load, lora, tiny_model, trained

WHOLE = ("model.vision_tower.", "model.multi_modal_projector.")


def tuned(**settings):
    model = live.prepare_lora_llm(llava(), lora(**settings))
    disturb(trainable(model))
    return model


def image_logits(model):
    with torch.no_grad():
        return model.eval()(**image_batch()).logits


def adapted(model):
    return sorted(
        name.removeprefix(P) for name, m in model.named_modules() if isinstance(m, peft.tuners.lora.Linear)
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("saved") / "adapter", tuned()
    live.save_lora_llm(model, folder)
    return folder, model


def altered(saved, folder, change, file_name="vit.safetensors"):
    live.save_lora_llm(saved[1], folder)
    save_file(change(read_tensors(saved[0] / file_name)), folder / file_name)
    return folder


def test_lora_goes_on_the_language_model_and_the_rest_trains_whole(wrap):
    model = live.prepare_lora_llm(wrap(llava()))
    layer = "model.language_model.layers.0"
    assert adapted(model) == sorted(
        [f"{layer}.self_attn.{n}_proj" for n in "qkvo"]
        + [f"{layer}.mlp.{n}_proj" for n in ("gate", "up", "down")]
    )
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad == (".lora_" in name or name.removeprefix(P).startswith(WHOLE)), name


@pytest.mark.parametrize("targets", [["q_proj"], r".*\.q_proj"])
def test_targets_that_the_tower_shares_stay_off_it(targets):
    config = lora(target_modules=targets)
    before = config.to_dict()
    assert adapted(live.prepare_lora_llm(llava(), config)) == [
        "model.language_model.layers.0.self_attn.q_proj"
    ]
    assert config.to_dict() == before


def test_qwen2_vl_whose_aligner_lies_inside_the_tower(tmp_path):
    model = live.prepare_lora_llm(multimodal.tiny_multimodal("qwen2_vl"), lora())
    disturb(trainable(model))
    live.save_lora_llm(model, tmp_path / "out")
    assert not any("visual" in name for name in adapted(model))
    loaded = multimodal.load_with_tower(multimodal.tiny_multimodal("qwen2_vl"), tmp_path / "out")
    multimodal.assert_sees_alike(loaded, model.eval())


def test_what_prepare_refuses():
    with pytest.raises(InputError, match="no linear layer") as raised:
        live.prepare_lora_llm(llava(), lora(target_modules=["q_proj", "fc1"]))
    assert raised.value.details == ["fc1"]
    with pytest.raises(InputError, match=r"(?s)no vision tower.*vision_prefixes"):
        live.prepare_lora_llm(tiny_model())
    with pytest.raises(UsageError, match="already has an adapter"):
        live.prepare_lora_llm(tuned())


def test_an_unknown_family_with_running_statistics(tmp_path):
    def build():
        eye = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        return torch.nn.Sequential(eye, torch.nn.Linear(4, 5))

    torch.manual_seed(0)
    model = live.prepare_lora_llm(build(), lora(), vision_prefixes=["0"])
    disturb(trainable(model))
    model(torch.randn(6, 3))
    live.save_lora_llm(model, tmp_path / "out")
    torch.manual_seed(0)
    assert_equal_tensors(live.load_lora_llm(build(), tmp_path / "out").state_dict(), model.state_dict())


def test_the_save_has_ms_swifts_names_and_peft_reads_the_adapter(saved, wrap, tmp_path):
    folder, model = saved
    live.save_lora_llm(wrap(model), tmp_path / "again")
    assert snapshot(tmp_path / "again") == snapshot(folder)
    assert list(snapshot(folder)) == ["adapter_config.json", "adapter_model.safetensors", "vit.safetensors"]
    whole = {name: p for name, p in model.named_parameters() if name.removeprefix(P).startswith(WHOLE)}
    assert_equal_tensors(read_tensors(folder / "vit.safetensors"), whole)
    assert safe_open(folder / "vit.safetensors", "pt").metadata() == {"format": "pt"}

    by_peft = peft.PeftModel.from_pretrained(llava(), folder)
    assert adapted(by_peft) == adapted(model)
    assert not by_peft.load_state_dict(whole, strict=False).unexpected_keys
    assert torch.equal(image_logits(by_peft), image_logits(model))


def test_the_config_is_the_one_that_peft_writes(saved, tmp_path):
    saved[1].save_pretrained(tmp_path)
    ours, theirs = (read_json(folder / "adapter_config.json") for folder in (saved[0], tmp_path))
    assert sorted(ours.pop("target_modules")) == sorted(theirs.pop("target_modules"))
    assert ours == theirs


def test_merge_reads_the_save(saved, tmp_path):
    llava().save_pretrained(tmp_path / "base")
    adapterctl.merge(saved[0], base=tmp_path / "base", output=tmp_path / "merged")
    torch.testing.assert_close(image_logits(load(tmp_path / "merged")), image_logits(saved[1]))


def test_loading_into_a_prepared_model(saved, wrap):
    model = live.prepare_lora_llm(llava(), lora())
    wrapped = wrap(model)
    assert live.load_lora_llm(wrapped, saved[0]) is wrapped
    assert_equal_tensors(model.state_dict(), saved[1].state_dict())


def test_loading_onto_a_plain_base_makes_the_tower_trainable_again(saved, wrap):
    model = live.load_lora_llm(wrap(llava()), saved[0])
    assert torch.equal(image_logits(model), image_logits(saved[1]))
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in saved[1].parameters()]


def test_a_tower_that_ddp_took_frozen_is_not_passed_off_as_trainable(saved, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = peft.PeftModel.from_pretrained(llava(), saved[0], is_trainable=True)
    with one_rank(), pytest.raises(UsageError, match="would not be trained"):
        live.load_lora_llm(DistributedDataParallel(model), saved[0])
    live.load_lora_llm(model, saved[0])
    assert len(trainable(model)) == len(trainable(saved[1]))


@pytest.mark.parametrize("settings", [{"bias": "all"}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_all_that_was_trained_comes_back(settings, tmp_path):
    model = tuned(**settings)
    disturb([model.get_input_embeddings().weight.requires_grad_()])
    model.get_base_model().model.vision_tower.requires_grad_(False)  # As a second phase might.
    live.save_lora_llm(model, tmp_path / "out")
    assert_equal_tensors(live.load_lora_llm(llava(), tmp_path / "out").state_dict(), model.state_dict())


def test_names_from_before_transformers_4_52(saved, tmp_path):
    def older(name):
        name = name.replace("model.language_model.", "language_model.model.")
        return name.replace("model.vision_tower.", "vision_tower.vision_model.").replace(
            "model.multi_", "multi_"
        )

    config = (saved[0] / "adapter_config.json").read_text()
    (tmp_path / "adapter_config.json").write_text(older(config))
    for name in ("adapter_model.safetensors", "vit.safetensors"):
        tensors = read_tensors(saved[0] / name)
        save_file({P + older(key.removeprefix(P)): t for key, t in tensors.items()}, tmp_path / name)
    assert torch.equal(image_logits(live.load_lora_llm(llava(), tmp_path)), image_logits(saved[1]))


@pytest.mark.parametrize(
    ("file_name", "change", "message"),
    [
        ("vit", lambda t: t | {f"{P}model.visual.x": torch.ones(2)}, "model.visual.x is not in the model"),
        (
            "vit",
            lambda t: {k: v for k, v in t.items() if "linear_2.bias" not in k},
            "linear_2.bias is missing",
        ),
        (
            "vit",
            lambda t: {k: v[:1] if "linear_2.bias" in k else v for k, v in t.items()},
            r"\[1\], and \[16\]",
        ),
        (
            "adapter_model",
            lambda t: {k: v for k, v in t.items() if "v_proj" not in k},
            "lora_A.weight is missing",
        ),
    ],
)
def test_an_unmatched_key_raises_before_anything_changes(saved, tmp_path, file_name, change, message):
    folder = altered(saved, tmp_path / "out", change, f"{file_name}.safetensors")
    model = live.prepare_lora_llm(llava(), lora())
    before = copies(model.state_dict())
    with pytest.raises(InputError, match=message):
        live.load_lora_llm(model, folder)
    assert_equal_tensors(model.state_dict(), before)


@pytest.mark.parametrize(
    "settings", [{"lora_alpha": 4}, {"use_rslora": True}, {"alpha_pattern": {"v_proj": 1}}]
)
def test_another_scale_is_refused(saved, settings):
    with pytest.raises(InputError, match=r"(?s)another strength.*v_proj has the scale 3"):
        live.load_lora_llm(live.prepare_lora_llm(llava(), lora(**settings)), saved[0])


def test_a_tower_is_needed_on_both_sides(saved, tmp_path):
    peft.PeftModel.save_pretrained(saved[1], tmp_path / "by-peft")
    with pytest.raises(InputError, match=r"no vit\.safetensors"):
        live.load_lora_llm(llava(), tmp_path / "by-peft")
    with pytest.raises(UsageError, match="nothing but its adapter"):
        live.save_lora_llm(trained(llava(), lora()), tmp_path / "out")


def test_force_replaces_a_save_but_not_training_state(saved, tmp_path):
    output = tmp_path / "out"
    live.save_lora_llm(tuned(r=1), output)
    with pytest.raises(OutputError, match=r"(?s)already exists.*force=True"):
        live.save_lora_llm(saved[1], output)
    live.save_lora_llm(saved[1], output, force=True)
    assert snapshot(output) == snapshot(saved[0])
    (output / "optimizer.pt").touch()
    with pytest.raises(OutputError, match="training state"):
        live.save_lora_llm(saved[1], output, force=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
