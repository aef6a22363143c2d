"""SMAX: two small armies fight on an open field."""
