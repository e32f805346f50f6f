"""Where each update lands in a base."""
