"""A package that the pickles of release 0.1 name."""

from paramgroups._compat.old_modules import stand_in_for

stand_in_for(__name__)
