"""JaxMARL's envs. Only `env` can be imported without JAX."""
