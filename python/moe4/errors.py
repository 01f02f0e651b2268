"""What moe4 raises. Each message names the field, the value found and what would work."""


class Error(Exception):
    """The base of all of moe4's errors."""


class InvalidArgumentError(Error, ValueError):
    """The caller passed something that cannot be right."""


class UnsupportedError(Error, RuntimeError):
    """A valid request that this build or device cannot serve."""


class CheckpointError(Error, ValueError):
    """A file is missing, damaged or of a kind that moe4 does not read."""


class OutOfMemoryError(Error, MemoryError):
    """moe4's own allocation failed. What torch allocates fails with torch's error."""


class DeviceError(Error, RuntimeError):
    """The CUDA driver or runtime failed."""


class TuningWarning(UserWarning):
    """Tuning left something undone, or could not use its cache. Results are still right."""
