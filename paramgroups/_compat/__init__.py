"""All that exists only for what earlier releases stored. Version 1 is that of release 0.1, and version 2 of 0.2."""
