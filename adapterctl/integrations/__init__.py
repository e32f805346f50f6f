"""Models in memory: the only user of peft, transformers and deepspeed."""
