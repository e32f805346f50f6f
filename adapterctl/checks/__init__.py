"""What is wrong with an adapter, and its repair."""
