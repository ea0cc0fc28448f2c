"""Failures under ATC's error codes."""

from npubench.errors import InputError


class AtcError(InputError):
    """Bad input, under the code that ATC gives it."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code, self.message = code, message

    def __reduce__(self) -> tuple[type["AtcError"], tuple[str, str]]:
        return type(self), (self.code, self.message)
