import peft
import pytest
import torch
import transformers as tf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from diffusers import FluxPipeline

from adapterctl import AdapterctlError, InputError, UsageError, live
from tests.support.files import read_tensors, snapshot
from tests.support.live_models import assert_equal_tensors, copies, flux, flux_output, trainable
from tests.support.models import disturb, lora, tiny_model, trained

LAYOUTS = ["peft", "diffusers"]


@pytest.fixture(autouse=True)
def fresh_accelerator_state():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def start(model, layout="peft", rate=0.01, **settings):
    accelerator = Accelerator(cpu=True, **settings)
    live.register_adapter_hooks(accelerator, model, layout=layout)
    return accelerator, *accelerator.prepare(model, torch.optim.AdamW(trainable(model), lr=rate))


def step(accelerator, model, optimizer):
    accelerator.backward(flux_output(model).float().square().mean())
    optimizer.step()
    optimizer.zero_grad()


def save_flux(folder, layout, **settings):
    model = flux(**settings)
    disturb(trainable(model))
    start(model, layout)[0].save_state(folder)
    return model


def text_encoder():
    torch.manual_seed(0)
    sizes = {"hidden_size": 6, "intermediate_size": 7, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = tf.CLIPTextModel(tf.CLIPTextConfig(vocab_size=9, bos_token_id=1, eos_token_id=2, **sizes))
    model.add_adapter(lora(target_modules=["q_proj"], lora_alpha=3), "style")
    return model


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_with_two_adapters_resumes(layout, tmp_path):
    accelerator, model, optimizer = start(flux(), layout)
    for _ in range(2):
        step(accelerator, model, optimizer)
    accelerator.save_state(tmp_path)
    saved = copies(model.state_dict())
    assert all(tensor.any() for name, tensor in saved.items() if "lora_B" in name)
    step(accelerator, model, optimizer)
    assert {path.name for path in tmp_path.iterdir()} == {
        "style",
        "subject",
        "optimizer.bin",
        "random_states_0.pkl",
    }

    for rate, expected in ((0.0, saved), (0.01, model.state_dict())):
        accelerator, resumed, optimizer = start(flux(), layout)
        accelerator.load_state(tmp_path)
        assert_equal_tensors(resumed.state_dict(), saved)
        optimizer.param_groups[0]["lr"] = rate
        step(accelerator, resumed, optimizer)
        assert_equal_tensors(resumed.state_dict(), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "settings", [{}, {"use_rslora": True, "alpha_pattern": {"to_v": 3}}, {"use_dora": True}]
)
def test_the_layouts_own_loader_gets_the_trained_strength(layout, settings, tmp_path):
    model = save_flux(tmp_path, layout, **settings)
    for name in ("style", "subject"):
        loaded = flux(adapters=False)
        if layout == "peft":
            loaded = peft.PeftModel.from_pretrained(loaded, tmp_path / name)
        else:
            pipeline = FluxPipeline(None, None, None, None, None, None, loaded)
            pipeline.load_lora_weights(tmp_path / name, weight_name="pytorch_lora_weights.safetensors")
        model.set_adapter(name)
        torch.testing.assert_close(flux_output(loaded), flux_output(model))
    accelerator, resumed, _ = start(flux(**settings), layout)
    accelerator.load_state(tmp_path)
    assert_equal_tensors(resumed.state_dict(), model.state_dict())


def test_wrapped_models(wrap, tmp_path):
    accelerator, model = Accelerator(cpu=True), trained(tiny_model(), lora(modules_to_save=["lm_head"]))
    live.register_adapter_hooks(accelerator, wrap(model))
    accelerator.prepare(model)
    accelerator.save_state(tmp_path)
    assert_equal_tensors(read_tensors(tmp_path / "default"), peft.get_peft_model_state_dict(model))
    saved = copies(model.state_dict())
    disturb(trainable(model))
    accelerator.load_state(tmp_path)
    assert_equal_tensors(model.state_dict(), saved)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_adapter_on_two_models(layout, tmp_path):
    accelerator, models = Accelerator(cpu=True), {"transformer": flux(), "text_encoder": text_encoder()}
    hooks = live.register_adapter_hooks(accelerator, models, layout=layout)
    both = torch.nn.ModuleDict(models)
    accelerator.prepare(*models.values())
    for _ in range(2):  # The second save replaces the first.
        disturb(trainable(both))
        accelerator.save_state(tmp_path)
    saved = copies(both.state_dict())
    disturb(trainable(both))
    accelerator.load_state(tmp_path)
    assert_equal_tensors(both.state_dict(), saved)

    alone = Accelerator(cpu=True)
    live.register_adapter_hooks(alone, {"transformer": flux()}, layout=layout)
    with pytest.raises(InputError, match="text_encoder"):
        alone.load_state(tmp_path)
    hooks.remove()
    accelerator.save_state(tmp_path / "whole")
    assert "model.safetensors" in snapshot(tmp_path / "whole")


def test_under_fp16_the_adapters_train_in_float32(tmp_path):
    model = flux(torch.float16)
    disturb(trainable(model))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    accelerator, model, _ = start(model, mixed_precision="fp16")
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    for parameter in model.parameters():
        assert parameter.dtype == (torch.float32 if parameter.requires_grad else torch.float16)
    assert {tensor.dtype for tensor in read_tensors(tmp_path / "style").values()} == {torch.float32}


def test_an_unexpected_model_is_an_error(tmp_path):
    accelerator, *_ = start(flux())
    accelerator.save_state(tmp_path / "good")
    accelerator.prepare(flux())
    for call, folder in ((accelerator.save_state, "bad"), (accelerator.load_state, "good")):
        with pytest.raises(UsageError, match=r"(?s)do not know.*FluxTransformer2DModel"):
            call(tmp_path / folder)
    assert not snapshot(tmp_path / "bad")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_alpha": 2}, "another strength"),
        ({"r": 1}, "in the model"),
        ({"target_modules": ["to_q"]}, "to_v"),
    ],
)
def test_an_adapter_built_otherwise_is_refused(layout, settings, message, tmp_path):
    save_flux(tmp_path, layout)
    accelerator, *_ = start(flux(**settings), layout)
    with pytest.raises(InputError, match=message):
        accelerator.load_state(tmp_path)


def test_with_one_adapter_missing_none_is_loaded(tmp_path):
    save_flux(tmp_path, "peft")
    (tmp_path / "subject").rename(tmp_path / "other")
    accelerator, model, _ = start(flux())
    with pytest.raises(InputError, match="no subfolder for the adapter subject"):
        accelerator.load_state(tmp_path)
    assert_equal_tensors(model.state_dict(), flux().state_dict())


def test_only_the_named_adapters_are_saved(tmp_path):
    accelerator, model = Accelerator(cpu=True), flux()
    model.set_adapter("style")
    live.register_adapter_hooks(accelerator, model, adapter_names=["style"])
    accelerator.save_state(tmp_path)
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["style"]


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (flux, {"adapter_names": ["style"]}, r"(?s)would lack.*lora_A\.subject"),
        (flux, {"adapter_names": ["style", "subject", "pose"]}, "adapter named pose"),
        (flux, {"layout": "kohya"}, "not known"),
        (tiny_model, {}, "no model has an adapter"),
        (text_encoder, {"layout": "diffusers"}, "which component"),
        (lambda: flux(modules_to_save=["x_embedder"]), {"layout": "diffusers"}, "saved whole"),
    ],
)
def test_what_could_not_be_saved_is_refused_before_training(build, arguments, message):
    with pytest.raises(AdapterctlError, match=message):
        live.register_adapter_hooks(Accelerator(cpu=True), build(), **arguments)
