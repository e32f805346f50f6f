"""What is known of language models and of diffusion families."""
