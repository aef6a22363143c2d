"""EnvPool's pools."""
