"""What is known of a model's family, beyond what the sweep asks of every type."""

import json

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import adapterctl
from adapterctl.architectures.language import family
from tests.support.files import modules_imported_by, read_json, read_tensors
from tests.support.models import _DECODER, assert_same_logits, load, lora, save_pair, tiny_model, trained
from tests.sweep import tiny
from tests.sweep.judging import judge

OWN_CODE = """
import torch
import transformers as tf


class HomemadeConfig(tf.PreTrainedConfig):
    model_type = "homemade"


class Homemade(tf.PreTrainedModel):
    config_class = HomemadeConfig
    _tied_weights_keys = {"out.words.weight": "table.weight"}

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(48, 8)
        self.out = torch.nn.ModuleDict({"words": torch.nn.Linear(8, 48, bias=False)})
        self.post_init()

    def get_input_embeddings(self):
        return self.table

    def get_output_embeddings(self):
        return self.out["words"]

    def forward(self, input_ids):
        return tf.modeling_outputs.CausalLMOutput(logits=self.out["words"](self.table(input_ids)))
"""


@pytest.mark.parametrize("model_type", ["nomic_bert", "mixtral", "blip-2"])
def test_type_that_is_not_stored_is_described_by_the_installed_transformers(
    model_type, tmp_path, monkeypatch
):
    lines = family.STORED.read_text().splitlines(keepends=True)
    others = [line for line in lines if not line.startswith(f'{{"{model_type}":')]
    (tmp_path / "families.jsonl").write_text("".join(others))
    monkeypatch.setattr(family, "STORED", tmp_path / "families.jsonl")
    outcomes = {
        way: verdict.outcome for way, verdict in judge(model_type, tmp_path, ["linear", "tied"]).items()
    }
    assert len(others) == len(lines) - 1 and outcomes == {"linear": "right", "tied": "right"}


def test_own_code_describes_a_model_only_when_it_is_trusted(tmp_path):
    base = tmp_path / "base"
    base.mkdir()
    (base / "homemade.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "homemade.HomemadeConfig", "AutoModel": "homemade.Homemade"}
    config = {"model_type": "homemade", "architectures": ["Homemade"], "tie_word_embeddings": True}
    (base / "config.json").write_text(json.dumps(config | {"auto_map": classes}))
    save_file({"table.weight": torch.randn(48, 8)}, base / "model.safetensors", {"format": "pt"})
    wrapped = trained(
        tf.AutoModel.from_pretrained(base, trust_remote_code=True), lora(target_modules=["words"])
    )
    wrapped.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with pytest.raises(adapterctl.AdapterctlError, match="--trust-remote-code"):
        adapterctl.merge(tmp_path / "adapter", base=base, output=tmp_path / "out")
    adapterctl.merge(tmp_path / "adapter", base=base, output=tmp_path / "out", trust_remote_code=True)
    assert_same_logits(tf.AutoModel.from_pretrained(tmp_path / "out", trust_remote_code=True), wrapped)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "qwen2_5_vl"])
def test_common_bases_need_no_torch(model_type, tmp_path):
    base, adapter, _ = save_pair(
        tmp_path, tiny.tiny_model(model_type, tied=True), lora(target_modules=["q_proj"])
    )
    for command in (["merge", "-o", tmp_path / "out"], ["check"], ["inspect"]):
        assert "torch" not in modules_imported_by(*command, adapter, "--base", base)


@pytest.mark.parametrize(
    "config",
    [
        lora(target_modules=["k_proj"], use_dora=True),
        lora(target_modules=["q_proj", "v_proj"], lora_bias=True, bias="lora_only"),
        lora(target_modules=["v_proj"], modules_to_save=["k_proj"]),
        peft.LoHaConfig(r=2, target_modules=["k_proj"]),
        peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]),
    ],
)
def test_any_kind_lands_in_a_weight_that_is_stored_fused_and_permuted(config, tmp_path):
    """Kimi's tower stores q, k and v as one tensor, with the rotary pairs of q and k side by side."""
    base, adapter, wrapped = save_pair(tmp_path, tiny.tiny_model("kimi_k25"), config)
    adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    assert read_tensors(tmp_path / "out").keys() == read_tensors(base).keys()
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), wrapped.merge_and_unload().state_dict())
    assert adapterctl.check(adapter, base=base, merged=tmp_path / "out").ok


@pytest.mark.parametrize("task", [None, "CAUSAL_LM"])
def test_adapter_of_an_omni_models_thinker_is_sound(task, tmp_path):
    tiny.tiny_model("qwen2_5_omni").save_pretrained(tmp_path / "base")
    thinker = tf.Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained(tmp_path / "base")
    wrapped = trained(thinker, lora(target_modules=["q_proj"], task_type=task))
    wrapped.save_pretrained(tmp_path / "adapter")
    assert adapterctl.check(tmp_path / "adapter", base=tmp_path / "base").findings == []
    adapterctl.remap_keys(tmp_path / "adapter", base=tmp_path / "base", output=tmp_path / "same")
    assert read_tensors(tmp_path / "same").keys() == read_tensors(tmp_path / "adapter").keys()
    adapterctl.merge(tmp_path / "adapter", base=tmp_path / "base", output=tmp_path / "out")
    merged = type(thinker).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(merged.state_dict(), wrapped.merge_and_unload().state_dict())


def test_base_with_other_parts_than_the_default_gets_their_layers(tmp_path):
    """LLaVA's stored description has a Llama inside. GPT-NeoX calls every layer otherwise."""
    vision = {
        "model_type": "clip_vision_model",
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
    }
    text = {"model_type": "gpt_neox", **_DECODER}
    config = tf.LlavaConfig(
        vision_config=vision | {"num_attention_heads": 2}, text_config=text, image_token_index=1
    )
    base, adapter, _ = save_pair(tmp_path, tf.LlavaForConditionalGeneration(config), lora())
    adapterctl.merge(adapter, base=base, output=tmp_path / "out", quantize="nf4")
    layer = load(tmp_path / "out").model.language_model.layers[0].attention.query_key_value
    assert type(layer).__name__ == "Linear4bit"


def test_names_follow_the_installed_release_where_it_is_not_the_stored_one(tmp_path, monkeypatch):
    monkeypatch.setattr("adapterctl.binding.loaded_names.is_other_release", lambda: True)
    base, adapter, _ = save_pair(tmp_path, tiny_model("vit"), lora(target_modules=["q_proj"]))
    assert "attention.attention.query" in " ".join(read_tensors(base))
    assert adapterctl.check(adapter, base=base).findings == []
    adapterctl.remap_keys(adapter, base=base, output=tmp_path / "out")
    assert read_json(tmp_path / "out/adapter_config.json")["target_modules"] == ["q_proj"]
