"""Exception classes, and their conversion to messages for the user."""


class TomoLensError(Exception):
    """Base class of the errors whose message is shown to the user unchanged."""


class ImageError(TomoLensError):
    """An image, or one frame of it, cannot be read."""


class TableError(TomoLensError):
    """A table, or one row of it, cannot be read."""


class LesionError(TomoLensError):
    """A box or a slice cannot be scored."""


class NoTissueError(LesionError):
    """A box or a slice contains only air."""


class OutOfScopeError(LesionError):
    """The model was not trained on this kind of finding."""


class ModelError(TomoLensError):
    """A model or its pretrained weights cannot be loaded."""


class TrainingError(TomoLensError):
    """A training or evaluation run cannot proceed."""


class ClusterError(TomoLensError):
    """A Dask scheduler or its workers cannot run the tasks."""


class ProcessExitedError(RuntimeError):
    """A child process exited unexpectedly. Unlike an input error, a retry may succeed."""


class Cancelled(BaseException):
    """Raised by a progress callback to cancel an operation.

    Like `KeyboardInterrupt`, it is not an `Exception`, so handlers that record a failed row do not catch it.
    """


def is_out_of_memory(error: BaseException) -> bool:
    # Torch reports exhausted memory as a RuntimeError, with a different message on each device.
    markers = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(marker in str(error) for marker in markers)
    )


def is_expected_error(error: BaseException) -> bool:
    """Return whether the input or the system caused `error`, in which case a batch continues."""
    return isinstance(error, TomoLensError | OSError) or is_out_of_memory(error)


def format_error(error: BaseException) -> str:
    """Return the message for the panel, stderr or a table's `problem` column."""
    if isinstance(error, TomoLensError | ProcessExitedError):
        return str(error)
    if is_out_of_memory(error):
        return "Out of memory. Close other studies or programs, then try again."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else f"{error.strerror}."
    return f"Unexpected {type(error).__name__}: {error}"
