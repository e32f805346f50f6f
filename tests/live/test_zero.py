"""One launch of two real ranks serves every case, because a launch takes most of the time."""

import peft

from tests.support.launching import launch
from tests.support.live_models import llava, save_base
from tests.support.models import lora, trained

CASES = [
    "resume_bf16",
    "resume_fp32",
    "resume_stage_2",
    "only_trainable_parameters_are_gathered",
    "one_ranks_failure_is_raised_on_all",
    "state_dicts",
    "loading",
    "ddp",
    "accelerate_hooks",
]


def test_two_ranks(tmp_path):
    llava().save_pretrained(tmp_path / "llava")
    base = save_base(tmp_path / "llama")
    trained(base, lora(modules_to_save=["lm_head"])).save_pretrained(tmp_path / "adapter")
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    trained(base, prefix).save_pretrained(tmp_path / "prefix")
    launched = launch("deepspeed", 2, "tests.live.zero_ranks", tmp_path, *CASES, folder=tmp_path)
    assert launched.status == 0, launched.err
    for case in CASES:
        assert [(tmp_path / f"{case}.{rank}").read_text() for rank in (0, 1)] == ["passed"] * 2
