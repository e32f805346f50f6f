import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adapterctl.adapters.kinds import CONFIG_FIELDS
from adapterctl.dialects.peft.config import _COMMON
from tests.fuzz.seeds import write_seeds
from tests.fuzz.targets import TARGETS, Target

EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3), st.binary(max_size=4)), min_size=1, max_size=3)
WORDS = st.sampled_from(
    ["", "q_proj", "(", "LORA", "LOHA", "IA3", "ADALORA", "score", "F32", "../x", "gptq", "1e999", "\ud800"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([0, -1, 1, 3, 2**63, 10**400, 0.5, 1e308]) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_seeds(path := tmp_path_factory.mktemp("seeds"))
    return path


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_bytes_raise_only_our_errors(name, folder):
    target, outcomes = Target(name, folder), set()

    @given(EDITS)
    def damage(edits):
        data = target.seed
        for place, removed, inserted in edits:
            start = int(place * len(data))
            data = data[:start] + inserted + data[start + removed :]
        outcomes.add(target.accepts(data))

    damage()
    assert target.accepts(target.seed) and False in outcomes


@pytest.mark.parametrize("name", ["adapter-config", "model-config", "index", "header"])
def test_any_json_value_in_any_field_raises_only_our_errors(name, folder):
    target, outcomes = Target(name, folder), set()
    fields = sorted(
        {*json.loads(target.seed), *((*_COMMON, *CONFIG_FIELDS) if name == "adapter-config" else ())}
    )

    @settings(max_examples=8)
    @given(VALUES)
    def replace_each_field(value):
        outcomes.update(
            target.accepts(json.dumps(json.loads(target.seed) | {field: value}).encode()) for field in fields
        )

    replace_each_field()
    assert False in outcomes
