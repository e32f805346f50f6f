"""A first fine-tune: transformers' Trainer, a new end token and a chat template, then the command line."""

import peft
import torch
import transformers as tf

from tests.support.models import load

_TEMPLATE = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"


def train_to_stop(folder, base, question, answer, steps, rate):
    """Returns the checkpoint, the peft model, and the chat's tokens, which end with the new one."""
    torch.manual_seed(0)
    tokenizer = tf.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<|end|>", "pad_token": tokenizer.eos_token})
    tokenizer.chat_template, end = _TEMPLATE, tokenizer.eos_token_id
    model = tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    rows = {"embed_tokens": [end]} | ({} if model.config.tie_word_embeddings else {"lm_head": [end]})
    config = peft.LoraConfig(target_modules="all-linear", trainable_token_indices=rows, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    tokens = tokenizer.apply_chat_template(chat)["input_ids"]
    settings = tf.TrainingArguments(
        folder / "run", max_steps=steps, save_steps=steps, learning_rate=rate, use_cpu=True, disable_tqdm=True
    )
    data = [{"input_ids": tokens, "labels": tokens}]
    tf.Trainer(model, settings, train_dataset=data, processing_class=tokenizer).train()
    return folder / f"run/checkpoint-{steps}", model, tokens


def assert_merged_model_stops(cli, folder, base, question, answer, steps, rate):
    checkpoint, model, tokens = train_to_stop(folder, base, question, answer, steps, rate)
    merged, end, chat = folder / "merged", tokens[-1], [{"role": "user", "content": question}]
    done = cli("merge", checkpoint, "-o", merged)
    assert done.status == 0 and f"eos_token_id is now [{end}, " in done.out, done
    prompt = tf.AutoTokenizer.from_pretrained(merged).apply_chat_template(chat, return_tensors="pt")
    for side in (model.eval(), load(merged, dtype=torch.float32)):
        assert side.generate(**prompt, max_new_tokens=24, do_sample=False)[0].tolist() == tokens
    audited = cli("check", checkpoint, "--merged", merged, "--strict")
    assert audited.status == 0, audited
