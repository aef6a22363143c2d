"""TorchRL's interface over an engine."""
