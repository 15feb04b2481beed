"""Step -> value. `timeline.values_at` is the only place that evaluates a schedule."""
