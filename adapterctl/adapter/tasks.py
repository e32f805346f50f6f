"""peft's task types, and the transformers classes that serve them."""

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
