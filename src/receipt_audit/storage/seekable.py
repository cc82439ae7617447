"""What every file of our own has in common, given its `read` and `seek`."""

import io
from typing import Any


class Seekable(io.RawIOBase):
    _position = 0

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
