"""Makes a block of rows, with only the texts that the store may hold."""

import math
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress, count, repeat
from typing import Any

from msgspec.structs import astuple

from tracegrade.assessments import OTHER
from tracegrade_collector.results import Row, Score, Verdict
from tracegrade_collector.results.frame import OF_SCORES, TEXTS, Block, Field, Frame, Name, recoded
from tracegrade_collector.results.vocabulary import Vocabulary, digest_of

_NO_SCORE = Score("", Verdict.NONE, sampled=False, rate=0)


class Columns:
    """Takes rows a few at a time. Each few then reuses the memory of the last, which is still in the CPU's cache."""

    def __init__(self) -> None:
        self._frame = Frame()  # for its cells alone, since not every text in `_codes` may be stored
        self._codes: dict[Name, dict[str | None, int]] = defaultdict(lambda: defaultdict(count(1).__next__, {None: 0}))

    def add(self, rows: Sequence[Row]) -> None:
        self._extend(Field.KEY, "", [row.key for row in rows], len(rows))
        self._extend(Field.TIME, "", [row.time for row in rows], len(rows))
        attributes = [row.attributes for row in rows]
        for key in set().union(*attributes):
            self._extend(Field.ATTRIBUTE, key, map(dict.get, attributes, repeat(key)), len(rows))
        scorers: dict[str, list[Score]] = {}
        for position, row in enumerate(rows):
            for score in row.scores:
                if score.name not in scorers:
                    scorers[score.name] = [_NO_SCORE] * len(rows)
                scorers[score.name][position] = score
        for name, scores in scorers.items():
            by_field = dict(zip(Score.__struct_fields__, zip(*map(astuple, scores), strict=True), strict=True))
            for field in OF_SCORES:
                self._extend(field, name, by_field[field], len(rows))
        self._frame.trace_ids += b"".join([row.trace_id for row in rows])

    def _extend(self, field: Field, name: str, values: Iterable[Any], size: int) -> None:
        if field in TEXTS:
            values = map(self._codes[field, name].__getitem__, values)
        elif field is Field.NUMBER:
            values = [math.nan if number is None else number for number in values]
        cells = self._frame.cells(field, name)
        cells.frombytes(struct.pack(f"{size}{cells.typecode}", *values))  # `extend` would take twice as long

    def block(self, vocabulary: Vocabulary) -> Block:
        frame = self._frame
        names = [(Field.KEY, ""), (Field.TIME, "")]
        names += [(Field.ATTRIBUTE, key) for key in sorted(frame.names(Field.ATTRIBUTE))]
        for scorer in filter(vocabulary.has_room_for, frame.names(Field.VERDICT)):
            names += [(field, scorer) for field in OF_SCORES]
        block = Block(bytes(frame.trace_ids), [])
        for name in names:
            if name[0] in TEXTS:
                self._put_texts(name, block, vocabulary)
            else:
                block.columns.append((*name, [], frame.cells(*name).tobytes()))
        return block

    def _put_texts(self, name: Name, block: Block, vocabulary: Vocabulary) -> None:
        field, cells = name[0], self._frame.cells(*name)
        if not any(seen := [text for text in self._codes[name] if text is not None]):
            return
        in_cells = (seen[code - 1] for code in cells if code)
        texts = seen if field is Field.VERSION else vocabulary.shared(name, seen, in_cells)
        if len(texts) < len(seen):
            codes = {text: code for code, text in enumerate(texts, 1)}
            rare = {code: digest_of(name, text) for code, text in enumerate(seen, 1) if text not in codes}
            keys = compress(self._frame.cells(Field.KEY), map(rare.__contains__, cells))
            block.rare_keys += array("Q", keys).tobytes()
            block.rare_digests += array("I", [rare[code] for code in cells if code in rare]).tobytes()
            if field is Field.CATEGORY and OTHER not in codes:
                texts.append(OTHER)
            for_rare = texts.index(OTHER) + 1 if field is Field.CATEGORY else 0
            cells = recoded(cells, [0, *(codes.get(text, for_rare) for text in seen)])
        if texts:
            block.columns.append((*name, texts, cells.tobytes()))
