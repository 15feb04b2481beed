"""Optimizers that we did not build: reading them, finding their mistakes, and turning them into a config."""
