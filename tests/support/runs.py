"""Run folders, laid out as transformers' Trainer leaves them."""

import peft
import transformers as tf

from tests.support.models import lora, tiny_model


def train_run(folder, **arguments):
    """A real Trainer run of six steps, saved and evaluated every second one. Returns the trainer."""
    tiny_model().save_pretrained(folder / "base")
    base = tf.AutoModelForCausalLM.from_pretrained(folder / "base")
    model = peft.get_peft_model(base, lora(task_type="CAUSAL_LM"))
    settings = {
        "max_steps": 6,
        "save_steps": 2,
        "eval_steps": 2,
        "logging_steps": 1,
        "eval_strategy": "steps",
    }
    settings = tf.TrainingArguments(
        folder / "run", learning_rate=0.05, use_cpu=True, disable_tqdm=True, **(settings | arguments)
    )
    # The two sets disagree, so that the model is at its best before its last step.
    train, held_out = ([{"input_ids": ids, "labels": ids}] for ids in ([3, 4, 5, 6, 7], [3, 9, 5, 9, 7]))
    trainer = tf.Trainer(model, settings, train_dataset=train, eval_dataset=held_out)
    trainer.train()
    return trainer
