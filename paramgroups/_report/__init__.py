"""Reports. Those on a plan read its data, so they cannot disagree with what is built."""
