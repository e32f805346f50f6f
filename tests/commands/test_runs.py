"""`--checkpoint`, `--last`, `inspect RUN` and `--layers`."""

import math
import shutil
from pathlib import Path

import pytest
import torch

import adapterctl
from tests.support.files import read_tensors
from tests.support.models import assert_same_logits, load, lora, save_pair, tiny_model
from tests.support.peft_loading import delta_weights, load_strictly
from tests.support.runs import train_run


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    log = train_run(folder).state.log_history
    return folder, {entry["step"]: entry["eval_loss"] for entry in log if "eval_loss" in entry}


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run[0] / "run", tmp_path / "run")


def test_inspect_has_a_row_for_each_checkpoint(cli, trained_run):
    folder, losses = trained_run
    rows = adapterctl.inspect(folder / "run").checkpoints
    assert {row.step: row.eval_loss for row in rows} == losses and rows[0].train_loss > rows[-1].train_loss
    assert [row.step for row in rows if row.best] == [min(losses, key=losses.get)] != [6]
    deltas = delta_weights(load_strictly(tiny_model(), folder / "run/checkpoint-4")).values()
    assert rows[1].update_norm == pytest.approx(math.hypot(*(d.norm().item() for d in deltas)), rel=1e-4)
    assert cli("inspect", folder / "run").out.count("best") == 1


def test_a_damaged_checkpoint_is_a_row_with_a_fault(run):
    (run / "checkpoint-6/adapter_model.safetensors").write_bytes(b"")
    (run / "checkpoint-4/trainer_state.json").write_text("{")
    rows = adapterctl.inspect(run).checkpoints
    assert [[f.code for f in row.findings] for row in rows] == [[], ["bad-json"], ["truncated"]]
    assert adapterctl.inspect(run, checkpoint=4).path == str(run / "checkpoint-4")


def test_best_is_the_trainers_own_choice(tmp_path):
    trainer = train_run(tmp_path, metric_for_best_model="loss", greater_is_better=True)
    best = Path(trainer.state.best_model_checkpoint)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert adapterctl.inspect(moved, checkpoint="best").path == str(moved / best.name)
    (moved / best.name).rename(moved / "checkpoint-99")
    with pytest.raises(adapterctl.InputError, match="no longer in"):
        adapterctl.inspect(moved, checkpoint="best")


def test_merge_says_which_checkpoint_it_took(cli, run, trained_run, tmp_path):
    step, loss = min(trained_run[1].items(), key=lambda pair: pair[1])
    done = cli("merge", run, "--checkpoint", "best", "-o", tmp_path / "out")
    assert f"checkpoint-{step} (eval_loss {loss:.3g}, the best of 3)" in done.out
    assert_same_logits(load(tmp_path / "out"), load_strictly(tiny_model(), run / f"checkpoint-{step}"))
    assert cli("check", run, "--checkpoint", "best", "--merged", tmp_path / "out").status == 0
    assert cli("check", run, "--checkpoint", "last", "--merged", tmp_path / "out").status == 3


@pytest.mark.parametrize("command", [["extract"], ["remap-keys"], ["resize", "--rank", 2], ["combine"]])
def test_every_writer_takes_a_step(command, cli, run, tmp_path):
    assert cli(*command, run, "--checkpoint", 4, "-o", tmp_path / "out").status == 0
    assert cli("diff", tmp_path / "out", run, "--checkpoint", 4, "--rtol", 1e-4).status == 0
    assert cli("diff", tmp_path / "out", run, "--checkpoint", "last").status == 3


@pytest.mark.parametrize(
    ("path", "flags", "code"),
    [
        ("", [], "no-weights"),
        ("", ["--checkpoint", 5], "not-found"),
        ("", ["--checkpoint", "first"], "usage"),
        ("", ["--checkpoint", "best"], "no-best-checkpoint"),
        ("", ["--last", 4], "not-a-run"),
        ("checkpoint-2", ["--checkpoint", "last"], "not-a-run"),
        ("checkpoint-2", ["--layers", "0,2-5"], "unused-pattern"),
        ("checkpoint-2", ["--layers", "1-0"], "usage"),
    ],
)
def test_a_choice_that_cannot_be_made_is_refused(path, flags, code, cli, run, tmp_path):
    for state in run.glob("*/trainer_state.json"):
        state.unlink()
    assert cli("combine", run / path, *flags, "-o", tmp_path / "out", "--json").json["error"]["code"] == code


def test_last_averages_the_last_checkpoints(cli, run, tmp_path):
    assert cli("combine", run, "--last", 2, "-o", tmp_path / "out").status == 0
    mean, *parts = (
        delta_weights(load_strictly(tiny_model(), folder))
        for folder in (tmp_path / "out", run / "checkpoint-4", run / "checkpoint-6")
    )
    torch.testing.assert_close(mean, {name: (parts[0][name] + parts[1][name]) / 2 for name in parts[0]})


@pytest.mark.parametrize("command", ["merge", "remap-keys", "combine", "extract"])
def test_layers_keeps_only_their_updates(command, cli, tmp_path):
    model = tiny_model(num_hidden_layers=4)
    base, adapter, live = save_pair(tmp_path, model, lora(modules_to_save=["input_layernorm"]))
    for name, parameter in live.named_parameters():
        if ".layers.2." in name and "lora_B" in name:
            parameter.data.zero_()
    out, flags = tmp_path / "out", ["--layers", "0-1,3", *(["--base", base] if command == "merge" else [])]
    assert cli(command, adapter, *flags, "-o", out).status == 0
    assert_same_logits(load(out) if command == "merge" else load_strictly(model, out), live)
    if command == "merge":
        assert cli("check", adapter, *flags, "--merged", out).status == 0
    else:
        assert not [key for key in read_tensors(out) if ".layers.2." in key and "lora" in key]
