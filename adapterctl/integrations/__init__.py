"""Models in memory, through peft, transformers and deepspeed, and in llama.cpp's server."""
