"""The sweep, for a seeded sample and for every type that has ever failed it. `make sweep` runs all."""

import random

import peft
import pytest
import torch
import transformers as tf

import adapterctl
from tests.support.files import read_json
from tests.support.models import lora, trained
from tests.sweep.judging import FAULTS, WAYS, judge
from tests.sweep.tiny import class_name_of, tiny_model

FAILED_ONCE = {
    "linear": "levit deepseek_v4 kimi_k25 nomic_bert gte segformer rt_detr vision-encoder-decoder tipsv2",
    "tied": "camembert blip-2 kosmos-2 llama4 deepseek_v4 muse_glimmer ultrabert",
    "untied": "deepseek_v4 inkling2_text inkling_text",
    "experts": "nemotron_h inkling_text inkling2_loop_text",
    "classifier": "gemma3_text flaubert gpt_neox modernvbert ultravbert xlm xlnet",
    "nf4": "olmo qwen4_text llama4 aimv2 altclip chinese_clip clip clipseg dia embedding_gemma2 "
    "embedding_gemma2_text",
    "fp8": "sam3_tracker_video voxtral_realtime gemma3n_text phimoe deepseek_v4 qwen3_vl minicpm_ocr_vision",
}
SAMPLE = random.Random(0).sample(sorted(filter(class_name_of, tf.CONFIG_MAPPING.keys())), 12)


@pytest.mark.parametrize(
    ("way", "model_type"), [(way, name) for way, names in FAILED_ONCE.items() for name in names.split()]
)
def test_type_that_failed_once_is_right(way, model_type, tmp_path):
    assert judge(model_type, tmp_path, [way])[way] == ("right", "")


def test_sample_has_no_fault(tmp_path):
    verdicts = {
        (name, way): verdict for name in SAMPLE for way, verdict in judge(name, tmp_path / name).items()
    }
    assert not {case: verdict for case, verdict in verdicts.items() if verdict.outcome in FAULTS}
    assert sum(verdict.outcome == "right" for verdict in verdicts.values()) > len(SAMPLE) * len(WAYS) / 4


@pytest.mark.parametrize(("model_type", "layer"), [("molmo3", "o_proj"), ("tipsv2_text_model", "out_proj")])
def test_peft_loads_what_is_extracted_where_names_mislead(model_type, layer, tmp_path):
    """One has an Identity of the layer's name. The other's files look like a MultiheadAttention's."""
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path / "base")
    targets = [
        n for n, one in model.named_modules() if n.endswith(layer) and isinstance(one, torch.nn.Linear)
    ]
    tuned = trained(model, lora(target_modules=targets, r=2)).merge_and_unload()
    tuned.save_pretrained(tmp_path / "tuned")
    adapterctl.extract(tmp_path / "tuned", base=tmp_path / "base", rank=2, output=tmp_path / "out")
    assert not read_json(tmp_path / "out/adapter_config.json").get("modules_to_save")
    found = peft.PeftModel.from_pretrained(model, tmp_path / "out").merge_and_unload().state_dict()
    torch.testing.assert_close(found, tuned.state_dict(), atol=1e-4, rtol=0)
