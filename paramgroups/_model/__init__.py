"""Stage 2, model -> records: names, annotations, wrappers, ties and roles. Knows no config."""
