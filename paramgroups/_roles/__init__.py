"""What each tensor is for, and how deep it lies: from the config, a declaration or a forward pass."""
