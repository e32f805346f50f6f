"""The model engine, in which peft merges each layer."""
