"""The errors that the command line reports with a plain message and an exit status, instead of a traceback."""


class RaylmError(Exception):
    """The base class of the failures that raylm can explain."""

    exit_status = 1


class UserError(RaylmError):
    """A mistake in the settings or the input. The message says where it is and how to correct it."""

    exit_status = 2


class StorageError(RaylmError):
    """A read or a write failed, for example because a disk is full or an object store cannot be reached."""


class Diverged(RaylmError):
    """The loss or the gradient is no longer finite."""


class Stopped(RaylmError):
    """The work stopped early because it was asked to. Running the same command again resumes it."""

    exit_status = 130  # What a shell reports after Ctrl-C: 128 plus the number of SIGINT.


def check_version(kind: str, place: object, found: int, known: int) -> None:
    """Refuse a file whose format version is newer than the `known` one, because this code could misread it."""
    if found > known:
        raise UserError(
            f"{place} is a {kind} of format version {found}, and this raylm reads up to version {known}. Upgrade raylm."
        )
