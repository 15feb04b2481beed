"""What each optimizer class is like: one table, and trials with new instances on small tensors."""
