"""`check --run`: the base, the base with its adapters and the merged model, run on the same inputs."""
