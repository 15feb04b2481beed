"""Stage 1, config -> settings: parse and check. Knows no model."""
