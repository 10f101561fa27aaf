"""Every error that Tilewright raises on purpose, and its one warning."""


class Error(Exception):
    """The base of Tilewright's errors.

    A bad call is refused before anything is launched, with a message that names the argument, its value and
    the rule that it breaks.
    """


class ShapeError(Error, ValueError):
    """An argument is invalid, or does not fit the others. This is also a `ValueError`.

    Example:
        >>> tw.add(tw.zeros(3, "float32"), tw.zeros(4, "float32"))
        Traceback (most recent call last):
        tilewright.errors.ShapeError: a is (3,) and b is (4,); their shapes must be equal
    """


class UnsupportedError(Error):
    """The request makes sense, but this wheel has no kernel for it on this GPU.

    The cause may be a dtype, a size past a limit, a `Config`, the GPU itself, or a kind of array that cannot
    be read in place.
    """


class DriverError(Error):
    """The driver, the GPU or the installed kernels failed or are missing.

    `python -m tilewright info` shows what is installed, and why it cannot run.
    """


class PerformanceWarning(UserWarning):
    """A sizeable call falls to a general kernel, or copies a large operand. It is right, but needlessly slow.

    The message gives the cause and the cure. Each cause is reported once, when a call's kernels are chosen.
    Where a filter makes this an error, every such call raises it, and launches nothing.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", tw.PerformanceWarning)
        ...     tw.linear(tw.zeros((16, 64), "bfloat16"), tw.zeros((32, 64), "bfloat16")).shape
        (16, 32)
    """
