"""Mistakes that end in a message, and not in a traceback."""


class UserError(Exception):
    """A problem whose message is all that the user needs."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


class Diverged(UserError):
    """A number in training is not finite."""
