"""The names that tracegrade writes on spans. docs/wire-format.md describes them."""

# An assessment, as a span event
EVENT = "gen_ai.evaluation.result"
NAME = "gen_ai.evaluation.name"
VALUE = "gen_ai.evaluation.score.value"
LABEL = "gen_ai.evaluation.score.label"
EXPLANATION = "gen_ai.evaluation.explanation"
ERROR_TYPE = "error.type"
ERROR_MESSAGE = "tracegrade.error_message"
JSON_VALUE = "tracegrade.value"  # a list or dict value, as JSON
SOURCE = "tracegrade.source"
SOURCE_ID = "tracegrade.source_id"
SAMPLE_RATE = "tracegrade.sample_rate"
SELECTED_BY = "tracegrade.selected_by"  # of a live result: sample, rule or suspect
SCORER = "tracegrade.scorer"  # only where it differs from the assessment's name
SCORER_VERSION = "tracegrade.scorer_version"
METADATA_PREFIX = "tracegrade.metadata."

# Span attributes
EVAL_PREFIX = "eval."
VERDICT = "tracegrade.verdict"
SKIPPED_PREFIX = "tracegrade.skipped."
ERROR_PREFIX = "tracegrade.error."
PARTIAL_PREFIX = "tracegrade.partial."

# A span that carries late results for its parent: it has this name and this attribute.
EVALUATION_SPAN = "evaluation"
SCORED_AT = "tracegrade.scored_at"

# A resource or span attribute of traces that `evaluate()` made. They are not monitored.
RUN_ID = "tracegrade.run_id"

# Assessment metadata
SESSION = "mlflow.trace.session"
CHUNK_INDEX = "chunk_index"
SAMPLED_SPANS = "sampled_spans"
