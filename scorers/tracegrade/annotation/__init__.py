"""Writes results on spans, in the format of docs/wire-format.md.

`encode` turns an outcome into bytes once, wherever it was scored. `splice` adds those to spans.
"""

from tracegrade.annotation.encode import Result, encode
from tracegrade.annotation.splice import additions, annotate_trace, evaluation_span, splice, trace_verdict

__all__ = ["Result", "additions", "annotate_trace", "encode", "evaluation_span", "splice", "trace_verdict"]
