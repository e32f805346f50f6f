"""`check` on what other trainers and older libraries save, with peft as the judge."""

import copy

import peft
import pytest
import torch
import torch.distributed.checkpoint

import adapterctl
from tests.commands.check.test_check import codes, repaired
from tests.support import multimodal as mm
from tests.support.files import random, write_adapter, write_base
from tests.support.models import logits, lora, save_pair, tiny_model

VIT = [(r"\.layers\.", ".encoder.layer."), (r"attention\.q_proj", "attention.attention.query")]
# The model, its adapter's targets then and now, and the way back to the names of transformers 4.
OLDER_NAMES = {
    "llava": (["down_proj"], ["down_proj"], [(r"model\.language_model", "language_model.model")]),
    "qwen2_vl": (["q_proj"], ["q_proj"], [(r"model\.language_model", "model")]),
    "vit": (["query"], ["q_proj"], VIT),
    "gpt_neox": (["embed_out"], ["lm_head"], [("lm_head", "embed_out")]),
}


@pytest.mark.parametrize("family", OLDER_NAMES)
@pytest.mark.parametrize("by_pattern", [False, True])
def test_older_names_fail_exactly_where_peft_would_not_load_them(family, by_pattern, cli, tmp_path):
    then, now, rules = OLDER_NAMES[family]
    model, outputs = (
        (mm.tiny_multimodal(family), mm.image_logits) if family in mm.TOWERS else (tiny_model(family), logits)
    )
    base, adapter, wrapped = save_pair(tmp_path, model, lora(target_modules=now))
    wrapped.save_pretrained(adapter, save_embedding_layers=False)
    mm.respell(adapter / "adapter_model.safetensors", *rules)
    lora(
        target_modules=rf"(.*(language_|[0-9]\.attention).*\.|model\.layers.*|)({then[0]}|{now[0]})"
        if by_pattern
        else then
    ).save_pretrained(adapter)

    def loads(path):
        try:
            loaded = peft.PeftModel.from_pretrained(type(model).from_pretrained(base), path)
        except ValueError:  # It found none of the targets.
            return False
        return torch.allclose(outputs(loaded), outputs(wrapped), atol=1e-5)

    report = adapterctl.check(adapter, base=base)
    assert codes(report) == ([] if loads(adapter) else ["wrong-names"])
    for finding in report.findings:
        fixed = repaired(cli, finding)
        assert loads(fixed) and adapterctl.check(fixed, base=base).findings == []


def test_tower_beside_the_adapter_is_joined_for_peft(cli, tmp_path):
    model = mm.tiny_multimodal("qwen2_vl")
    model.save_pretrained(tmp_path / "base")
    live = mm.tuned(model)
    adapter = mm.save_with_tower(live, tmp_path / "adapter")
    assert adapterctl.check(adapter, base=tmp_path / "base").findings == []
    (finding,) = adapterctl.check(adapter, for_="peft").findings
    joined = repaired(cli, finding)
    assert adapterctl.check(joined, base=tmp_path / "base", for_="peft").findings == []
    mm.assert_sees_alike(peft.PeftModel.from_pretrained(copy.deepcopy(model), joined), live)


def test_empty_adapter_beside_its_shards_is_extracted(cli, tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(), lora())
    shards = {"model": peft.get_peft_model_state_dict(wrapped)}
    torch.distributed.checkpoint.save(shards, checkpoint_id=adapter / "pytorch_model_fsdp_0", no_dist=True)
    config = (adapter / "adapter_config.json").read_text()
    (write_adapter(adapter, {}) / "adapter_config.json").write_text(config)
    (finding,) = adapterctl.check(adapter).findings
    fixed = repaired(cli, finding)
    assert adapterctl.check(fixed, base=base).findings == []
    assert torch.allclose(logits(peft.PeftModel.from_pretrained(tiny_model(), fixed)), logits(wrapped))


@pytest.mark.parametrize(("width", "fits"), [(16, True), (24, False)])
def test_prefix_is_held_against_the_bases_width(width, fits, tmp_path):
    base = write_base(
        tmp_path / "base", model_type="chatglm", num_layers=2, kv_channels=4, multi_query_group_num=1
    )
    torch.save(
        {"transformer.prefix_encoder.embedding.weight": random(4, width)}, tmp_path / "pytorch_model.bin"
    )
    assert adapterctl.check(tmp_path, base=base, strict=True).ok is fits
