import json
import re
import subprocess
import sys

import pytest
from safetensors.torch import save_file

from tests.support.docs import ROOT, run_examples
from tests.support.files import read_tensors
from tests.support.live_models import save_base
from tests.support.models import load, lora, tiny_model, trained

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/merge.md", "docs/check.md", "docs/python.md"])
def test_examples_run(page, tmp_path):
    save_base(tmp_path / "llama", tiny_model().bfloat16())
    model = load(tmp_path / "llama")
    for seed, name in ((1, "run/checkpoint-500"), (1, "run/checkpoint-900"), (2, "style")):
        trained(model, lora(), seed).save_pretrained(tmp_path / name)
    log = {"log_history": [{"step": 500, "eval_loss": 1.5}]}
    (tmp_path / "run/checkpoint-500/trainer_state.json").write_text(json.dumps(log))
    compiled = tmp_path / "run/checkpoint-900/adapter_model.safetensors"
    if page != "README.md":  # The other pages show how to repair it.
        save_file({f"_orig_mod.{key}": tensor for key, tensor in read_tensors(compiled).items()}, compiled)
    assert run_examples(page, tmp_path) >= 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if path.is_file() else None
        anchors = [
            "",
            *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings or ()),
        ]
        broken += [f"{target}#{anchor}"] * (headings is None or anchor not in anchors)
    assert broken == []


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if str(page.relative_to(ROOT)) not in PAGES[0].read_text()] == []


def test_demo_runs_offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = subprocess.run(
        [sys.executable, ROOT / "docs/demo.py"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "56 of 56 updated tensors hold the update once" in done.stdout


def test_the_written_pages_stay_short():
    written = [page for page in PAGES if "make generate`." not in page.read_text()[:200]]
    assert sum(len(page.read_text().split()) for page in written) <= 18_000
