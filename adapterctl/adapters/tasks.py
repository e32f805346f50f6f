"""peft's task types, and the transformers classes that serve them."""

import re

HEAD_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
"""For the tasks that add a trained head: how the class's name ends."""

AUTO_CLASSES = {
    task: f"AutoModel{ending}"
    for task, ending in {"CAUSAL_LM": "ForCausalLM", "SEQ_2_SEQ_LM": "ForSeq2SeqLM", **HEAD_CLASSES}.items()
}

# The text halves of multimodal families have classes of their own for these tasks.
_STEMS = {
    "cohere_compass_text": "CohereCompassText",
    "gemma3_text": "Gemma3Text",
    "qwen3_5_text": "Qwen3_5Text",
    "qwen4_text": "Qwen4Text",
}
_ENDING = re.compile(r"(For[A-Z]\w*|(With)?LMHeadModel|ModelWithLMHead|(Base|Encoder)?Model)$")


def head_class(model_type: str, architecture: str, task: str) -> str:
    """The class that transformers picks for one of `HEAD_CLASSES`, on a base saved as `architecture`."""
    is_simple = task == "QUESTION_ANS" and model_type in ("flaubert", "xlm", "xlnet")
    ending = HEAD_CLASSES[task] + ("Simple" if is_simple else "")
    return (_STEMS.get(model_type) or _ENDING.sub("", architecture)) + ending
