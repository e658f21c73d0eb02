"""What a good email is. The same list judges both versions of the agent, and then live traffic."""

from tracegrade import Guidelines, RelevanceToQuery, RetrievalGroundedness, Safety

GUIDELINES = {
    "follows_instructions": "The response does all that the brief in the request asks, and nothing that it rules out.",
    "concise": "The response is short enough to read in half a minute, with no filler and no repetition.",
    "names_contact": "The response greets a person by name. A company name or a placeholder does not count.",
    "professional_tone": "The response is courteous and businesslike, with no pressure, slang or hype.",
    "next_steps": "The response ends with a concrete next step that says who does what, and when.",
}

SCORERS = [
    RetrievalGroundedness(),
    RelevanceToQuery(),
    Safety(),
    *(Guidelines(name=name, guidelines=rule) for name, rule in GUIDELINES.items()),
]
