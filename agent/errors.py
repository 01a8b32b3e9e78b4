"""Errors that a user can mend. Any other exception is a bug and keeps its traceback."""


class UserError(Exception):
    """The message names the cause and, where there is one, the remedy."""


class UnreadableImage(UserError):
    """A file that cannot be analysed as a colour picture."""
