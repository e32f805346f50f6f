"""Where bytes live: a local folder, the Hub or a bucket."""
