"""The `paramgroups` command."""


class Mistake(Exception):
    """The user's, and so reported without a traceback."""
