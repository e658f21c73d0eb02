"""Decides where a scorer runs, from how its calls behave. One odd call, such as a first import, moves nothing."""

from tracegrade_collector.workers.protocol import Habit

# A call that holds up other scorers adds a strike, and every other call takes 1 away.
_STRIKE, _STRIKES_TO_MOVE = 10, 25
# Any other move takes so many like calls in a row.
_IN_A_ROW = {Habit.COMPUTES: 3, Habit.WAITS: 10}
_IN_A_ROW_TO_TRUST = 200


class Placement:
    """The habit by which one scorer is placed."""

    def __init__(self, habit: Habit = Habit.QUICK) -> None:
        self.habit = self._last = habit
        self._streak = self._strikes = 0

    def move(self, habit: Habit) -> None:
        self.habit, self._streak, self._strikes = habit, 0, 0

    def observe(self, habit: Habit) -> None:
        """Take note of how one call behaved."""
        self._streak = self._streak + 1 if habit is self._last else 1
        self._last = habit
        holds_up_others = habit is Habit.BLOCKS or (self.habit is Habit.QUICK and habit is not Habit.QUICK)
        self._strikes = self._strikes + _STRIKE if holds_up_others else max(self._strikes - 1, 0)
        if holds_up_others:
            moves = self._strikes > _STRIKES_TO_MOVE
        elif habit is Habit.QUICK or self.habit is Habit.BLOCKS:
            moves = self._streak >= _IN_A_ROW_TO_TRUST
        else:
            moves = self._streak >= _IN_A_ROW[habit]
        if moves:
            self.move(habit)
