"""What a released PythonCall or PyCall object points at, so that later use throws."""

from typing import NoReturn


class ReleasedError(RuntimeError):
    """A Python object was used after Julia's `release!`."""


def _refuse(*_arguments: object, **_options: object) -> NoReturn:
    raise ReleasedError(
        "this object was released by `release!`. Release it after its last use, or not at all."
    )


class Released:
    def __repr__(self) -> str:
        return "<released>"

    def __str__(self) -> str:
        return "<released>"


# Without these, a truth test or a comparison would give an answer, and a wrong one.
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_OTHERS = (
    "getattr setattr delattr call bool hash eq ne lt le gt ge len iter next contains getitem "
    "setitem delitem neg pos abs invert int float complex index round enter exit reduce_ex"
)
for _name in [*_OTHERS.split(), *(side + op for op in _OPERATORS.split() for side in ("", "r"))]:
    setattr(Released, f"__{_name}__", _refuse)

TOMBSTONE = Released()
