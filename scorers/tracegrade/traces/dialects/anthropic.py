"""The spans that Anthropic's SDK makes itself, which follow the GenAI conventions."""

from tracegrade.traces.dialects.genai import CAPTURE, GenAi


class AnthropicSdk(GenAi):
    name = "Anthropic SDK"
    scopes = ("com.anthropic",)
    capture_switch = f"set {CAPTURE}=span_only, or add an instrumentation library that records Anthropic's messages"
