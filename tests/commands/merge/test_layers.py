"""Each kind on each type of layer, with each field that changes its arithmetic, against the live model."""

import copy
import json

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

import adapterctl
from adapterctl import live
from tests.support.files import read_json
from tests.support.live_models import tokenizer
from tests.support.models import assert_same_logits, disturb, load, lora, save_pair, tiny_model, trained

nn = torch.nn
# Each layer, and the shape of its input.
LAYERS = {
    "linear": (lambda: nn.Linear(12, 20), (3, 12)),
    "square": (lambda: nn.Linear(12, 12), (3, 12)),
    "turned": (lambda: Conv1D(20, 12), (3, 12)),
    "turned-square": (lambda: Conv1D(12, 12), (3, 12)),
    "conv1d": (lambda: nn.Conv1d(12, 20, 3), (2, 12, 5)),
    "conv1d-point": (lambda: nn.Conv1d(12, 20, 1), (2, 12, 5)),
    "conv2d": (lambda: nn.Conv2d(12, 20, (3, 2), stride=2, padding=1), (2, 12, 5, 5)),
    "conv2d-point": (lambda: nn.Conv2d(12, 20, 1), (2, 12, 3, 3)),
    "conv3d": (lambda: nn.Conv3d(12, 20, (1, 2, 3)), (1, 12, 3, 3, 3)),
    "grouped1d": (lambda: nn.Conv1d(24, 20, 3, groups=2), (2, 24, 5)),
    "grouped2d": (lambda: nn.Conv2d(24, 20, 2, groups=2), (2, 24, 3, 3)),
    "embedding": (lambda: nn.Embedding(12, 20), None),
    "attention": (lambda: nn.MultiheadAttention(12, 2), (3, 2, 12)),
}
MATRICES = "linear square turned turned-square "
CONVOLUTIONS = "conv1d conv1d-point conv2d conv2d-point "
LYCORIS = "linear square grouped1d grouped2d " + CONVOLUTIONS
ON = {"target_modules": ["layer"]}
PATTERNS = {"rank_pattern": {"layer": 3}, "alpha_pattern": {"layer": 7}}
ADALORA = {"init_r": 3, "target_r": 2, "total_step": 9, **ON}
# Each config, and the layers that peft offers it for.
CONFIGS = {
    "lora": (lora(**ON), MATRICES + CONVOLUTIONS + "conv3d embedding attention"),
    "rslora": (lora(use_rslora=True, **PATTERNS, **ON), MATRICES + "conv2d embedding attention"),
    "inner-pattern": (lora(alpha_pattern={"out_proj": 1}, rank_pattern={"out_proj": 1}, **ON), "attention"),
    "dora": (lora(use_dora=True, **ON), MATRICES + CONVOLUTIONS + "conv3d embedding"),
    "lora-bias": (lora(lora_bias=True, bias="all", **ON), MATRICES + CONVOLUTIONS + "conv3d"),
    **{
        name: (lora(init_lora_weights=name, **ON), "linear turned-square")
        for name in ("gaussian", "orthogonal", "mica", "nora")
    },
    "adalora": (
        peft.AdaLoraConfig(lora_alpha=5, alpha_pattern={"layer": 40}, use_rslora=True, **ADALORA),
        MATRICES + "conv2d conv2d-point",
    ),
    "adalora-no-alpha": (peft.AdaLoraConfig(lora_alpha=0, **ADALORA), "linear"),
    "loha": (peft.LoHaConfig(r=2, alpha=3, **PATTERNS, **ON), LYCORIS),
    "loha-tucker": (peft.LoHaConfig(r=2, alpha=3, use_effective_conv2d=True, **ON), LYCORIS),
    "lokr-whole": (peft.LoKrConfig(**ON), LYCORIS),
    "lokr-factor": (peft.LoKrConfig(decompose_factor=2, alpha_pattern={"layer": 3}, **ON), LYCORIS),
    "lokr-both": (peft.LoKrConfig(r=1, alpha=3, decompose_both=True, **ON), LYCORIS),
    "lokr-tucker": (peft.LoKrConfig(r=2, alpha=3, use_effective_conv2d=True, **ON), LYCORIS),
    "ia3": (peft.IA3Config(feedforward_modules=[], **ON), MATRICES + "conv2d conv3d grouped2d"),
    "ia3-inputs": (peft.IA3Config(feedforward_modules=["layer"], **ON), MATRICES + "conv2d conv3d"),
    "tokens": (lora(target_modules=["other"], trainable_token_indices={"layer": [7, 2]}), "embedding linear"),
}
pytestmark = pytest.mark.filterwarnings("ignore")


class Holder(nn.Module):
    def __init__(self, layer):
        super().__init__()
        torch.manual_seed(0)
        self.other, self.layer, self.input_shape = nn.Linear(2, 3), LAYERS[layer][0](), LAYERS[layer][1]
        disturb(self.parameters())

    def forward(self):
        if self.input_shape is None:
            return self.layer(torch.arange(12))
        values = torch.randn(self.input_shape, generator=torch.Generator().manual_seed(1))
        return (
            self.layer(values, values, values)[0] if hasattr(self.layer, "num_heads") else self.layer(values)
        )


def save_holder(folder, layer, config):
    model = Holder(layer).eval()
    save_file(model.state_dict(), folder / "base.safetensors")
    wrapped = trained(model, copy.deepcopy(config), size=0.3)
    wrapped.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return model, wrapped


def merged(model, folder, adapter="adapter"):
    adapterctl.merge(folder / adapter, base=folder / "base.safetensors", output=folder / "out.safetensors")
    model = copy.deepcopy(model)
    model.load_state_dict(load_file(folder / "out.safetensors"))
    return model


def reloaded(model, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder)


def assert_same_outputs(model, expected):
    torch.testing.assert_close(model(), expected(), atol=1e-4, rtol=1e-4)


def set_release(folder, version):
    config = read_json(folder / "adapter_config.json") | {"peft_version": version}
    (folder / "adapter_config.json").write_text(
        json.dumps({k: v for k, v in config.items() if v is not None})
    )


@pytest.mark.parametrize(
    ("kind", "layer"), [(kind, layer) for kind, (_, layers) in CONFIGS.items() for layer in layers.split()]
)
def test_merged_and_rewritten_give_the_live_outputs(kind, layer, tmp_path):
    model, wrapped = save_holder(tmp_path, layer, CONFIGS[kind][0])
    assert not torch.allclose(model(), wrapped(), atol=1e-3)
    assert_same_outputs(merged(model, tmp_path), wrapped)
    # AdaLoRA stores a convolution's A flat, so only the base knows the shape that LoRA needs.
    if (kind, layer[:6]) != ("adalora", "conv2d"):
        adapterctl.remap_keys(tmp_path / "adapter", fold_scale=True, output=tmp_path / "folded")
        assert_same_outputs(reloaded(model, tmp_path / "folded"), wrapped)


@pytest.mark.parametrize("version", [None, "0.18.1", "0.21.1", "0.21.2.dev0@abc", "0.22.0"])
def test_attention_output_counts_as_often_as_in_the_release_that_wrote_it(version, tmp_path):
    model, _ = save_holder(tmp_path, "attention", lora(r=4, **ON))
    set_release(tmp_path / "adapter", version)
    expected = reloaded(model, tmp_path / "adapter")
    assert_same_outputs(merged(model, tmp_path), expected)
    assert adapterctl.check(tmp_path / "adapter").findings == []
    adapterctl.resize(tmp_path / "adapter", rank=4, output=tmp_path / "resized")
    adapterctl.remap_keys(tmp_path / "adapter", peft_version="0.17", output=tmp_path / "older")
    for name in ("resized", "older"):
        assert_same_outputs(reloaded(model, tmp_path / name), expected)


def test_attention_and_its_output_are_written_at_one_rank(tmp_path):
    model, wrapped = save_holder(tmp_path, "attention", lora(r=4, **ON))
    wrapped.layer.base_layer.out_proj.lora_B.default.weight.data[:, 1:] = 0
    wrapped.save_pretrained(tmp_path / "adapter")
    adapterctl.resize(tmp_path / "adapter", keep=0.9999, output=tmp_path / "resized")
    assert_same_outputs(reloaded(model, tmp_path / "resized"), wrapped)


@pytest.mark.parametrize(("layer", "last_is_conv1d"), [("turned-square", True), ("square", False)])
def test_square_layer_among_layers_of_both_types_is_refused(layer, last_is_conv1d, tmp_path):
    model = Holder(layer)
    model.other = nn.Linear(2, 3) if last_is_conv1d else Conv1D(3, 2)
    save_file(model.state_dict(), tmp_path / "base.safetensors")
    trained(model, lora(target_modules=["other", "layer"])).save_pretrained(tmp_path / "adapter")
    with pytest.raises(adapterctl.InputError, match="both Linear and Conv1D"):
        merged(model, tmp_path)


def test_ia3_matches_feedforward_modules_by_their_endings(tmp_path):
    config = peft.IA3Config(target_modules=["layer", "yer"], feedforward_modules=["yer"])
    model, wrapped = save_holder(tmp_path, "conv2d", config)
    assert_same_outputs(merged(model, tmp_path), wrapped)


def test_model_engine_and_live_loading_follow_the_release_too(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = tf.SiglipVisionModel(tf.SiglipVisionConfig(**sizes, image_size=8, patch_size=4)).eval()
    base, adapter, _ = save_pair(tmp_path, model, lora(target_modules=["head.attention"]))
    tokenizer().save_pretrained(base)
    set_release(adapter, None)
    adapterctl.merge(adapter, base=base, output=tmp_path / "out", engine="model")
    pixels = torch.randn(1, 3, 8, 8)
    expected = reloaded(model, adapter)(pixel_values=pixels).pooler_output
    for ours in (load(tmp_path / "out"), live.load_with_adapters(base, {"old": adapter}, active="old").model):
        torch.testing.assert_close(ours(pixel_values=pixels).pooler_output, expected, atol=1e-4, rtol=1e-4)


def test_scale_weights_the_modules_that_it_matches(tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(), lora())
    adapterctl.merge(adapter, base=base, scale=["*mlp*=0.5", "*layers.1.mlp*=2"], output=tmp_path / "out")
    for name, module in wrapped.named_modules():
        if ".mlp." in name and hasattr(module, "scaling"):
            module.scaling["default"] *= 2 if "layers.1." in name else 0.5
    assert_same_logits(load(tmp_path / "out"), wrapped)
