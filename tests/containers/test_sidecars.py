"""Our list of the files that loaders read, held against the libraries that read them."""

import re
from pathlib import Path

import diffusers
import pytest
import transformers as tf

from adapterctl.containers.sidecars import LICENCE_FILE, TOKENIZER_FILE, is_library_file, is_run_file


def read_sources(library, *patterns):
    root = Path(library.__file__).parent
    return "".join(path.read_text() for pattern in patterns for path in root.glob(pattern))


def test_every_file_that_a_tokenizer_of_transformers_names_is_known():
    sources = read_sources(tf, "**/tokenization_*.py")
    tables = re.findall(r"^VOCAB_FILES_NAMES = (\{.*?\})", sources, re.MULTILINE | re.DOTALL)
    names = {name for table in tables for name in re.findall(r': "(.+?)"', table)}
    assert len(names) > 20 and [name for name in names if not TOKENIZER_FILE.fullmatch(name)] == []


def test_every_file_that_a_model_or_processor_of_transformers_names_is_known():
    kinds = ("modeling", "configuration", "generation", "*processing", "feature_extraction")
    sources = read_sources(
        tf, *(f"models/*/{kind}_*.py" for kind in kinds), "utils/__init__.py", "utils/hub.py"
    )
    code = "\n".join(
        line for line in sources.splitlines() if not line.lstrip().startswith((">>>", "...", "#"))
    )
    found = re.findall(r'"([\w.{}-]+\.(?:json|jinja|pt|pth|pkl|npz|safetensors|bin|txt|yaml))"', code)
    names = {name.replace("{}", "eng") for name in found if not re.match(r"(pytorch_)?model|adapter_", name)}
    assert {"spk_dict.pt", "adapter.eng.bin", "video_preprocessor_config.json"} <= names
    assert sorted(name for name in names if not is_library_file(name)) == []


def test_every_config_of_diffusers_is_known():
    names = set(re.findall(r'_(?:name|NAME) = "(\w+\.json)"', read_sources(diffusers, "**/*.py")))
    assert "scheduler_config.json" in names and [name for name in names if not is_library_file(name)] == []


@pytest.mark.parametrize(
    "name",
    [
        "LICENSE",
        "license.md",
        "LICENSE-MODEL",
        "MODEL_LICENSE.pdf",
        "Notice.txt",
        "USE_POLICY.md",
        "COPYING",
        "LICENSE.DATA",
    ],
)
def test_a_licence_is_known_by_its_name(name):
    assert LICENCE_FILE.fullmatch(name) and not is_run_file(name)


@pytest.mark.parametrize("name", ["license_plates.txt", "license_plates/", "NOTICES.jsonl", "terms.txt"])
def test_data_about_licences_is_no_licence(name):
    assert not LICENCE_FILE.fullmatch(name)
