from accelerate.state import AcceleratorState

from adapterctl import live
from tests.support.docs import ROOT, run_examples
from tests.support.live_models import flux, llava, save_base
from tests.support.models import lora, trained


def test_the_examples_run(tmp_path):
    llava().save_pretrained(tmp_path / "llava")
    flux(adapters=False).save_pretrained(tmp_path / "flux")
    base = save_base(tmp_path / "base")
    for seed, name in enumerate(("chat", "code")):
        trained(base, lora(), seed).save_pretrained(tmp_path / name)
    try:
        assert run_examples("docs/live.md", tmp_path) == 4
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert (tmp_path / "checkpoint-1/style/pytorch_lora_weights.safetensors").is_file()


def test_every_function_is_in_the_manual():
    page = (ROOT / "docs/live.md").read_text()
    assert [name for name in live.__all__ if name.islower() and f"`{name}`" not in page] == []
