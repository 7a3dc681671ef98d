"""What a model is handed in place of a tensor that only numkv's attention can use."""

from typing import Any, NoReturn

from numkv.core.errors import InvalidArgumentError


class StandIn:
    """Any other use is refused, because a model that computed with it would be silently wrong."""

    ARG: str
    REASON: str

    @classmethod
    def _refuse(cls, *args: Any, **options: Any) -> NoReturn:
        raise InvalidArgumentError(cls.ARG, cls.REASON)

    def __getitem__(self, index: Any) -> Any:
        self._refuse()

    __torch_function__ = __invert__ = __mul__ = __rmul__ = __add__ = __radd__ = __rsub__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def to(self, *args: Any, **options: Any) -> "StandIn":
        return self

    contiguous = to
