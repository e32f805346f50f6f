"""Where bytes live: a local folder or the Hub."""
