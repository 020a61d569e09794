"""The limit on the batch size, which halves when memory runs out and recovers after good steps."""

_FIRST_PATIENCE = 32  # steps


class RowLimit:
    def __init__(self, most: int) -> None:
        self._most = most
        self.restore()

    def restore(self) -> None:
        self.rows, self._patience, self._good_steps = self._most, _FIRST_PATIENCE // 2, 0

    def halve(self, rows: int) -> None:
        """Halves the batch size, and doubles the wait before it may grow again.

        The wait backs off because each out-of-memory error discards every row's KV cache.
        """
        self.rows, self._patience, self._good_steps = max(1, rows // 2), 2 * self._patience, 0

    def count_good_step(self) -> bool:
        """Counts a successful step, and returns whether that raised the limit."""
        if self.rows == self._most:
            return False
        self._good_steps += 1
        if self._good_steps < self._patience:
            return False
        self.rows, self._good_steps = min(self._most, 2 * self.rows), 0
        return True
