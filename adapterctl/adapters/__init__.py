"""What an adapter means. Knows no file format."""
