"""A tokenizer's merges are compared by their hash, however the file spells them."""

import json

from tokenizers import Tokenizer as Library
from tokenizers.models import BPE

from adapterctl.plan.tokenizer import Tokenizer
from adapterctl.storage.files import LocalFile

LETTERS = [*'"\\[],é', *map(chr, range(0x100, 0x150))]
MERGES = [(first, second) for first in LETTERS for second in LETTERS]


def test_only_other_merges_give_another_hash(tmp_path):
    def read(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return Tokenizer({"tokenizer.json": LocalFile(tmp_path / name)}).read_json("tokenizer.json")["model"]

    vocabulary = {text: n for n, text in enumerate([*LETTERS, "merges", *map("".join, MERGES)])}
    saved = Library(BPE(vocabulary, MERGES)).to_str(pretty=True)
    model, older = read("saved", saved), json.loads(saved)
    assert model["vocab"] == vocabulary and len(model["merges"]) == 1
    older["model"]["merges"] = list(map(" ".join, MERGES))
    assert read("older", json.dumps(older)) == model
    swapped = Library(BPE(vocabulary, [*MERGES[:-2], MERGES[-1], MERGES[-2]])).to_str()
    assert read("swapped", swapped)["merges"] != model["merges"]
