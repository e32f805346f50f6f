import errno
import os

import pytest

import adapterctl
from tests.support.files import snapshot, write_adapter, write_base


@pytest.fixture
def merge(tmp_path):
    base, adapter = write_base(tmp_path / "in/base"), write_adapter(tmp_path / "in/adapter")
    return lambda output, **flags: adapterctl.merge(
        adapter, **{"base": base, "output": tmp_path / output, **flags}
    )


def refusal(merge, output, tmp_path, **flags):
    before = snapshot(tmp_path)
    with pytest.raises(adapterctl.OutputError) as caught:
        merge(output, **flags)
    assert snapshot(tmp_path) == before
    return caught.value.code


@pytest.mark.parametrize(
    "output", ["in/base", "in/adapter", "in", "link", "in/base/model.safetensors", "in/x/../base"]
)
def test_output_is_never_an_input(output, merge, tmp_path):
    (tmp_path / "link").symlink_to("in/base")
    assert refusal(merge, output, tmp_path, force=True) == "output-is-input"


def test_output_is_never_what_an_input_links_to(merge, tmp_path):
    (tmp_path / "linked").mkdir()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "linked" / name).symlink_to(tmp_path / "in/base" / name)
    assert refusal(merge, "in/base", tmp_path, base=tmp_path / "linked", force=True) == "output-is-input"
    merge("out", base=tmp_path / "linked")
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    "precious", ["optimizer.pt", "global_step5/x", "checkpoint-1/x", ".git/HEAD", "a/b/c/optimizer.bin"]
)
def test_force_spares_training_state(precious, merge, tmp_path):
    path = write_adapter(tmp_path / "out") / precious
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    assert refusal(merge, "out", tmp_path, force=True) == "output-protected"


def test_force_replaces_only_a_finished_output(merge, tmp_path):
    (tmp_path / "out").mkdir()
    merge("out")
    assert refusal(merge, "out", tmp_path) == "output-exists"
    merge("out", force=True, max_shard_size="1KB")
    assert "model.safetensors" not in os.listdir(tmp_path / "out")
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/chapter.tex").touch()
    assert refusal(merge, "thesis", tmp_path, force=True) == "output-protected"


def test_files_get_the_umasks_mode(merge, tmp_path):
    previous = os.umask(0o027)
    try:
        merge("out")
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o640}
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o750


def test_same_bytes_without_linuxs_calls(merge, monkeypatch, tmp_path):
    merge("usual")

    def across_devices(*_):
        raise OSError(errno.EXDEV, "")

    monkeypatch.setattr(os, "copy_file_range", across_devices, raising=False)
    merge("other-device")
    for name in ("copy_file_range", "posix_fadvise", "sched_getaffinity", "O_DIRECT"):
        monkeypatch.delattr(os, name, raising=False)
    merge("portable")
    assert (
        snapshot(tmp_path / "usual") == snapshot(tmp_path / "other-device") == snapshot(tmp_path / "portable")
    )


ADAPTER = "adapter_config.json adapter_model.safetensors"
MODEL = "config.json model.safetensors"


def fill(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"unet": [], "tokenizer": []}')


def under(folder, names):
    return " ".join(f"{folder}/{name}" for name in names.split())


@pytest.mark.parametrize(
    ("names", "strangers"),
    [
        (f"{under('a', ADAPTER)} {under('b', ADAPTER)}", "a/ b/"),
        (f"{under('a', MODEL)} {under('b', MODEL)}", "a/ b/"),
        (f"{under('base', MODEL)} {under('adapter', ADAPTER)}", "adapter/ base/"),
        ("config.json train.bin train.py last.ckpt", "last.ckpt train.bin train.py"),
        ("one.safetensors two.safetensors thesis.tex", "one.safetensors thesis.tex two.safetensors"),
        (f"{ADAPTER} data/train.jsonl", "data/"),
        (f"{ADAPTER} {under('other', ADAPTER)}", "other/"),
        (f"{ADAPTER} {under('1_run', ADAPTER)}", "1_run/"),
        (
            f"{ADAPTER} adapter_model-best.safetensors",
            "adapter_model-best.safetensors adapter_model.safetensors",
        ),
        (f"{MODEL} adapter_model.safetensors", "adapter_model.safetensors"),
        (f"{MODEL} model.gguf model.safetensors.bak", "model.gguf model.safetensors.bak"),
        (
            f"{MODEL} .env preprocessing_data.py train_config.json",
            ".env preprocessing_data.py train_config.json",
        ),
        (
            f"model_index.json {under('unet', MODEL)} unet/notes.txt {under('lora', ADAPTER)}",
            "lora/ unet/notes.txt",
        ),
        (f"model_index.json {under('unet', MODEL)} style.safetensors", "style.safetensors"),
        ("tokenizer.json README.md", "tokenizer.json"),
    ],
)
def test_force_names_what_is_not_one_models_and_deletes_nothing(names, strangers, merge, tmp_path):
    fill(tmp_path / "out", names)
    before = snapshot(tmp_path)
    for dry_run in (True, False):
        with pytest.raises(adapterctl.OutputError) as caught:
            merge("out", force=True, dry_run=dry_run)
        assert caught.value.code == "output-protected"
        assert (
            set(strangers.split()) <= set(caught.value.details) <= {*strangers.split(), "adapter_config.json"}
        )
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "names",
    [
        f"{ADAPTER} README.md tokenizer.json chat_template.jinja training_args.bin .DS_Store",
        f"{ADAPTER} vit.safetensors non_lora_trainables.bin additional_chat_templates/tools.jinja",
        f"{MODEL} pytorch_model.bin generation_config.json LICENSE vit.safetensors vit_names.json",
        "model-00001-of-00002.safetensors model-00002-of-00002.safetensors model.safetensors.index.json",
        f"{MODEL} modules.json sentence_bert_config.json 1_Pooling/config.json {under('2_Dense', MODEL)}",
        "model_index.json unet/diffusion_pytorch_model.fp16.safetensors tokenizer/vocab.json",
        f"{under('unet', ADAPTER)} {under('text_encoder', ADAPTER)}",
        "adapters.safetensors adapter_config.json",
        "pytorch_lora_weights.safetensors",
        "style.safetensors",
        "adapter.gguf",
    ],
)
def test_force_replaces_one_model_or_adapter_in_any_layout(names, merge, tmp_path):
    fill(tmp_path / "out", names)
    assert merge("out", force=True).files == sorted(snapshot(tmp_path / "out"))


def test_force_replaces_whatever_would_be_written_again(merge, tmp_path):
    fill(tmp_path / "in/base", "modeling_own.py figures/loss.png USE_POLICY.md")
    merge("out")
    merge("out", force=True, max_shard_size="1KB")
    fill(tmp_path / "out", "figures/mine.png")
    assert refusal(merge, "out", tmp_path, force=True) == "output-protected"

    for name in ("a", "b"):
        write_adapter(tmp_path / "named" / name)
    for flags in ({}, {}, {"to": "mlx"}):
        adapterctl.remap_keys(
            tmp_path / "named", fold_scale=True, output=tmp_path / "both", force=True, **flags
        )
    assert {"a/adapters.safetensors", "b/adapters.safetensors"} < snapshot(tmp_path / "both").keys()


def test_a_dry_run_says_what_would_be_replaced(cli, merge, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write_adapter(tmp_path / "out")
    line = ["merge", "in/adapter", "--base", "in/base", "--force", "-o"]
    paths = [f"out/{name}" for name in ADAPTER.split()]
    assert all(f"would replace {path}\n" in cli(*line, "out", "-n").out for path in paths)
    assert cli(*line, "out", "-n", "--json").json["replaced_paths"] == paths
    assert cli(*line, "out", "--json", "--report", "out/report.json").json["replaced_paths"] == paths
    assert "out/report.json" in cli(*line, "out", "--json").json["replaced_paths"]
    assert [cli(*line, "x.safetensors", "--json").json["replaced_paths"] for _ in range(2)] == [
        [],
        ["x.safetensors"],
    ]


def test_output_never_shadows_an_inputs_weights(merge, tmp_path):
    merge("shards", max_shard_size="1KB")
    flags = {"base": tmp_path / "shards", "again": True}
    assert refusal(merge, "shards/model.safetensors", tmp_path, **flags) == "output-is-input"
