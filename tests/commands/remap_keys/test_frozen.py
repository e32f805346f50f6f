"""`--drop-frozen`: the smaller adapter loads in peft, merges, and computes what the larger did."""

import peft
import pytest
import transformers as tf

import adapterctl
from tests.support import multimodal
from tests.support.files import read_tensors
from tests.support.models import VOCABULARY, assert_same_logits, load, lora, tiny_model, trained
from tests.support.peft_loading import load_strictly

ADDED = [VOCABULARY, VOCABULARY + 1]


def drop(tmp_path, live):
    """Returns the keys that are gone."""
    live.save_pretrained(tmp_path / "adapter")
    adapterctl.remap_keys(tmp_path / "adapter", drop_frozen=True, output=tmp_path / "small")
    adapterctl.merge(tmp_path / "small", output=tmp_path / "merged")
    assert_same_logits(load(tmp_path / "merged"), live)
    return read_tensors(tmp_path / "adapter").keys() - read_tensors(tmp_path / "small").keys()


def save_base(tmp_path, **settings):
    tiny_model(**settings).save_pretrained(tmp_path / "base")
    return load(tmp_path / "base")


@pytest.mark.parametrize("tied", [False, True])
def test_the_tables_that_peft_saves_along_are_dropped(tied, tmp_path):
    live = trained(
        save_base(tmp_path, tie_word_embeddings=tied), lora(target_modules=["embed_tokens", "q_proj"])
    )
    assert drop(tmp_path, live)
    assert all("lora_" in key for key in read_tensors(tmp_path / "small"))
    assert_same_logits(load_strictly(load(tmp_path / "base"), tmp_path / "small"), live)


@pytest.mark.parametrize(
    ("tied", "rows", "is_dropped"),
    [
        (True, ADDED, True),
        (False, {"embed_tokens": ADDED, "lm_head": ADDED}, True),
        (False, ADDED, False),
        (True, ADDED[1:], False),
    ],
)
def test_a_grown_table_goes_only_if_trainable_tokens_hold_all_its_new_rows(tied, rows, is_dropped, tmp_path):
    model = save_base(tmp_path, tie_word_embeddings=tied)
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    live = trained(model, lora(trainable_token_indices=rows))
    assert bool(drop(tmp_path, live)) == is_dropped
    fresh = load(tmp_path / "base")
    fresh.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    assert_same_logits(peft.PeftModel.from_pretrained(fresh, tmp_path / "small"), live)


def test_a_saved_module_goes_whole_or_stays_whole(tmp_path):
    live = trained(save_base(tmp_path), lora(target_modules=["q_proj"], modules_to_save=["lm_head", "mlp"]))
    state = live.state_dict()
    for name, tensor in state.items():
        if "modules_to_save" in name and ("lm_head" in name or "up_proj" in name):
            tensor.copy_(state[name.replace("modules_to_save.default", "original_module")])
    assert drop(tmp_path, live) == {"base_model.model.lm_head.weight"}
    assert_same_logits(load_strictly(load(tmp_path / "base"), tmp_path / "small"), live)


def test_a_classifiers_head_stays_although_it_is_the_bases(tmp_path):
    model = save_base(tmp_path, model_class=tf.LlamaForSequenceClassification)
    live = trained(model, lora(task_type="SEQ_CLS"))
    live.score.modules_to_save["default"].load_state_dict(model.score.state_dict())
    assert not drop(tmp_path, live)


def test_the_frozen_part_of_a_tower_is_dropped(tmp_path):
    model = multimodal.tiny_multimodal("llava")
    model.save_pretrained(tmp_path / "base")
    live = multimodal.tuned(model)
    live.get_base_model().model.vision_tower.load_state_dict(model.model.vision_tower.state_dict())
    adapter = multimodal.save_with_tower(live, tmp_path / "adapter")
    adapterctl.remap_keys(adapter, base=tmp_path / "base", drop_frozen=True, output=tmp_path / "small")
    assert all("projector" in key for key in read_tensors(tmp_path / "small/vit.safetensors"))
    multimodal.assert_sees_alike(multimodal.load_with_tower(model, tmp_path / "small"), live)
