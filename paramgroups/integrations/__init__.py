"""One module for each trainer. Each needs the extra of its name."""
