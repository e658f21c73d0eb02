"""`TRACEGRADE_SCORE_API`: writes each assessment through the API of a backend that keeps scores apart from spans.

What a departure writes on spans also goes to a stream of the journal, and the `writer` reads that at the API's pace.
A score's id follows from what it is about, and each product replaces a score that has the same id. So whatever is in
doubt, after a crash or a timeout, is simply written again.
"""
