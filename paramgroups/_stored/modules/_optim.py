"""A package that the pickles of release 0.1 name."""

from paramgroups._stored.old_pickles import stand_in_for

stand_in_for(__name__)
