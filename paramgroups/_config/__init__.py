"""A config -> settings, parsed and checked. Knows no model."""
