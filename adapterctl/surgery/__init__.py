"""What the commands do to adapters and models. It knows no options types and no reports."""
