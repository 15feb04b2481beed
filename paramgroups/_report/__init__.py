"""Reports. Those on a plan read its layout, so they cannot disagree with what is built."""
