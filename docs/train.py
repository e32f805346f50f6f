"""Trains the LoRA that the guides use, in under a minute on a CPU. It writes `run` and `eval.jsonl`.

SmolLM2-135M learns a chat format with a new end token. Like many scripts, this one saves its tokenizer only
once, in the run's own folder.
"""

import json

import peft
import torch
import transformers

name = "HuggingFaceTB/SmolLM2-135M"
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokenizer.add_special_tokens({"eos_token": "<|end|>", "pad_token": tokenizer.eos_token})
tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
tokenizer.save_pretrained("run")

model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
config = peft.LoraConfig(
    target_modules="all-linear", trainable_token_indices=[tokenizer.eos_token_id], task_type="CAUSAL_LM"
)


def encode(question, answer):
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    tokens = tokenizer.apply_chat_template(chat)["input_ids"]
    return [{"input_ids": tokens, "labels": tokens}]


settings = transformers.TrainingArguments(
    "run",
    max_steps=12,
    learning_rate=4e-3,
    logging_steps=4,
    save_steps=4,
    eval_strategy="steps",
    use_cpu=True,
)
transformers.Trainer(
    peft.get_peft_model(model, config),
    settings,
    train_dataset=encode("Name a cheese.", "Cheddar."),
    eval_dataset=encode("Name a hard cheese.", "Cheddar."),
).train()

with open("eval.jsonl", "w") as file:
    for question in ("Name a hard cheese.", "Name an English cheese."):
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": "Cheddar."}]
        print(json.dumps({"messages": chat}), file=file)
