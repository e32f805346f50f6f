"""Every writer on inputs as people keep them: with side files, leftovers and a header."""

import json

import peft
import pytest
import transformers as tf
from safetensors import safe_open
from safetensors.torch import save_file

import adapterctl
from tests.support import multimodal
from tests.support.accounting import assert_accounted
from tests.support.faithful import assert_faithful
from tests.support.files import read_tensors, write_adapter, write_base
from tests.support.live_models import tokenizer
from tests.support.models import lora, save_pair, tiny_model, trained

FOR_LOADERS = {
    "modules.json": "[]",
    "sentence_bert_config.json": '{"max_seq_length": 77}',
    "config_sentence_transformers.json": '{"prompts": {"query": "query: "}}',
    "1_Pooling/config.json": '{"pooling_mode": "cls"}',
    "chat_template.jinja": "{{ messages }}",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
    "preprocessor_config.json": "{}",
    "tokenization_mine.py": "",
}
NEVER_CARRIED = (
    *(".gitattributes", "trainer_state.json", "runs/events", "model.onnx", "notes.txt~"),
    *(f"model.safetensors.{end}" for end in ("bak", "crdownload", "part", "1", "Ab3dEf9a")),
    *("Unconfirmed 1234.crdownload", "config.json.orig", "1_Pooling/config.json.bak"),
)
HEADER = {"format": "pt", "modelspec.title": "Ink", "modelspec.hash_sha256": "0x1", "config": '{"a": 1}'}


def write_files(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def cluttered(folder):
    (weights,) = (path for path in folder.glob("*.safetensors") if path.stem != "vit")
    save_file({name: tensor.clone() for name, tensor in read_tensors(weights).items()}, weights, HEADER)
    tokenizer().save_pretrained(folder)
    write_files(folder, FOR_LOADERS | dict.fromkeys((*NEVER_CARRIED, "data/train.jsonl", "README.md"), "x"))
    return folder


def header(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def cases(folder):
    """Each way to write: a call that returns the report, its inputs, the live model and the base."""
    model, out = tiny_model(), folder / "out"
    base, adapter, live = save_pair(folder, model, lora())
    cluttered(base), cluttered(adapter)

    def simple(writer, source=adapter, expected=live, **options):
        inputs = [source, base] if writer is adapterctl.merge else [source]
        return writer(source, output=out, **options), inputs, expected, model

    def combine():
        live.save_pretrained(folder / "other")
        write_files(cluttered(folder / "other"), {"LICENSE": "other", "README.md": "other"})
        inputs = [adapter, folder / "other"]
        return adapterctl.combine([(path, 0.5) for path in inputs], output=out), inputs, live, model

    def difference():
        trained(model, lora()).merge_and_unload().save_pretrained(folder / "tuned")
        return simple(adapterctl.extract, cluttered(folder / "tuned"), base=base, rank=2)

    def tower(save, **options):
        seeing = multimodal.tiny_multimodal("llava")
        tuned = multimodal.tuned(seeing)
        source = cluttered(save(tuned, folder / "run"))
        return adapterctl.split_vit(source, output=out, **options), [source], tuned, seeing

    def prefix(**options):
        prefixed = trained(model, peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"))
        prefixed.save_pretrained(folder / "prefix")
        report = adapterctl.load_prefix(cluttered(folder / "prefix"), base=base, output=out, **options)
        return report, [folder / "prefix"] if options else [folder / "prefix", base], prefixed, model

    return {
        "merge": lambda: simple(adapterctl.merge, base=base),
        "merge-by-peft": lambda: simple(adapterctl.merge, base=base, engine="model"),
        "resize": lambda: simple(adapterctl.resize, rank=2),
        "combine": combine,
        "remap": lambda: simple(adapterctl.remap_keys, base=base),
        "remap-by-rule": lambda: simple(adapterctl.remap_keys, rename={"lora_A": "lora_A"}),
        "remap-model": lambda: simple(adapterctl.remap_keys, base, model),
        "extract": lambda: simple(adapterctl.extract, cluttered(multimodal.save_whole(live, folder / "run"))),
        "extract-difference": difference,
        "split": lambda: tower(multimodal.save_whole),
        "join": lambda: tower(multimodal.save_with_tower, join=True),
        "prefix": prefix,
        "prefix-alone": lambda: prefix(to="peft"),
    }


@pytest.mark.parametrize(
    "case",
    [
        *("merge", "merge-by-peft", "resize", "combine", "remap", "remap-by-rule", "remap-model", "extract"),
        *("extract-difference", "split", "join", "prefix", "prefix-alone"),
    ],
)
def test_the_output_computes_the_same_and_nothing_is_lost_unsaid(case, tmp_path):
    report, inputs, expected, base = cases(tmp_path)[case]()
    assert_faithful(report, inputs, expected, base)
    out = tmp_path / ("out/adapter" if case == "prefix" else "out")
    assert {name: (out / name).read_text() for name in FOR_LOADERS} == FOR_LOADERS
    assert not [name for name in NEVER_CARRIED if (out / name).exists()]
    assert not (out / "data").exists()
    written = header(next(out.glob("*model.safetensors")))
    assert "modelspec.hash_sha256" not in written
    assert (written.get("modelspec.title") == "Ink") == (case != "extract-difference")


def test_the_assertion_notices_a_lost_file_and_a_lost_header_entry(tmp_path):
    report, inputs, _, _ = cases(tmp_path)["resize"]()
    for listing, name in (
        (report.left_out_files, "data/"),
        (report.left_out_header, "modelspec.hash_sha256"),
    ):
        reason = listing.pop(name)
        with pytest.raises(AssertionError):
            assert_accounted(report, *inputs)
        listing[name] = reason


def test_a_merge_into_one_file_keeps_the_header_and_names_the_rest(cli, tmp_path):
    base, adapter, live = save_pair(tmp_path, tiny_model(), lora())
    inputs, out = [cluttered(adapter), cluttered(base)], tmp_path / "out.safetensors"
    report = adapterctl.merge(adapter, base=base, output=out)
    assert_faithful(report, inputs, live, tiny_model())
    entries = header(out)
    assert entries.pop("adapterctl_receipt")
    assert entries == {key: text for key, text in HEADER.items() if "hash" not in key}
    assert report.left_out_files["tokenizer.json"] == "the output is one file" and not report.copied_files
    shown = cli("merge", adapter, "--base", base / "model.safetensors", "-o", out, "--force").out
    assert shown.count("left out") == 1


@pytest.mark.parametrize("target", ["out.safetensors", "out"])
def test_settings_in_a_header_do_not_outlive_the_tensors_they_describe(target, tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    weights = adapter / "adapter_model.safetensors"
    save_file(
        {n: t.clone() for n, t in read_tensors(weights).items()}, weights, {"lora_alpha": "4", "a": "b"}
    )
    report = adapterctl.resize(adapter, rank=1, output=tmp_path / target)
    written = header(next(tmp_path.glob(target if "." in target else "out/*.safetensors")))
    assert written["a"] == "b" and "lora_alpha" not in written
    assert list(report.left_out_header) == ["lora_alpha"]


def test_the_adapters_embedding_layers_replace_all_of_the_bases(tmp_path):
    base, adapter = write_base(tmp_path / "base"), write_adapter(tmp_path / "adapter")
    write_files(base, FOR_LOADERS | {"2_Dense/model.safetensors": "old"})
    write_files(adapter, {"modules.json": "[1]", "2_Dense/pytorch_model.bin": "trained"})
    report = adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    assert [path.name for path in (tmp_path / "out/2_Dense").iterdir()] == ["pytorch_model.bin"]
    assert {"2_Dense/model.safetensors", "sentence_bert_config.json"} <= report.left_out_files.keys()
    (tmp_path / "out/2_Dense/pytorch_model.bin").unlink()
    (finding,) = adapterctl.check(adapter, base=base, merged=tmp_path / "out").findings
    assert (finding.code, finding.details) == ("side-file-lost", ["2_Dense/pytorch_model.bin"])


def test_the_adapters_image_settings_win_over_those_nested_in_the_bases_processor(tmp_path):
    base, adapter = write_base(tmp_path / "base"), write_adapter(tmp_path / "adapter")
    nested = {"image_processor": {"crop_size": 8}, "patch_size": 4}
    write_files(base, {"processor_config.json": json.dumps(nested)})
    write_files(adapter, {"preprocessor_config.json": '{"crop_size": 12}'})
    adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    assert tf.ImageProcessingMixin.get_image_processor_dict(tmp_path / "out")[0]["crop_size"] == 12
