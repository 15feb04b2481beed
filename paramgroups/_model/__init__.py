"""A model -> names, annotations, wrappers, ties and roles. Knows no config."""
