"""`tune`: finds each group's rate from short runs."""
