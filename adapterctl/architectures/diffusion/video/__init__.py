"""The families of video and audio models."""
