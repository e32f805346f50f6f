"""What is known of the models that transformers ships."""
