"""Follows how a scorer's calls behave, which decides its lane. One odd call, such as a first import, moves nothing."""

from tracegrade_collector.workers.protocol import Habit

_STRIKE, _STRIKES_TO_MOVE = 10, 25  # each call that does not block takes one away
_IN_A_ROW, _IN_A_ROW_TO_WAIT = 3, 10
_IN_A_ROW_TO_RETURN = 200


class Placement:
    def __init__(self, *, waits: bool) -> None:
        self.habit = Habit.WAITS if waits else Habit.QUICK
        self._last, self._streak, self._strikes = self.habit, 0, 0

    def move(self, habit: Habit) -> None:
        self.habit, self._streak, self._strikes = habit, 0, 0

    def observe(self, habit: Habit) -> None:
        """Take note of one call in a slow lane."""
        self._streak = self._streak + 1 if habit is self._last else 1
        self._last = habit
        self._strikes = self._strikes + _STRIKE if habit is Habit.BLOCKS else max(self._strikes - 1, 0)
        if habit is Habit.BLOCKS:
            moves = self._strikes > _STRIKES_TO_MOVE
        elif habit is Habit.QUICK or self.habit is Habit.BLOCKS:
            moves = self._streak >= _IN_A_ROW_TO_RETURN
        else:
            moves = self._streak >= (_IN_A_ROW if habit is Habit.COMPUTES else _IN_A_ROW_TO_WAIT)
        if moves:
            self.move(habit)
