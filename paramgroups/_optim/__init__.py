"""Stage 4, layout -> torch: the optimizer, the scheduler, clipping and loading by name."""
