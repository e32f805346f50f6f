"""What is known of image and video models."""
