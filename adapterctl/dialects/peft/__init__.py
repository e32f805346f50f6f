"""peft's dialect."""
