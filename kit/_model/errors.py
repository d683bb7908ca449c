"""Every exception that kit raises at its users."""


class Error(Exception):
    """The base of every kit error."""

    __module__ = "kit"

    def __init_subclass__(cls) -> None:
        # Stored failures name their classes, so ours go by their public home and can move behind it.
        if cls.__module__ == __name__:
            cls.__module__ = "kit"


class UsageError(Error):
    """kit was used in a way that cannot work. The message gives the fix."""


class ChangedSharedObject(UsageError):
    """A step changed an object of its workflow's, which replay would leave unchanged."""


class PayloadError(Error):
    """A value does not fit its annotation, or would not come back exactly as it is."""


class StorageError(Error):
    """The database cannot be used, or the engine has stopped."""


class InboxFull(Error):
    """The run has too many unread signals to take another."""


class RunNotFound(Error):
    """No run has this id."""


class RunExists(Error):
    """The id belongs to a run that was started with another call."""


class RunClosed(Error):
    """The run has closed, so it takes no more input."""


class RunCancelled(Error):
    """The run was cancelled, so it has no result."""


class RunTerminated(Error):
    """The run was terminated, so it has no result."""


class RunTimedOut(Error):
    """The run passed its timeout. Not a `TimeoutError`, which would mean that the wait gave up."""


class RunBlocked(Error):
    """The run cannot go on until its code or data is repaired. Nothing is lost."""


class StepTimeout(Error, TimeoutError):
    """One attempt of a step passed the step's timeout."""


class ReceiveTimeout(Error, TimeoutError):
    """Nothing arrived before the deadline."""


class CompensationError(Error):
    """A saga could not undo all of its work. The cause is what made the saga fail."""


class StandInError(Error):
    """Stands in for an exception that cannot be rebuilt. Also derives from its nearest usable class."""

    original: str
    """The full name of the exception's class."""

    original_message = ""

    def __str__(self) -> str:
        return self.original_message


def missing_extra(feature: str, module: str | None, extra: str) -> UsageError:
    return UsageError(
        f'{feature} needs {module}, from the {extra} extra; in kit\'s folder, run: pip install ".[{extra}]"'
    )
