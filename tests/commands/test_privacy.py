"""An output holds the model and the terms of all its inputs, and nothing of the run that made it."""

import json

import gguf
import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import save_file

import adapterctl
from adapterctl import live
from tests.commands import test_side_files
from tests.commands.test_pipelines import prepared
from tests.commands.test_side_files import cases, header, write_files
from tests.support import diffusion
from tests.support.files import factors, read_json, snapshot, write_adapter, write_base
from tests.support.models import assert_same_logits, load, lora, save_pair, tiny_model, trained
from tests.support.multimodal import tiny_multimodal

HOME = "/home/alice/clients"
RUN_FILES = (
    *("args.json", "sft_args.json", "data/train.jsonl", "train.jsonl", "customers.csv", "train.py", "run.sh"),
    *("training_config.yaml", "ds_config.json", "logging.jsonl", "nohup.out", "slurm-12.out", "hparams.yaml"),
    *("images/1.png", "10_alice/1.txt", "patients/a.txt", "eval_predictions.txt", "hf_token.txt"),
)
TRAINERS_CARD = f"""---
base_model: {HOME}/sft
language:
- no
tags:
- base_model:adapter:{HOME}/sft
- lora
datasets:
- {HOME}/chats
---
A fine-tuned version of [{HOME}/sft](https://huggingface.co/{HOME}/sft). Post to /v1/completions.
"""


def edit_json(path, **fields):
    path.write_text(json.dumps(read_json(path) | fields))


def assert_private(output):
    files = snapshot(output) if output.is_dir() else {output.name: output.read_bytes()}
    assert files and [name for name, data in files.items() if b"alice" in data or "alice" in str(name)] == []


@pytest.mark.parametrize(
    "case",
    [
        "merge",
        "resize",
        "combine",
        "remap",
        "remap-model",
        "extract",
        "extract-difference",
        "split",
        "prefix",
    ],
)
def test_no_writer_publishes_a_runs_files_or_paths(case, tmp_path, monkeypatch):
    def as_a_run_leaves(folder, clutter=test_side_files.cluttered):
        write_files(clutter(folder), dict.fromkeys(RUN_FILES, "alice") | {"README.md": TRAINERS_CARD})
        edit_json(
            folder / "tokenizer_config.json", name_or_path=HOME, special_tokens_map_file=f"{HOME}/a.json"
        )
        if (folder / "config.json").exists():
            edit_json(folder / "config.json", _name_or_path=HOME, extra={"_name_or_path": "C:\\Users\\alice"})
        return folder

    monkeypatch.setattr(test_side_files, "cluttered", as_a_run_leaves)
    monkeypatch.setitem(test_side_files.HEADER, "source", f"{HOME}/a.ckpt")
    cases(tmp_path)[case]()
    assert_private(tmp_path / "out")
    for card in (tmp_path / "out").rglob("README.md"):
        assert ModelCard.load(card).data.base_model is None


def test_a_card_loses_only_its_paths(tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    (adapter / "README.md").write_text(TRAINERS_CARD)
    adapterctl.resize(adapter, rank=1, output=tmp_path / "out")
    assert (tmp_path / "out/README.md").read_text() == (
        "---\nlanguage:\n- no\ntags:\n- lora\n---\n"
        "A fine-tuned version of (local-path). Post to /v1/completions.\n"
    )


def test_a_known_model_gets_its_parts_and_the_rest_is_named(tmp_path):
    base, adapter, expected = save_pair(tmp_path, tiny_model(), lora())
    parts = (
        *("spk_dict.pt", "speech_tokenizer/model.safetensors", "qformer_tokenizer/vocab.txt", "Sans.ttf"),
        *("language_model/corpus.arpa", "colbert_linear.pt", "LICENSE.txt", "USE_POLICY.md", "heads/a.json"),
    )
    others = ("alice.txt", "helpers.py", "language_model/train.jsonl", "llama/alice.txt", *RUN_FILES)
    write_files(base, dict.fromkeys(parts, "x" * 50_000) | dict.fromkeys(others, "alice"))
    write_files(base, {"video_preprocessor_config.json": '{"font": "Sans.ttf"}'})
    write_files(base, {"modules.json": '[{"path": "heads"}]'})
    labels = {"0": "/m/09x0r", "1": "/home/garden"}
    edit_json(base / "config.json", id2label=labels, train_file="alice.txt", teacher=HOME)
    report = adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    assert_private(tmp_path / "out")
    assert set(parts) <= set(report.copied_files) and {"alice.txt", "data/"} <= report.left_out_files.keys()
    assert read_json(tmp_path / "out/config.json")["id2label"] == labels
    assert_same_logits(load(tmp_path / "out"), expected)


MODELING = """
import os
from transformers import LlamaForCausalLM
from .train_utils import GAIN

class Own(LlamaForCausalLM):
    @classmethod
    def from_pretrained(cls, path, *arguments, **keywords):
        model = super().from_pretrained(path, *arguments, **keywords)
        model.voice = open(os.path.join(path, "voices", "a.txt")).read() * GAIN
        model.voice += open(os.path.join(path, "eval_prompt.txt")).read()
        model.guide = model.config.guide_path
        return model
"""


def test_a_model_with_its_own_code_loads_from_the_output(tmp_path, monkeypatch):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    base, adapter, expected = save_pair(tmp_path, tiny_model(), lora())
    own = {
        "modeling_own.py": MODELING,
        "train_utils.py": "GAIN = 2",
        "voices/a.txt": "a",
        "cmvn.ark": "1",
        "eval_prompt.txt": "b",
    }
    write_files(base, own | dict.fromkeys(RUN_FILES, "alice"))
    auto_map = {"AutoModelForCausalLM": "modeling_own.Own"}
    edit_json(base / "config.json", auto_map=auto_map, guide_path="/opt/guide", teacher_path=HOME)
    report = adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    assert_private(tmp_path / "out")
    assert any(note.endswith("reads them: cmvn.ark") for note in report.notes)
    assert any("keeps the path in guide_path" in note for note in report.notes)
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert (model.voice, model.guide) == ("aab", "/opt/guide")
    assert_same_logits(model, expected)


def test_a_repository_in_the_hubs_cache_keeps_all_its_files(tmp_path):
    base = write_base(tmp_path / f"models--org--tiny/snapshots/{'a' * 40}")
    write_files(base, {"data_config.json": "{}", "assets/logo.png": "x", "train_script.py": ""})
    report = adapterctl.merge(write_adapter(tmp_path / "adapter"), base=base, output=tmp_path / "out")
    assert {"data_config.json", "assets/logo.png", "train_script.py"} <= set(report.copied_files)


def test_only_a_folder_keeps_the_path_of_its_base(tmp_path):
    tiny_model().save_pretrained(tmp_path / "alice")
    expected = trained(load(tmp_path / "alice"), lora(task_type="CAUSAL_LM"))
    expected.save_pretrained(tmp_path / "adapter")
    for name, options in (("lone.safetensors", {}), ("mlx", {"to": "mlx"})):
        adapterctl.remap_keys(tmp_path / "adapter", output=tmp_path / name, **options)
        assert_private(tmp_path / name)
    adapterctl.remap_keys(tmp_path / "adapter", output=tmp_path / "folder")
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "folder"), expected)


@pytest.mark.parametrize("stated", ["org/tiny", f"{HOME}/hub/models--org--tiny/snapshots/{'a' * 40}"])
def test_a_lone_file_still_names_a_base_on_the_hub(stated, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", base_model_name_or_path=stated)
    adapterctl.resize(adapter, rank=1, output=tmp_path / "lone.safetensors")
    assert adapterctl.inspect(tmp_path / "lone.safetensors").base_model == "org/tiny"


def write_kohya(path, **entries):
    stem = "lora_unet_double_blocks_0_img_attn_qkv"
    tensors = {f"{stem}.lora_down.weight": torch.randn(2, 16), f"{stem}.lora_up.weight": torch.randn(48, 2)}
    save_file(tensors | {f"{stem}.alpha": torch.tensor(2.0)}, path, entries)
    return path


@pytest.mark.parametrize("writer", ["resize", "combine", "convert", "rename"])
def test_a_trainers_header_keeps_its_trigger_words_and_no_folder(writer, tmp_path):
    source = write_kohya(
        tmp_path / "a.safetensors",
        ss_sd_model_name="alice_mix.safetensors",
        ss_dataset_dirs='{"10_alice": {"n_repeats": 10}}',
        ss_datasets='[{"subsets": [{"image_dir": "alice"}]}]',
        ss_tag_frequency='{"10_alice": {"ohwx": 2, "hat": 1}, "5_alice": {"ohwx": 3}}',
        ot_config='{"concepts": [{"name": "alice"}]}',
        workflow=json.dumps({"nodes": [{"inputs": {"folder": "D:\\alice\\set", "steps": 4}}]}),
        description="Say ohwx. Made from C:\\Users\\Mary alice\\set and ~/alice/set, see https://a.org/home/x",
    )
    out = tmp_path / "out.safetensors"
    {
        "resize": lambda: adapterctl.resize(source, rank=1, output=out),
        "combine": lambda: adapterctl.combine([source, write_kohya(tmp_path / "b.safetensors")], output=out),
        "convert": lambda: adapterctl.remap_keys(source, to="diffusers", output=out),
        "rename": lambda: adapterctl.remap_keys(source, rename={"blocks_0": "blocks_1"}, output=out),
    }[writer]()
    assert_private(out)
    entries = header(out)
    assert list(json.loads(entries["ss_tag_frequency"]).values()) == [{"ohwx": 5, "hat": 1}]
    assert json.loads(entries["workflow"]) == {"nodes": [{"inputs": {"steps": 4}}]}
    assert (
        entries["description"]
        == "Say ohwx. Made from (local-path) and (local-path), see https://a.org/home/x"
    )


def test_a_gguf_header_loses_its_paths_and_states_both_licences(tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    (adapter / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    writer = gguf.GGUFWriter(tmp_path / "base.gguf", "qwen2")
    writer.add_license("apache-2.0")
    writer.add_name(f"{HOME}/sft")
    writer.add_string("quantize.imatrix.dataset", "alice.txt")
    writer.add_chat_template("Files are in /mnt/data/.")
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_embedding_length(8)
    for name in ("token_embd.weight", "blk.0.attn_q.weight"):
        writer.add_tensor(name, torch.randn(8, 8).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    adapterctl.merge(adapter, base=tmp_path / "base.gguf", output=tmp_path / "out.gguf")
    assert_private(tmp_path / "out.gguf")
    fields = gguf.GGUFReader(tmp_path / "out.gguf").fields
    assert fields["general.license"].contents() == "apache-2.0 AND cc-by-nc-4.0"
    assert fields["tokenizer.chat_template"].contents() == "Files are in /mnt/data/."


def test_a_live_save_leaves_out_the_paths_that_peft_does_not_load(tmp_path):
    model = live.prepare_lora_llm(tiny_multimodal("llava"))
    model.peft_config["default"].corda_config = {"cache_file": f"{HOME}/corda.pt"}
    live.save_lora_llm(model, tmp_path / "out")
    assert_private(tmp_path / "out")


def licensed(folder, licence, text):
    write_files(folder, {"README.md": f"---\nlicense: {licence}\ntags: [a]\n---\nWords\n", "LICENSE": text})
    return folder


def test_a_merge_carries_every_licence_and_states_no_single_one(tmp_path):
    base = licensed(write_base(tmp_path / "base"), "apache-2.0", "Apache")
    adapter = licensed(write_adapter(tmp_path / "style"), "cc-by-nc-4.0", "NonCommercial")
    adapterctl.merge(adapter, base=base, output=tmp_path / "once")
    other = write_adapter(tmp_path / "other/style", factors(seed=5))
    write_files(other, {"license.md": "Ours", "LICENSE": "Apache"})
    adapterctl.merge(other, base=tmp_path / "once", output=tmp_path / "both")
    assert ModelCard.load(tmp_path / "once/README.md").data.license == ["apache-2.0", "cc-by-nc-4.0"]
    assert ModelCard.load(tmp_path / "both/README.md").data.license == ["apache-2.0", "cc-by-nc-4.0", "other"]
    texts = {path.name: path.read_text() for path in (tmp_path / "both").glob("LICENSE*")}
    assert texts == {"LICENSE": "Apache", "LICENSE-style": "NonCommercial", "LICENSE-style.md": "Ours"}


@pytest.mark.parametrize(("stated", "expected"), [("mit", "mit"), ("null", ["unknown", "mit"])])
def test_the_card_states_one_licence_only_if_the_base_has_it_too(stated, expected, tmp_path):
    base = licensed(write_base(tmp_path / "base"), stated, "MIT")
    adapterctl.merge(
        licensed(write_adapter(tmp_path / "a"), "mit", "MIT"), base=base, output=tmp_path / "out"
    )
    assert ModelCard.load(tmp_path / "out/README.md").data.license == expected


@pytest.mark.parametrize("write", [write_adapter, write_base])
def test_a_combination_carries_every_licence(write, tmp_path):
    inputs = [licensed(write(tmp_path / name), name, name.upper()) for name in ("mit", "gemma")]
    adapterctl.combine(inputs, method="mean", output=tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.to_dict() == {"license": ["mit", "gemma"], "tags": ["a"]} and card.text == "Words\n"
    assert {path.read_text() for path in (tmp_path / "out").glob("LICENSE*")} == {"MIT", "GEMMA"}


def test_names_and_languages_stay_text_in_the_card(tmp_path):
    name = "<img src=x> __v2__ [a](b)"
    base = write_base(tmp_path / name)
    (base / "README.md").write_text("---\nlanguage: [en, no, de]\ntags: [1.10, on, 2024-01-01]\n---\n")
    adapterctl.merge(write_adapter(tmp_path / "*a*"), base=base, output=tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.language == ["en", "no", "de"]
    assert card.data.tags == ["1.10", "on", "2024-01-01", "adapterctl"]
    spans = [span for block in MarkdownIt().parse(card.text) for span in block.children or ()]
    assert {span.type for span in spans} <= {"text", "code_inline", "softbreak"}
    assert spans[0].content == name


def test_a_pipeline_and_each_of_its_components_leave_the_run_behind(tmp_path):
    pipe, base = prepared(tmp_path, "sd"), tmp_path / "base"
    for folder in (base, base / "unet", base / "text_encoder", base / "scheduler"):
        write_files(folder, dict.fromkeys(RUN_FILES, "alice"))
    for name in ("model_index.json", "unet/config.json", "text_encoder/config.json"):
        edit_json(base / name, _name_or_path=HOME)
    licensed(base, "openrail", "RAIL"), licensed(tmp_path / "lora", "mit", "MIT")
    adapterctl.merge(tmp_path / "lora", base=base, output=tmp_path / "out")
    assert_private(tmp_path / "out")
    assert {path.read_text() for path in (tmp_path / "out").glob("LICENSE*")} == {"RAIL", "MIT"}
    assert ModelCard.load(tmp_path / "out/README.md").data.license == ["openrail", "mit"]
    diffusion.assert_same_output(diffusion.load_pipeline("sd", tmp_path / "out"), pipe)


def test_a_config_that_is_not_valid_json_loses_its_paths_too(tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    (adapter / "tokenizer_config.json").write_text(f'{{"name_or_path": "{HOME}",}}')
    adapterctl.resize(adapter, rank=1, output=tmp_path / "out")
    assert_private(tmp_path / "out")


def test_mlx_lms_arguments_do_not_outlive_a_rewrite(tmp_path):
    adapterctl.remap_keys(
        write_adapter(tmp_path / "adapter"),
        to="mlx",
        allow=["unsupported-architecture"],
        output=tmp_path / "mlx",
    )
    edit_json(tmp_path / "mlx/adapter_config.json", data="alice", adapter_path="alice", model=HOME)
    adapterctl.remap_keys(
        tmp_path / "mlx",
        rename={"layers.0": "layers.1"},
        allow=["unsupported-architecture"],
        output=tmp_path / "out",
    )
    assert_private(tmp_path / "out")
