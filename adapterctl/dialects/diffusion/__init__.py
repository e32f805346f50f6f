"""The dialects of diffusers, kohya and ComfyUI."""
