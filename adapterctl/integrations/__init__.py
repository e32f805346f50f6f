"""Models in memory, through peft, transformers and deepspeed, and the calls to llama.cpp."""
