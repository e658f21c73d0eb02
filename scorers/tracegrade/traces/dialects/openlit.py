"""OpenLIT, which follows the GenAI conventions."""

from tracegrade.traces.dialects.genai import GenAi


class OpenLit(GenAi):
    name = "OpenLIT"
    scopes = ("openlit",)
    namespaces = ("openlit",)
    capture_switch = "pass capture_message_content=True to openlit.init()"
