"""The exceptions. Each message is written for the user: the cause, and what to do."""


class PotluckError(Exception):
    """A failure that is not the caller's mistake, such as a full disk."""


class UsageError(PotluckError, ValueError):
    """A mistake in the call or in its files."""


class BudgetError(UsageError):
    """A memory budget is too small. `needed_bytes` is the smallest one that works."""

    def __init__(self, message: str, needed_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes


class ContextLengthError(UsageError):
    """A prompt is longer than the model's context."""


class UnsupportedError(UsageError):
    """The model is one that potluck cannot run correctly."""


class RemoteCodeError(UsageError):
    """The model runs its own code, which the user has not allowed."""


class ReadError(PotluckError):
    """A file of weights that was in use can no longer be read."""


class StateLostError(PotluckError):
    """A stage dropped its sequences and can carry on. Feeding their tokens again recovers them."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(". ") if lines else type(error).__name__
