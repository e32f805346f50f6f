"""What we believe of each common family, against transformers' class for it on the meta device."""

import bitsandbytes as bnb
import pytest
import torch
import transformers as tf
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations import replace_with_bnb_linear
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear, replace_with_fp8_linear
from transformers.models.auto import modeling_auto as auto

from adapterctl.adapters.tasks import head_class
from adapterctl.architectures.base import Base
from adapterctl.architectures.language.families import KNOWN_LINEARS, KNOWN_TIES, is_among
from adapterctl.binding.lookup import Lookup
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.operations.merge.quantized import choose_weights
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import F32

_CLASSES = {
    **auto.MODEL_MAPPING_NAMES,
    **auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    **auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    **auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    **auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_IN_CI = ("llama", "gemma3", "qwen3_moe", "roberta", "t5")


def each_of(families):
    """All of them take minutes."""
    cases = [
        pytest.param(name, marks=[] if name in _IN_CI else pytest.mark.interop) for name in sorted(families)
    ]
    return pytest.mark.parametrize("family", cases)


def saved_outline(family):
    """A weightless tied model, and the lookup for the files that it would save."""
    name = _CLASSES[family]
    model_class = getattr(tf, name if isinstance(name, str) else name[0])
    config = model_class.config_class()
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    for field in vars(config.get_text_config()).keys() & {
        "num_experts",
        "num_local_experts",
        "n_routed_experts",
    }:
        setattr(config.get_text_config(), field, 4)
    with torch.device("meta"):
        model = model_class(config)
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    stored = revert_weight_conversion(model, {n: t for n, t in model.state_dict().items() if n not in tied})
    tensors = {name: views.zeros(F32, tuple(tensor.shape)) for name, tensor in stored.items()}
    return model, Lookup(Base(Checkpoint("base", "safetensors", tensors), config.to_dict(), tensors))


@each_of(KNOWN_TIES)
def test_ties_are_those_of_transformers(family):
    model, lookup = saved_outline(family)
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    ours = {lookup.memory_name(name) for tie in lookup.ties for name in tie.members}
    assert is_among(lookup.base, KNOWN_TIES) and ours == {*tied, *tied.values()}


@pytest.mark.parametrize("format", ["nf4", "fp8"])
@each_of(KNOWN_LINEARS)
def test_transformers_expects_quantized_weights_exactly_where_we_write_them(family, format):
    model, lookup = saved_outline(family)
    assert is_among(lookup.base, KNOWN_LINEARS)
    shapes = {name: tensor.shape for name, tensor in lookup.base.tensors.items()}
    turned = {n for n in shapes if format == "fp8" and lookup.base.is_conv1d(n.removesuffix(".weight"))}
    possible = {n for n, shape in shapes.items() if len(shape) == 2 and n.endswith(".weight")} - turned
    choice = choose_weights(lookup, shapes, possible, format)
    if format == "fp8":
        replace_with_fp8_linear(model, choice.skipped, tf.FineGrainedFP8Config())
    else:
        replace_with_bnb_linear(model, choice.skipped, tf.BitsAndBytesConfig(load_in_4bit=True))
    quantized = (bnb.nn.Linear4bit, FP8Linear, FP8Experts)
    expected = {name for name, module in model.named_modules() if isinstance(module, quantized)}
    modules = (lookup.memory_name(name).removesuffix(".weight") for name in choice.weights)
    assert {"".join(module.partition(".experts")[:2]) for module in modules} == expected


@pytest.mark.parametrize(
    ("task", "classes"),
    [
        ("SEQ_CLS", auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
        ("TOKEN_CLS", auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES),
        ("QUESTION_ANS", auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES),
    ],
)
def test_class_of_a_trained_head_is_the_one_that_transformers_picks(task, classes):
    saved_as = {family: _CLASSES[family] for family in classes if isinstance(_CLASSES.get(family), str)}
    ours = {family: head_class(family, name, task) for family, name in saved_as.items()}
    assert len(ours) > 50 and ours == {family: classes[family] for family in ours}
