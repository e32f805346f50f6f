"""File formats that hold tensors. They know nothing of adapters."""
