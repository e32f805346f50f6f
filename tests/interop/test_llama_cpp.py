"""`check --for llama.cpp` against llama.cpp's own converter and server."""

import pytest
import torch

import adapterctl
from tests.support.gguf_files import write_gguf_model
from tests.support.judges import Refused, ask_converter
from tests.support.models import VOCABULARY
from tests.support.runtimes import find_llama_checkout, llama_cpp
from tests.support.verdicts import (
    CASES,
    TIED_CASES,
    TOKENS,
    assert_agreed,
    compute_table,
    make_llama,
    save_case,
)

pytestmark = pytest.mark.interop


@pytest.fixture(scope="module")
def convert():
    checkout = find_llama_checkout()
    with ask_converter(checkout) as ask:
        yield lambda *arguments: ask("run", checkout / "convert_lora_to_gguf.py", *arguments)


def serve(model, adapter):
    """The log-probabilities of the token after the last."""
    file = write_gguf_model(model, "llama", adapter.with_name("base.gguf"))
    try:
        with llama_cpp(file, adapter, rivals=VOCABULARY) as complete:
            found = complete(TOKENS, 1)[0]["top_logprobs"]
    except AssertionError as log:
        raise Refused(log) from None
    return torch.tensor([entry["logprob"] for entry in sorted(found, key=lambda entry: entry["id"])])


@pytest.mark.parametrize("case", ["rslora", "ranks", "alphas", "embedding", "head"])
def test_our_own_conversion_passes_and_is_right(case, tmp_path):
    model, base, output = make_llama(), tmp_path / "base", tmp_path / "lora.gguf"
    model.save_pretrained(base)
    tables = compute_table(save_case(model, case, tmp_path / "peft"))[-1], compute_table(model)[-1]
    adapterctl.remap_keys(tmp_path / "peft", to="gguf", base=base, output=output)
    assert adapterctl.check(output, base=base, for_="llama.cpp", strict=True).ok
    assert_agreed("llama.cpp", output, base, lambda: serve(model, output), *tables)


@pytest.mark.parametrize(("case", "tied"), [*((c, False) for c in CASES), *((c, True) for c in TIED_CASES)])
def test_check_agrees(convert, case, tied, tmp_path):
    model, base, adapter = make_llama(tie_word_embeddings=tied), tmp_path / "base", tmp_path / "adapter"
    model.save_pretrained(base)
    expected = compute_table(save_case(model, case, adapter))[-1]

    def run():
        convert(adapter, "--base", base, "--outfile", tmp_path / "lora.gguf", "--outtype", "f32")
        return serve(model, tmp_path / "lora.gguf")

    assert_agreed("llama.cpp", adapter, base, run, expected, compute_table(model)[-1])
