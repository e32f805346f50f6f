"""What every output tensor and file will be, as plain data."""
