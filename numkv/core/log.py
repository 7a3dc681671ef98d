"""The logger `numkv`, which says at DEBUG what each launch ran, and where."""

import logging

logger = logging.getLogger("numkv")

# Not empty while DEBUG is known to be off. Testing it is free, whereas asking the logger is a tenth of a small call.
muted: list[bool] = []


class _EnabledLevels(dict[int, bool]):
    """`logging` keeps a logger's answers in its private `_cache`, which it clears when any level changes.

    If it stopped doing so, `muted` would stay empty, and each launch would ask the logger.
    """

    def __setitem__(self, level: int, is_enabled: bool) -> None:
        super().__setitem__(level, is_enabled)
        if level == logging.DEBUG and not is_enabled:
            muted.append(True)

    def clear(self) -> None:
        super().clear()
        muted.clear()


vars(logger)["_cache"] = _EnabledLevels()
