"""Decides where a scorer runs, from how its calls behave. One odd call, such as a first import, moves nothing."""

from tracegrade_collector.workers.protocol import Habit

# A call that holds up other scorers adds a strike, and every other call takes 1 away.
_STRIKE, _STRIKES_TO_MOVE = 10, 25
# Any other move takes so many like calls in a row.
_IN_A_ROW = {Habit.COMPUTES: 3, Habit.WAITS: 10}
_FIRST_PROBATION = 200  # calls, before a scorer runs among the quick ones again, or leaves those that block


class Placement:
    """The habit by which one scorer is placed."""

    def __init__(self, habit: Habit = Habit.QUICK) -> None:
        self.habit = self._last = habit
        self._streak = self._strikes = 0
        self._probation = _FIRST_PROBATION

    @property
    def has_strikes(self) -> bool:
        return self._strikes > 0

    def move(self, habit: Habit) -> None:
        if habit is Habit.QUICK and self.habit is not Habit.QUICK:
            self._probation *= 4  # a scorer whose first call in each worker hangs must not cost one every 200 calls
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
            moves = self._streak >= self._probation
        else:
            moves = self._streak >= _IN_A_ROW[habit]
        if moves:
            self.move(habit)
