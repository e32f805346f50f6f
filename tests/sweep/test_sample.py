"""The sweep, for a seeded sample and for every type that has ever failed it. `make sweep` runs all."""

import random

import pytest
import transformers as tf

from tests.sweep.judging import FAULTS, WAYS, judge
from tests.sweep.tiny import class_name_of

FAILED_ONCE = {
    "linear": "levit deepseek_v4 kimi_k25 nomic_bert gte segformer rt_detr vision-encoder-decoder",
    "tied": "camembert blip-2 kosmos-2 llama4 deepseek_v4 muse_glimmer",
    "untied": "deepseek_v4 inkling2_text inkling_text",
    "experts": "nemotron_h inkling_text inkling2_loop_text",
    "classifier": "gemma3_text flaubert gpt_neox modernvbert ultravbert xlm xlnet",
    "nf4": "olmo qwen4_text llama4 aimv2 altclip chinese_clip clip clipseg dia embedding_gemma2 "
    "embedding_gemma2_text",
    "fp8": "sam3_tracker_video voxtral_realtime gemma3n_text phimoe deepseek_v4",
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
