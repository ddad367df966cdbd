"""The ways a command ends early that deserve a plain message rather than a traceback."""


class RaylmError(Exception):
    """A failure that raylm understands and explains."""

    exit_status = 1


class UserError(RaylmError):
    """A mistake in the settings or the input. The message gives the place and the remedy."""

    exit_status = 2


class StorageError(RaylmError):
    """A disk is full, or a store cannot be reached."""


class Diverged(RaylmError):
    """The loss or the gradient is no longer finite."""


class Stopped(RaylmError):
    """The work was asked to stop. The same command goes on with it."""

    exit_status = 130


def check_version(kind: str, place: object, found: int, known: int) -> None:
    """Refuse a stored format from the future, which this code could only misread."""
    if found > known:
        raise UserError(
            f"{place} is a {kind} of format version {found}, and this raylm reads up to version {known}. Upgrade raylm."
        )
