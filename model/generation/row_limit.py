"""How many rows may run: fewer after memory was short, and more again once it has not been."""

_FIRST_PATIENCE = 32  # steps


class RowLimit:
    def __init__(self, most: int) -> None:
        self._most = most
        self.restore()

    def restore(self) -> None:
        self.rows, self._patience, self._good_steps = self._most, _FIRST_PATIENCE // 2, 0

    def halve(self, rows: int) -> None:
        """Each shortage costs every row its cache, so wait twice as long before the next try."""
        self.rows, self._patience, self._good_steps = max(1, rows // 2), 2 * self._patience, 0

    def count_good_step(self) -> bool:
        """Whether the limit has risen."""
        if self.rows == self._most:
            return False
        self._good_steps += 1
        if self._good_steps < self._patience:
            return False
        self.rows, self._good_steps = min(self._most, 2 * self.rows), 0
        return True
