import errno
import json
import os

import peft
import pytest
import tokenizers
import transformers
from safetensors.torch import save_file

import adapterctl
from adapterctl.commands.options import list_input_paths
from adapterctl.storage.local import LocalOutput
from tests.support.accounting import WRITERS
from tests.support.files import factors, read_json, snapshot, write_adapter, write_base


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
SHARDS = "model-00001-of-00002.safetensors model-00002-of-00002.safetensors"
CONTENTS = {
    "model.safetensors.index.json": {"weight_map": dict(enumerate(SHARDS.split()))},
    "modules.json": [{"path": path} for path in ("", "1_Pooling", "2_Dense")],
    "adapterctl_receipt.json": {"files": [*MODEL.split(), "adapterctl_receipt.json"]},
    "table.json": {"schema": {"fields": []}, "data": []},
    "report.json": {
        "schema": 1,
        "command": "resize",
        "ok": True,
        "error": 0.1,
        "files": ["x"],
        "replaced_paths": [],
    },
}


def fill(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(CONTENTS.get(name, {"unet": [], "tokenizer": []})))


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
        (f"{ADAPTER} adapter_model-best.safetensors", "adapter_model-best.safetensors"),
        (
            f"{ADAPTER} judge_prompt.jinja table.json report.json",
            "judge_prompt.jinja table.json report.json",
        ),
        (f"{ADAPTER} vocab.txt tokenizer_notes.json x.tiktoken", "vocab.txt tokenizer_notes.json x.tiktoken"),
        (
            f"{ADAPTER} LICENSE_ideas.docx my_processor_config.json",
            "LICENSE_ideas.docx my_processor_config.json",
        ),
        (f"{ADAPTER} __pycache__/notes.txt a/lost+found/x", "__pycache__/notes.txt a/"),
        (f"{ADAPTER} additional_chat_templates/notes.txt", "additional_chat_templates/notes.txt"),
        (f"{MODEL} modules.json 3_Results/config.json", "3_Results/"),
        (f"{MODEL} adapterctl_receipt.json LICENSE tokenizer.json", "LICENSE tokenizer.json"),
        (
            f"{SHARDS} model.safetensors.index.json model-00001-of-00009.safetensors",
            "model-00001-of-00009.safetensors",
        ),
        ("style.safetensors", "style.safetensors"),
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
        f"{SHARDS} model.safetensors.index.json",
        f"{MODEL} modules.json sentence_bert_config.json 1_Pooling/config.json {under('2_Dense', MODEL)}",
        "model_index.json unet/diffusion_pytorch_model.fp16.safetensors tokenizer/vocab.json",
        f"{under('unet', ADAPTER)} {under('text_encoder', ADAPTER)}",
        "adapters.safetensors adapter_config.json",
        "pytorch_lora_weights.safetensors",
        "lora.safetensors ._lora.safetensors",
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
    for flags in ({}, {}, {"to": "mlx", "allow": ["unsupported-architecture"]}):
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


@pytest.fixture
def refused(cli, merge, monkeypatch, tmp_path):
    """Runs a command line that must change nothing, and gives its error's code."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        before = snapshot(tmp_path)
        done = cli(*line.split(), "--json")
        assert done.status == 1 and snapshot(tmp_path) == before
        return done.json["error"]["code"]

    return run


@pytest.mark.parametrize(
    "line",
    [
        "remap-keys in/adapter --fold-scale --config o/adapter_config.json",
        "remap-keys in/adapter --fold-scale --config o",
        "remap-keys in/adapter --rules o/README.md",
        "resize in/adapter --rank 1 --config link.json",
        "combine in/adapter:2 in/adapter --config o/adapter_config.json",
        "merge in/adapter --base in/base --tokenizer o",
    ],
)
def test_whatever_a_flag_names_is_an_input(line, refused, tmp_path):
    write_adapter(tmp_path / "o")
    (tmp_path / "o/README.md").write_text('{"rename": {"q_proj": "k_proj"}}')
    (tmp_path / "o/tokenizer_config.json").write_text("{}")
    (tmp_path / "link.json").symlink_to("o/adapter_config.json")
    assert refused(f"{line} -o o --force") == "output-is-input"


def test_each_flag_that_takes_a_path_is_an_input_or_an_output():
    for name in WRITERS:
        options = getattr(adapterctl, name).options_type.describe()
        paths = {
            o.name for o in options if o.positional or (o.flag and o.flag.metavar in ("PATH", "FILE", "DIR"))
        }
        inputs = set(list_input_paths(options, {o.name: o.name for o in options}))
        assert inputs == paths - {"output", "base_out", "modelfile"}


@pytest.mark.parametrize("output", ["in/base", "in", "in/base/model.safetensors"])
@pytest.mark.parametrize(
    "line",
    [
        "resize named --rank 1",
        "remap-keys named --fold-scale",
        "merge named --base other",
        "merge lone/x.safetensors --base other --config named",
        "merge header.safetensors --base other",
    ],
)
def test_the_base_that_a_config_names_is_an_input(line, output, refused, tmp_path):
    named = write_adapter(tmp_path / "named", base_model_name_or_path="in/base")
    (tmp_path / "lone").mkdir()
    save_file(factors(), "lone/x.safetensors")
    save_file(
        factors(), "header.safetensors", {"adapter_config": (named / "adapter_config.json").read_text()}
    )
    write_base(tmp_path / "other")
    assert refused(f"{line} -o {output} --force") == "output-is-input"


@pytest.mark.parametrize("output", ["in/base", "merged", "merged.safetensors", "pipeline"])
@pytest.mark.parametrize(
    "line", ["resize in/adapter --rank 1", "remap-keys style.safetensors --rename q_=k_"]
)
def test_an_adapter_never_replaces_a_model(line, output, merge, refused, tmp_path):
    merge("merged", max_shard_size="1KB")
    merge("merged.safetensors")
    fill(tmp_path / "pipeline", "model_index.json unet/diffusion_pytorch_model.safetensors")
    save_file(factors(), "style.safetensors")
    assert refused(f"{line} -o {output} --force") == "output-protected"


def test_nothing_is_replaced_through_a_link(merge, refused, tmp_path):
    (tmp_path / "scratch").mkdir()
    for link, target in {
        "latest.safetensors": "v1.safetensors",
        "gone.safetensors": "x",
        "latest": "scratch",
    }.items():
        (tmp_path / link).symlink_to(target)
    merge("v1.safetensors")
    assert merge("latest").files == sorted(os.listdir("scratch"))
    for link in ("latest.safetensors", "gone.safetensors", "latest", "latest/"):
        assert refused(f"merge in/adapter:2 --base in/base -o {link} --force") == "output-protected"

    (write_adapter(tmp_path / "out") / "README.md").symlink_to("../v1.safetensors")
    before = (tmp_path / "v1.safetensors").read_bytes()
    merge("out", force=True)
    assert (tmp_path / "v1.safetensors").read_bytes() == before and not os.path.islink("out/README.md")


def test_a_report_replaces_only_a_report_that_is_no_input(cli, refused, tmp_path):
    fill(tmp_path, "table.json")
    (tmp_path / "in/base/merges.txt").touch()
    assert cli("inspect", "in/adapter", "--report", "r.json").status == 0
    assert refused("inspect in/adapter --report table.json") == "output-exists"
    assert refused("inspect in/adapter --config r.json --report r.json") == "output-is-input"
    assert refused("inspect in/adapter --base in/base --report in/base/merges.txt") == "output-is-input"
    assert [cli("inspect", "in/adapter", "--report", "in/adapter/r.json").status for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("mode", [0o700, 0o2770])
def test_an_output_keeps_its_mode_and_group(mode, merge, tmp_path):
    group = 4321 if os.geteuid() == 0 else os.getgroups()[-1]
    folder, file = tmp_path / "out", tmp_path / "out.safetensors"
    folder.mkdir()
    file.touch()
    for path, wanted in ((folder, mode), (file, mode & 0o660)):
        os.chown(path, -1, group)
        path.chmod(wanted)
        for _ in range(2):
            merge(path.name, force=True)
            assert (path.stat().st_mode & 0o7777, path.stat().st_gid) == (wanted, group)
    assert {path.stat().st_gid for path in folder.iterdir()} == {group if mode & 0o2000 else os.getegid()}


def test_lost_and_found_stays(merge, tmp_path):
    fill(tmp_path / "out", "lost+found/#12")
    merge("out")
    assert (tmp_path / "out/lost+found/#12").exists()


@pytest.mark.parametrize("is_mount", [False, True])
def test_a_file_that_arrives_during_the_commit_stays(is_mount, merge, monkeypatch, tmp_path):
    commit, old = LocalOutput.commit, snapshot(write_adapter(tmp_path / "out"))

    def arrive_first(*arguments):
        (tmp_path / "out/notes.txt").write_text("new")
        commit(*arguments)

    monkeypatch.setattr(LocalOutput, "commit", arrive_first)
    monkeypatch.setattr(os.path, "ismount", lambda path: is_mount)
    with pytest.raises(adapterctl.OutputError, match=r"notes\.txt"):
        merge("out", force=True)
    assert snapshot(tmp_path / "out") == old | {"notes.txt": b"new"}


def test_a_receipt_accounts_for_files_that_no_loader_names(merge, tmp_path):
    fill(tmp_path / "in/base", "modeling_own.py LICENSE-MODEL")
    report = merge("out")
    assert read_json(tmp_path / "out/adapterctl_receipt.json")["files"] == report.files
    assert "LICENSE-MODEL" in report.files
    merge("out", base=write_base(tmp_path / "other"), force=True)
    assert "LICENSE-MODEL" not in os.listdir(tmp_path / "out")


def test_force_replaces_what_transformers_and_peft_save(merge, tmp_path):
    config = transformers.LlamaConfig(
        hidden_size=8, intermediate_size=12, num_hidden_layers=1, num_attention_heads=2, vocab_size=16
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path / "model", max_shard_size="1KB")
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(tmp_path / "lora")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template={"default": "a", "tools": "b"}
    )
    for name in ("model", "lora"):
        tokenizer.save_pretrained(tmp_path / name)
        old = sorted(str(tmp_path / name / path) for path in snapshot(tmp_path / name))
        assert merge(name, force=True).replaced_paths == old
