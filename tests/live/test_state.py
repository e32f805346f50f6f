import copy
import subprocess
import sys

import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from adapterctl import InputError, UnsupportedError, UsageError, live
from tests.support.live_models import assert_equal_tensors, copies, flux, one_rank
from tests.support.models import assert_same_logits, disturb, lora, tiny_model, trained

CONFIGS = {
    "lora": lambda: lora(),
    "dora": lambda: lora(use_dora=True, lora_bias=False),
    "embedding": lambda: lora(target_modules=["embed_tokens", "q_proj"]),
    "saved-module": lambda: lora(modules_to_save=["lm_head"]),
    "tokens": lambda: lora(trainable_token_indices=[3, 5]),
    "ia3": lambda: peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "vera": lambda: peft.VeraConfig(r=2, target_modules=["q_proj"]),
    "prefix": lambda: peft.PrefixTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, prefix_projection=True
    ),
}


def test_importing_it_imports_no_model_library():
    code = "import sys, adapterctl.live; print({'torch', 'peft', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_unwrap(wrap):
    model = trained(tiny_model(), lora())
    assert live.unwrap(wrap(model)) is model
    assert live.unwrap(wrap(model), keep_peft=False) is model.get_base_model()


def test_unwrap_goes_through_wrappers_inside_peft():
    base = tiny_model()
    model = peft.get_peft_model(base, lora())
    model.base_model.model = torch.compile(base, backend="eager")
    assert live.unwrap(model, keep_peft=False) is base


def test_a_submodule_called_module_is_no_wrapper():
    model = torch.nn.ModuleDict({"module": torch.nn.Linear(2, 3)})
    assert live.unwrap(model) is model
    assert list(live.base_state_dict(model)) == ["module.weight", "module.bias"]


def test_wrappers_around_single_layers_leave_no_trace():
    base = tiny_model()
    model = trained(base, lora(modules_to_save=["input_layernorm"]))
    expected = copies(peft.get_peft_model_state_dict(model))
    layers = model.get_base_model().model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1], backend="eager")
    assert_equal_tensors(live.adapter_state_dict(model), expected)
    assert_equal_tensors(live.base_state_dict(model), base.state_dict())


@pytest.mark.parametrize("method", CONFIGS)
def test_the_adapter_is_as_peft_saves_it_and_the_base_as_it_was(method, wrap):
    base = tiny_model()
    model = trained(base, CONFIGS[method]())
    wrapped = wrap(model)
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert_equal_tensors(live.adapter_state_dict(wrapped), expected)
    assert_equal_tensors(live.base_state_dict(wrapped), base.state_dict())
    assert_equal_tensors(dict(live.base_named_parameters(wrapped)), dict(base.named_parameters()))
    assert_equal_tensors(dict(live.base_named_buffers(wrapped)), dict(base.named_buffers()))


@pytest.mark.parametrize("bias", ["none", "all", "lora_only"])
def test_bias_modes(bias):
    model = trained(tiny_model("qwen2"), lora(target_modules=["q_proj"], bias="all"))
    found = live.adapter_state_dict(model, bias=bias)
    assert model.peft_config["default"].bias == "all"
    model.peft_config["default"].bias = bias
    assert_equal_tensors(found, peft.get_peft_model_state_dict(model))
    assert_equal_tensors(live.adapter_state_dict(model), found)
    assert sum(key.endswith("bias") for key in found) == {"none": 0, "lora_only": 2, "all": 6}[bias]


def test_a_saved_module_gives_its_trained_bias_and_not_the_frozen_one():
    model = trained(tiny_model("qwen2"), lora(target_modules=["q_proj"], modules_to_save=["v_proj"]))
    found = live.adapter_state_dict(model, bias="all")
    name = "base_model.model.model.layers.0.self_attn.v_proj"
    assert [key for key in found if key.startswith(name)] == [f"{name}.weight", f"{name}.bias"]
    assert torch.equal(found[f"{name}.bias"], model.get_submodule(name).modules_to_save["default"].bias)


def test_adapters_by_name():
    model = flux()
    disturb(model.parameters())
    for name in ("style", "subject"):
        assert_equal_tensors(
            live.adapter_state_dict(model, name), peft.get_peft_model_state_dict(model, None, name)
        )
    for name, message in ((None, "2 adapters"), ("styl", "no adapter named styl")):
        with pytest.raises(UsageError, match=message) as raised:
            live.adapter_state_dict(model, name)
        assert raised.value.details == ["style", "subject"]


def test_the_adapter_state_is_a_copy():
    model = trained(tiny_model(), lora())
    taken = live.adapter_state_dict(model)
    expected = copies(taken)
    disturb(model.parameters())
    assert_equal_tensors(taken, expected)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_another_base_under_the_adapter(assign, wrap):
    other = tiny_model()
    disturb(other.parameters())
    model, expected = trained(tiny_model(), lora()), trained(other, lora())
    values = copies(other.state_dict())
    live.load_base_state_dict(wrap(model), values, assign=assign)
    assert_same_logits(model, expected, 0)
    name, parameter = next(live.base_named_parameters(model))
    assert (parameter.data_ptr() == values[name].data_ptr()) == assign
    assert not parameter.requires_grad


def test_assign_fills_a_base_on_the_meta_device_and_keeps_its_tie():
    base = tiny_model(tie_word_embeddings=True)
    model = trained(base, lora())
    expected = copy.deepcopy(model)
    values = {name: tensor for name, tensor in base.state_dict().items() if name != "lm_head.weight"}
    live.load_base_state_dict(model, {name: t.to("meta") for name, t in values.items()}, assign=True)
    with pytest.raises(UsageError, match="meta device"):
        live.load_base_state_dict(model, values)
    live.load_base_state_dict(model, values, assign=True)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert_same_logits(model, expected, 0)


def test_every_misfit_is_named_and_nothing_changes():
    base = tiny_model()
    model = trained(base, lora())
    values = {name: tensor + 1 for name, tensor in base.state_dict().items() if name != "lm_head.weight"}
    values |= {"model.norm.weight": torch.ones(1), "stray.weight": torch.ones(2)}
    with pytest.raises(InputError) as raised:
        live.load_base_state_dict(model, values)
    assert raised.value.details == [
        "stray.weight is not in the model",
        "lm_head.weight is missing",
        "model.norm.weight is [1], and [16] in the model",
    ]
    assert_equal_tensors(live.base_state_dict(model), base.state_dict())


def test_tied_weights_cannot_take_two_values():
    model = trained(tiny_model(tie_word_embeddings=True), lora())
    with pytest.raises(InputError, match="ties"):
        live.load_base_state_dict(model, tiny_model().state_dict())


def test_a_merged_adapter_is_not_passed_off_as_the_base():
    model = trained(tiny_model(), lora())
    model.merge_adapter()
    with pytest.raises(UsageError, match="unmerge_adapter"):
        live.base_state_dict(model)


def test_multihead_attention_after_a_forward_pass():
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = torch.nn.MultiheadAttention(4, 2)

        def forward(self, x):
            return self.attention(x, x, x)[0]

    base = Attention()
    model = trained(base, lora(target_modules=["attention"]))
    model(torch.ones(3, 4))
    torch.testing.assert_close(live.base_state_dict(model), dict(base.state_dict()))


def test_fsdp_is_refused_and_not_saved_in_pieces(monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with one_rank():
        model = fully_shard(trained(tiny_model(), lora()), mesh=init_device_mesh("cpu", (1,)))
        with pytest.raises(UnsupportedError, match="FSDP"):
            live.adapter_state_dict(model)
