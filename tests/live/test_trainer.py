"""`prepare_lora_llm` under transformers' Trainer, which saves and resumes through peft's methods."""

import copy
import shutil

import pytest
import torch
import transformers as tf

import adapterctl
from adapterctl import InputError, live
from tests.support.files import P, read_tensors
from tests.support.live_models import assert_equal_tensors, image_batch, llava
from tests.support.models import load, lora

DATA = [{name: value[0] for name, value in image_batch(seed=seed).items()} for seed in range(4)]


def train(folder, resume=None, frozen="none", **settings):
    model = live.prepare_lora_llm(llava(), lora())
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= frozen not in name
    arguments = tf.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=1,
        learning_rate=1e-2,
        use_cpu=True,
        disable_tqdm=True,
        **settings,
    )
    tf.Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA[:1]).train(resume and str(resume))
    return model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    llava().save_pretrained(folder / "base")
    return folder, train(folder)


@pytest.mark.parametrize("frozen", ["none", "vision_tower"])
def test_a_resumed_run_ends_with_the_same_weights(frozen, tmp_path):
    whole = train(tmp_path / "whole", frozen=frozen)
    resumed = train(tmp_path / "resumed", tmp_path / "whole/checkpoint-2", frozen)
    assert_equal_tensors(resumed.state_dict(), whole.state_dict())


def test_a_checkpoint_merges_to_the_trained_model(run, tmp_path):
    folder, model = run
    assert not adapterctl.check(folder / "checkpoint-4", base=folder / "base").findings
    adapterctl.merge(folder / "checkpoint-4", base=folder / "base", output=tmp_path / "out")
    torch.testing.assert_close(load(tmp_path / "out")(**image_batch()).logits, model(**image_batch()).logits)


def test_the_best_checkpoints_tower_comes_back_at_the_end(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    model = train(tmp_path, eval_strategy="steps", eval_steps=2, label_names=["labels"], **best)
    tower = read_tensors(tmp_path / "checkpoint-2/vit.safetensors")
    assert_equal_tensors({name: model.state_dict()[name] for name in tower}, tower)


def test_a_checkpoint_that_lost_its_tower_is_found_and_not_resumed(run, tmp_path):
    lost = shutil.copytree(run[0] / "checkpoint-2", tmp_path / "lost", ignore=shutil.ignore_patterns("vit.*"))
    (finding,) = adapterctl.check(lost).findings
    assert (finding.code, finding.severity) == ("trained-tensors-lost", "error")
    with pytest.raises(InputError, match=finding.message):
        adapterctl.merge(lost, base=run[0] / "base", output=tmp_path / "out")
    with pytest.raises(InputError, match=r"no vit\.safetensors"):
        train(tmp_path / "resumed", lost)


def test_a_copy_saves_its_own_tower_and_a_gathered_state_wins(run, tmp_path):
    twin, key = copy.deepcopy(run[1]), f"{P}model.multi_modal_projector.linear_1.bias"
    twin.state_dict()[key].zero_()
    twin.save_pretrained(tmp_path / "twin")
    run[1].save_pretrained(tmp_path / "gathered", state_dict=twin.state_dict())
    towers = [read_tensors(tmp_path / name / "vit.safetensors") for name in ("twin", "gathered")]
    assert_equal_tensors(*towers)
    assert not towers[0][key].any()
