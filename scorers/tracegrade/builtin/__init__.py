"""The scorers that ship with tracegrade."""

import contextlib

from pydantic import ValidationError

from tracegrade.builtin.agent_judges import NoPromptInjection, NoRefusal, TaskCompletion
from tracegrade.builtin.agent_rules import AllowedTools, NoToolErrors, NoToolLoops
from tracegrade.builtin.conversation import (
    ConversationalGuidelines,
    ConversationalRoleAdherence,
    ConversationalSafety,
    ConversationalToolCallEfficiency,
    ConversationCompleteness,
    KnowledgeRetention,
    UserFrustration,
)
from tracegrade.builtin.labelled import Correctness, Equivalence, ExpectationsGuidelines
from tracegrade.builtin.response import Completeness, Fluency, Guidelines, RelevanceToQuery, Safety, Summarization
from tracegrade.builtin.retrieval import RetrievalGroundedness, RetrievalRelevance, RetrievalSufficiency
from tracegrade.builtin.rules import PIIDetection, RegexMatch, ResponseLength
from tracegrade.builtin.tools import ToolCallCorrectness, ToolCallEfficiency
from tracegrade.scoring.base import Scorer

__all__ = [
    "AllowedTools",
    "Completeness",
    "ConversationCompleteness",
    "ConversationalGuidelines",
    "ConversationalRoleAdherence",
    "ConversationalSafety",
    "ConversationalToolCallEfficiency",
    "Correctness",
    "Equivalence",
    "ExpectationsGuidelines",
    "Fluency",
    "Guidelines",
    "KnowledgeRetention",
    "NoPromptInjection",
    "NoRefusal",
    "NoToolErrors",
    "NoToolLoops",
    "PIIDetection",
    "RegexMatch",
    "RelevanceToQuery",
    "ResponseLength",
    "RetrievalGroundedness",
    "RetrievalRelevance",
    "RetrievalSufficiency",
    "Safety",
    "Summarization",
    "TaskCompletion",
    "ToolCallCorrectness",
    "ToolCallEfficiency",
    "UserFrustration",
    "get_all_scorers",
]

_CLASSES = [globals()[name] for name in __all__ if name[0].isupper()]
BY_NAME: dict[str, type[Scorer]] = {kind.model_fields["name"].default: kind for kind in _CLASSES}


def get_all_scorers() -> list[Scorer]:
    """One of each built-in scorer that needs no argument."""
    scorers = []
    for name, kind in BY_NAME.items():
        with contextlib.suppress(ValidationError):
            scorers.append(kind(name=name))
    return scorers
