"""Every error that Tilewright raises on purpose."""


class Error(Exception):
    """The base of Tilewright's errors."""


class ShapeError(Error, ValueError):
    """An argument is invalid, or does not fit the others."""


class UnsupportedError(Error):
    """The request makes sense, but this wheel has no kernel for it on this GPU."""


class DriverError(Error):
    """The driver, the GPU or the installed kernels failed or are missing."""
