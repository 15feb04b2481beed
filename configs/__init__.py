"""Hydra presets. Reach them with `hydra.searchpath: [pkg://paramgroups.configs]`."""
