"""Every kind of update, written from its meaning and loaded by peft."""

import copy
import dataclasses

import pytest

import adapterctl
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.peft import writer as peft_writer
from adapterctl.execution.destination import Destination
from adapterctl.execution.runner import execute
from adapterctl.plan.plan import Plan
from adapterctl.surgery.reader import Reader
from tests.commands.merge.test_kinds import CASES, KINDS, OTHER_CASES
from tests.support.files import factors, read_json, write_adapter
from tests.support.models import assert_same_logits, lora, save_pair, tiny_model
from tests.support.peft_loading import load_strictly

SOME = [*OTHER_CASES, *(f"{kind}-llama" for kind in KINDS), "dora-gpt2", "all-biases-bert", "dora-vit"]


def rewritten(adapter, folder, **options):
    plan = Plan([])
    plan.add_adapter(peft_writer.write(adapter, WriteOptions(**options)))
    execute(plan, Destination(folder))
    return folder


@pytest.mark.parametrize("case", SOME)
def test_peft_loads_it_with_the_stated_config_a_derived_one_and_a_folded_scale(case, tmp_path):
    architecture, config = CASES[case]
    model = tiny_model(architecture)
    base, source, wrapped = save_pair(tmp_path, model, copy.deepcopy(config))
    adapter = Reader().open_adapter(source)
    derived = dataclasses.replace(adapter, configured_modules=frozenset())
    adapterctl.remap_keys(source, base=base, output=tmp_path / "bound")
    for folder in (
        rewritten(adapter, tmp_path / "stated"),
        rewritten(derived, tmp_path / "derived"),
        rewritten(adapter, tmp_path / "folded", fold_scale=True),
        tmp_path / "bound",
    ):
        assert_same_logits(load_strictly(model, folder), wrapped)


def test_a_sound_config_is_kept_as_it_is(tmp_path):
    config = lora(target_modules=["q_proj", "v_proj"], rank_pattern={"v_proj": 3}, use_rslora=True)
    _, source, _ = save_pair(tmp_path, tiny_model(), config)
    out = rewritten(Reader().open_adapter(source), tmp_path / "out")
    assert read_json(out / "adapter_config.json") == read_json(source / "adapter_config.json")


def test_a_name_that_ends_another_gets_an_anchored_pattern(tmp_path):
    tensors = factors("layers.0.q", rank=3) | factors("tower.layers.0.q") | factors("tower.layers.1.q")
    source = write_adapter(tmp_path / "in", tensors, rank_pattern={"^layers.0.q": 3}, target_modules=["q"])
    adapter = dataclasses.replace(Reader().open_adapter(source), configured_modules=frozenset())
    config = read_json(rewritten(adapter, tmp_path / "out") / "adapter_config.json")
    assert (config["r"], config["rank_pattern"]) == (2, {"^layers.0.q": 3})


def test_olora_is_not_folded_as_its_residual_base_depends_on_alpha(tmp_path):
    source = write_adapter(tmp_path / "in", init_lora_weights="olora")
    with pytest.raises(adapterctl.UnsupportedError, match="residual base"):
        adapterctl.remap_keys(source, fold_scale=True, output=tmp_path / "out")
