"""Tools for optimizers that we did not build, and `tune`. Nothing else in the package needs them."""
