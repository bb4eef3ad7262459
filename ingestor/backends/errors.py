"""What compiling and launching raise."""

from umd.files.errors import UkdError


class CompileError(UkdError):
    """A kernel does not compile, or its compiler is missing."""


class DeviceError(UkdError):
    """A device is missing, or refused or failed some work."""


class RaceError(DeviceError):
    """Two threads reached the same shared memory, one to write it, and nothing put them in order."""
