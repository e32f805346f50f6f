"""The built-in families of denoisers, each with its rules and what tells it from the others."""
