"""A user's module. The registry stores its scorers by reference, so the samples need it to stay as it is."""

from tracegrade import Scorer, scorer


@scorer
def module_function(outputs: str):
    return "days" in outputs


@scorer(name="module_async")
async def counts_words(outputs: str):
    return len(outputs.split())


class Mentions(Scorer):
    name: str = "module_class"
    word: str

    def __call__(self, *, outputs: str):
        return self.word in outputs


def is_high(grade):
    return grade >= 4


def first(values):
    return values[0]
