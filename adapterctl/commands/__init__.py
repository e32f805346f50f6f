"""One module per command: inputs, then a plan, then a report."""
