"""The errors that numkv raises. A call that raises one has changed nothing."""


class NumKVError(Exception):
    """Base of every error that numkv raises."""


class InvalidArgumentError(NumKVError, ValueError):
    """An argument was refused. `arg` is the parameter's name and `reason` says what is wrong."""

    def __init__(self, arg: str, reason: str) -> None:
        super().__init__(arg, reason)
        self.arg = arg
        self.reason = reason

    def __str__(self) -> str:
        return self.reason if self.reason.startswith(self.arg) else f"{self.arg}: {self.reason}"


class ShapeError(InvalidArgumentError):
    """An array has the wrong number of axes, or sizes that disagree with another argument."""


class DTypeError(InvalidArgumentError, TypeError):
    """An argument has the wrong type or dtype."""


class BoundsError(InvalidArgumentError, IndexError):
    """A slot, block, position, length or layer is out of range."""


class OverlapError(InvalidArgumentError):
    """One place would be written twice, or a destination shares memory with another argument."""


class DeviceError(InvalidArgumentError):
    """Arrays live on different devices, or on one that numkv does not know."""


class OutOfBlocksError(NumKVError):
    """A step needs more blocks than are free."""

    def __init__(self, needed: int, available: int) -> None:
        super().__init__(needed, available)
        self.needed = needed
        self.available = available

    def __str__(self) -> str:
        return f"{self.needed} blocks are needed, but {self.available} are available"


class OutOfMemoryError(NumKVError, MemoryError):
    """A cache, a result or a call's working memory is larger than what the process or the GPU has left."""


class BackendUnavailableError(NumKVError):
    """A back end cannot run here. The message says what to install."""


class FormatError(NumKVError):
    """A saved cache is damaged, or does not fit this cache."""


class DriverError(NumKVError):
    """The CUDA driver refused a call."""
