"""Over folders of mixed files: a writer removes only what it lists, and lists no input and no stranger."""

import random
import shutil
from pathlib import Path

import pytest

from tests.execution.test_faults import WRITERS, Scene
from tests.support.files import snapshot

STRANGERS = (
    *("notes.txt", "judge_prompt.jinja", "table.json", "train.py", ".env", "train_config.json", "vocab.txt"),
    *("style.safetensors", "model.safetensors.bak", "model-00007-of-00009.safetensors", "optimizer.pt"),
    *("tokenizer_notes.json", "LICENSE_ideas.txt", "._other", "data/train.jsonl", "__MACOSX/x"),
    *("1_run/config.json", "unet/notes.txt", "__pycache__/keep.txt", "additional_chat_templates/x.md"),
)
USUAL = ("README.md", "LICENSE", "chat_template.jinja", "training_args.bin", ".DS_Store")
ROUNDS = 25


def mix_folder(draw, output, saved):
    """Fills `output` with an earlier output, perhaps incomplete, and more. Returns the strangers."""
    shutil.rmtree(output, ignore_errors=True)
    files = {name: data for name, data in draw.choice(saved).items() if draw.random() < 0.95}
    files |= dict.fromkeys(draw.sample(USUAL, draw.choice([0, 0, 2])), b"usual")
    strangers = draw.sample(STRANGERS, draw.choice([0, 0, 0, 1, 3]))
    for name, data in (files | dict.fromkeys(strangers, b'{"schema": {}, "data": []}')).items():
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).write_bytes(data)
    output.mkdir(exist_ok=True)
    if draw.random() < 0.2 and not (output / "README.md").exists():
        (output / "README.md").symlink_to("../in/base/config.json")
    return strangers


@pytest.mark.parametrize("writer", WRITERS)
def test_a_writer_removes_only_what_it_lists(writer, cli, monkeypatch, tmp_path):
    scene, draw = Scene(tmp_path, writer), random.Random(writer)
    monkeypatch.chdir(tmp_path)
    saved = [{}, snapshot(Path("in/adapter")), snapshot(Path("in/base"))]
    for name in (writer, "merge"):
        assert cli(*WRITERS[name].split(), "-o", "saved").status == 0
        saved.append(snapshot(Path("saved")))
        shutil.rmtree("saved")
    new, outcomes = saved[-2], set()

    for _ in range(ROUNDS):
        strangers = mix_folder(draw, scene.output, saved)
        config = scene.output / "adapter_config.json"
        is_input = config.exists() and draw.random() < 0.3
        flags = ["--config", config] if is_input else []
        flags += ["--force"] if (is_forced := draw.random() < 0.9) else []
        before = snapshot(scene.output)

        planned = cli(*scene.arguments, *flags, "--json", "--dry-run").json
        assert scene.result() == before
        done = cli(*scene.arguments, *flags, "--json").json
        assert done["ok"] == planned["ok"]
        if done["ok"]:
            assert not strangers and not is_input and (is_forced or not before)
            assert done["replaced_paths"] == planned["replaced_paths"]
            assert sorted(done["replaced_paths"]) == sorted(f"out/{name}" for name in before)
        assert scene.result() == (new if done["ok"] else before)
        outcomes.add(("replaced" if before else "new") if done["ok"] else done["error"]["code"])
    assert {"replaced", "output-protected"} <= outcomes
