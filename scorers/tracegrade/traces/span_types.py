"""The kinds of span."""


class SpanType:
    """Plain strings. Any other string is a valid custom type."""

    LLM = "LLM"
    CHAT_MODEL = "CHAT_MODEL"
    CHAIN = "CHAIN"
    AGENT = "AGENT"
    TOOL = "TOOL"
    RETRIEVER = "RETRIEVER"
    RERANKER = "RERANKER"
    EMBEDDING = "EMBEDDING"
    PARSER = "PARSER"
    MEMORY = "MEMORY"
    WORKFLOW = "WORKFLOW"
    TASK = "TASK"
    GUARDRAIL = "GUARDRAIL"
    EVALUATOR = "EVALUATOR"
    UNKNOWN = "UNKNOWN"


MODEL_CALLS = frozenset({SpanType.LLM, SpanType.CHAT_MODEL})
# Steps whose output serves the app and is never its answer. The same goes for every span below them.
SIDE_STEPS = frozenset(
    {
        SpanType.TOOL,
        SpanType.RETRIEVER,
        SpanType.RERANKER,
        SpanType.EMBEDDING,
        SpanType.MEMORY,
        SpanType.GUARDRAIL,
        SpanType.EVALUATOR,
    }
)
