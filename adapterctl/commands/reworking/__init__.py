"""What `combine`, `resize` and `extract` share."""
