"""Reports. Those on a plan read its plan, so they cannot disagree with what is built."""
