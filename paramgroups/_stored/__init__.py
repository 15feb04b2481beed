"""The format of our pickles, and all that opens what earlier releases stored."""
