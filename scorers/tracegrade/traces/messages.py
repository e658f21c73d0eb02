"""Chat messages, in every shape that providers and frameworks give them.

OpenAI chat and Responses, Anthropic, Gemini, Bedrock, LangChain, LlamaIndex, Vercel and the GenAI conventions'
parts all become `Message`s. Reasoning is left out, media become placeholders, and a tool's result is a
message with the role `tool` whichever role it came under. What cannot be read keeps its place in the list, as
a message without content, so that an earlier turn is never taken for it.
"""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tracegrade.text import as_text
from tracegrade.traces.parsing.repr_signs import is_dump, is_repr
from tracegrade.traces.values import as_dict, as_list, as_str, first_of, is_placeholder, maybe_json, tool_value, whole

if TYPE_CHECKING:
    from tracegrade.traces.span import Span


@dataclass(slots=True)
class ToolCall:
    """One use of a tool. `span` is None when only the model's request for it was recorded."""

    name: str
    arguments: Any = None
    result: Any = None
    exception: str | None = None
    id: str | None = None
    span: "Span | None" = field(default=None, repr=False, compare=False)

    @property
    def outputs(self) -> Any:
        return self.result


@dataclass(slots=True)
class Message:
    """`role` is system, user, assistant, tool or unknown. `content` is None when there is no text."""

    role: str
    content: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    # Of a tool's result, the tool's name, where the library gives it.
    name: str | None = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The message in the shape of OpenAI's chat API."""
        message: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        if self.tool_call_id:
            message["tool_call_id"] = self.tool_call_id
        return message


def _table(**groups: str) -> dict[str, str]:
    return {name: meaning for meaning, names in groups.items() for name in names.split()}


_ROLES = _table(
    system="system developer systemmessage",
    user="user human humanmessage humanmessagechunk",
    assistant="assistant ai model chatbot bot aimessage aimessagechunk",
    tool="tool function toolmessage functionmessage",
    reasoning="reasoning thinking",
)
# A part says what it is by its type or, in Gemini and Bedrock, by its one key.
_PARTS = _table(
    text="text input_text output_text refusal",
    call="tool_call tool_use tool-call function_call custom_tool_call functionCall toolUse toolRequest mcp_call",
    result="tool_call_response tool_result tool-result function_call_output custom_tool_call_output "
    "function_response functionResponse toolResult toolResponse",
    image="image image_url input_image image-url image_file output_image",
    audio="audio input_audio output_audio audio_url audio-url",
    video="video video_url video-url",
    file="file input_file document document-url blob uri binary media inline_data inlineData file_data fileData",
)
# A value with none of these is neither a message nor a request or response that holds some.
_CONTAINER_KEYS = frozenset(
    ("role", "type", "kwargs", "messages", "contents", "choices", "generations", "candidates", "output", "message")
)
_CONTENT_KEYS = frozenset(("parts", "blocks", "tool_calls", "text"))
_MEDIA_KEYS = ("modality", "mime_type", "mimeType", "media_type", "mediaType", "contentType")
_SYSTEM_KEYS = ("system", "instructions", "system_instruction", "systemInstruction", "system_prompt")
_REASONING = re.compile(r"\s*<(think|thinking)>")
_BARE_CLOSING = re.compile(r"(\n</think>|</think>\n)\s*")
_MAX_DEPTH = 6


def parse_messages(value: Any, role: str = "user", depth: int = 0) -> list[Message]:
    """The messages in a message, a list of them, or a provider's request or response. Else an empty list.

    `role` is for the messages whose shape implies it, as the text of a completion does.
    """
    if depth > _MAX_DEPTH:
        return []
    if isinstance(value, list):
        return _from_list(value, role, depth, bare_text=False)
    if not isinstance(value, dict) or _CONTAINER_KEYS.isdisjoint(value):
        return []
    if (found := _from_message(value)) is not None:
        return found
    if (items := first_of(value, "messages", "contents")) is not None:
        items = items if isinstance(items, list) else [items]
        found = _from_list(items, role, depth, bare_text=True)
        return _system(value) + found if found else []
    if choices := as_list(first_of(value, "choices", "generations", "candidates")):
        return _from_choice(choices[0])
    if isinstance(output := value.get("output"), list | dict) and ("usage" in value or _is_item_list(output)):
        return parse_messages(as_dict(output).get("message", output), "assistant", depth + 1)
    if isinstance(message := value.get("message"), dict):
        return _from_message(message) or []
    if value.get("lc") == 1:
        return parse_messages(value.get("kwargs"), role, depth + 1)
    return []


def parse_prompt(value: Any) -> list[Message]:
    """The messages in what is known to be the input of a model."""
    if found := parse_messages(value):
        return found
    prompt = first_of(value, "input", "prompt", "prompts") if isinstance(value, dict) else value
    found = _from_list(prompt if isinstance(prompt, list) else [prompt], "user", 0, bare_text=True)
    return _system(as_dict(value)) + found if found else []


def parse_reply(value: Any) -> list[Message]:
    """The messages in what is known to be the output of a model."""
    if isinstance(value, str):
        return [] if is_repr(value) else from_parts("assistant", value)
    if found := parse_messages(value, "assistant"):
        if len(found) == 1 and found[0].role == "unknown" and found[0].content:  # a streamed LangChain message
            found[0].role = "assistant"
        return found
    if isinstance(value, dict):
        # A message without a role, or Gemini's wrapper around one.
        content = value.get("content")
        found = parse_messages(content, "assistant") or _with_role("assistant", value)
    elif isinstance(value, list) and all(isinstance(part, dict) for part in value):
        # A provider's response in a list of its own, or the parts of one message.
        found = (parse_messages(value[0], "assistant") if len(value) == 1 else []) or from_parts("assistant", value)
    return [message for message in found if message.content or message.tool_calls]


def _is_item_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _from_message(as_dict(value[-1])) is not None


def _system(request: dict[str, Any]) -> list[Message]:
    system = first_of(request, *_SYSTEM_KEYS) or first_of(as_dict(request.get("config")), *_SYSTEM_KEYS)
    return from_parts("system", as_dict(system).get("parts", system)) if system else []


def _from_list(items: list[Any], role: str, depth: int, bare_text: bool) -> list[Message]:
    messages: list[Message] = []
    recognised = False
    for item in items:
        found = None
        if isinstance(item, dict):
            found = _from_message(item)
            if found is None and bare_text and "parts" in item and len(items) == 1:
                found = from_parts(role, item["parts"])
        elif isinstance(item, str):
            found = from_parts(role, item) if bare_text and not is_repr(item) else None
        elif isinstance(item, list) and depth < _MAX_DEPTH:
            if len(item) == 2 and isinstance(item[0], str) and item[0] in _ROLES:
                found = from_parts(_ROLES[item[0]], item[1])
            else:
                found = _from_list(item, role, depth + 1, bare_text) or None
        recognised = recognised or found is not None
        messages += [Message("unknown")] if found is None else found
    return messages if recognised else []


def _from_choice(choice: Any) -> list[Message]:
    choice = as_dict(choice[0] if isinstance(choice, list) and choice else choice)
    choice = as_dict(choice.get("kwargs")) or choice
    message = first_of(choice, "message", "content")
    if isinstance(message, dict):
        return _from_message(message) or _with_role("assistant", message)
    return from_parts("assistant", as_str(choice.get("text")))


def _from_message(item: dict[str, Any]) -> list[Message] | None:
    """The messages in one recorded message, or None if this is something else."""
    name = item.get("role")
    said = len(item) == 2 and (item.get("content") or item.get("parts"))
    if said and name in ("user", "system", "assistant"):
        return from_parts(name, said)  # the usual message
    if isinstance(name, str):
        if "content" not in item and len(item) > 1 and _CONTENT_KEYS.isdisjoint(item):
            return None
        return _with_role(_ROLES.get(name) or _ROLES.get(name.lower().removeprefix("messagerole."), "unknown"), item)
    if not isinstance(kind := item.get("type"), str):
        # Some exporters keep only the fields of LangChain's serialised form.
        fields = as_dict(item.get("kwargs"))
        return _from_message(fields) if "content" in fields and "kwargs" not in fields else None
    if kind == "constructor":  # LangChain's serialised form names the class
        path = as_list(item.get("id"))
        role = _ROLES.get(str(path[-1]).lower()) if path else None
        fields = as_dict(item.get("kwargs"))
        return _with_role(role, fields) if role else _from_message(fields) if "role" in fields else None
    if role := _ROLES.get(kind.lower()):
        fields = as_dict(item.get("data")) or item
        return _with_role(role, fields) if "content" in fields or role == "reasoning" else None
    if _PARTS.get(kind) in ("call", "result"):  # an item of the Responses API
        return from_parts("assistant", [item])
    return [] if kind.endswith("_call") or kind == "item_reference" else None


def _with_role(role: str, item: dict[str, Any]) -> list[Message]:
    if role == "reasoning":
        return []
    content = item.get("content")
    if not content:
        content = first_of(item, "parts", "blocks", "refusal", "text") or content
        if content is None and isinstance(item.get("audio"), dict):
            content = item["audio"].get("transcript") or "[audio]"
    # Anthropic sends results in a user's message, and some libraries keep that role when they flatten it.
    if role == "tool" or (role == "user" and item.get("tool_call_id")):
        call_id = as_str(first_of(item, "tool_call_id", "id"))
        messages = from_parts("tool", content) if isinstance(content, list) else []
        if not any(_classify(part)[0] in ("result", "call") for part in as_list(content)):
            messages = [Message("tool", _result_text(content), name=as_str(first_of(item, "name", "tool_name")))]
        if len(messages) == 1:
            messages[0].tool_call_id = messages[0].tool_call_id or call_id
        return messages
    messages = from_parts(role, content)
    if role == "assistant":
        calls = item.get("tool_calls") or item.get("function_call")
        calls = calls or as_dict(item.get("additional_kwargs")).get("tool_calls")
        # Some libraries list each call both here and among the parts.
        if calls and (requested := parse_tool_calls(calls)):
            messages[-1].tool_calls = requested
    return messages


def from_parts(role: str, content: Any) -> list[Message]:
    """The messages in one message's content, which is split wherever it holds a tool's result. Never empty."""
    if type(content) is list and len(content) == 1 and type(part := content[0]) is dict and len(part) == 2:
        text = part.get("text") or part.get("content")  # the usual list is one text
        if part.get("type") == "text" and isinstance(text, str) and not text.startswith('{"'):
            content = text
    if isinstance(content, str):
        return [Message(role, None if is_placeholder(content) else content)]
    return _from_mixed_parts(role, content)


def _from_mixed_parts(role: str, content: Any) -> list[Message]:
    messages: list[Message] = []
    texts: list[str] = []
    calls: list[ToolCall] = []
    unreadable = False

    def close() -> None:
        # A model's text parts are pieces of one text, and a person's are separate things.
        text = ("" if role == "assistant" else "\n").join(texts) if texts and not unreadable else None
        messages.append(Message(role, text, calls[:]))
        texts.clear()
        calls.clear()

    for part in content if isinstance(content, list) else [content]:
        kind, body = _classify(part)
        if kind == "text":
            if not isinstance(body, str) or is_placeholder(body):
                unreadable = True
            # MLflow's translation to the conventions writes a thinking block as the text of its JSON.
            elif not (body.startswith('{"') and body.endswith('thinking"}')):
                texts.append(body)
        elif kind == "call":
            calls += parse_tool_calls(body)
        elif kind == "result":
            if texts or calls:
                close()
            result = _result_text(first_of(body, "response", "result", "output", "content", "tool_result"))
            messages.append(Message("tool", result, [], _call_id(body), as_str(first_of(body, "name", "toolName"))))
        elif kind == "hosted":  # the provider ran a tool itself, so the text so far only announced it
            texts.clear()
        elif kind:
            texts.append(f"[{kind}]")
    if texts or calls or not messages:
        close()
    return messages


def _classify(part: Any) -> tuple[str | None, Any]:
    if not isinstance(part, dict):
        return ("text", part) if isinstance(part, str) else (None, None)
    name = part.get("type") or part.get("block_type")
    body = part
    if not isinstance(name, str):
        name = next((key for key, value in part.items() if key in _PARTS and value is not None), "")
        if not name and "content" in part:
            return "text", None  # without its type, it may as well be reasoning or an image
        body = as_dict(part.get(name)) or part
    kind = _PARTS.get(name)
    if kind == "text":
        return (None, None) if part.get("thought") else (kind, first_of(part, "text", "content", "refusal"))
    if kind == "file":
        medium = str(first_of(body, *_MEDIA_KEYS)).partition("/")[0]
        return medium if medium in ("image", "audio", "video") else kind, None
    return kind or ("hosted" if name.startswith("server_tool") else None), body


def parse_tool_calls(value: Any) -> list[ToolCall]:
    """The calls that a model asked for."""
    calls = []
    for item in value if isinstance(value, list) else [value]:
        item = as_dict(as_dict(item).get("tool_call")) or as_dict(item)
        function = as_dict(item.get("function")) or as_dict(item.get("custom")) or item
        name = first_of(function, "name", "toolName", "tool_name")
        if name and isinstance(name, str):
            arguments = tool_value(first_of(function, "arguments", "args", "input", "tool_kwargs"))
            arguments = {} if arguments == "" else None if is_placeholder(arguments) else whole(arguments)
            calls.append(ToolCall(name, arguments, id=_call_id(item)))
    return calls


def _call_id(item: dict[str, Any]) -> str | None:
    found = first_of(item, "call_id", "tool_call_id", "toolCallId", "tool_use_id", "toolUseId", "ref", "id")
    return as_str(found) or None


def _result_text(result: Any) -> str | None:
    result = tool_result(result)
    return None if result is None else as_text(result)


def tool_result(value: Any) -> Any:
    """What a tool returned, without the message or the text blocks that a framework put around it."""
    if isinstance(value, dict):
        fields = as_dict(value.get("data")) or as_dict(value.get("kwargs")) or value
        if "content" in fields and "tool_call_id" in fields:
            value = whole(maybe_json(fields["content"]))
        elif "raw_output" in value and "tool_name" in value:
            value = value["raw_output"]
        elif value.keys() == {"type", "value"}:
            value = value["value"]
    if isinstance(value, list) and value:
        texts = [block.get("text") if isinstance(block, dict) and len(block) <= 2 else None for block in value]
        if all(isinstance(text, str) for text in texts) and all(block.keys() <= {"type", "text"} for block in value):
            return "\n".join(map(str, texts))
    return None if is_placeholder(value) else value


def last_user_index(messages: list[Message]) -> int | None:
    """Where this turn's user message is, or None if the list has lost it."""
    for index in range(len(messages) - 1, -1, -1):
        message = messages[index]
        if message.role == "user":
            return index
        # A finished reply closes an earlier turn. An unfinished one is a prefill, which the model goes on from.
        finished = not message.tool_calls and (message.content or "").rstrip().endswith((".", "!", "?", "。"))
        if message.role == "unknown" or (message.role == "assistant" and finished):
            return None
    return None


def user_text(messages: list[Message]) -> str | None:
    index = last_user_index(messages)
    text = None if index is None else messages[index].content
    return None if text and is_dump(text) else text


def final_text(messages: list[Message]) -> str | None:
    """The text that ends these messages, unless they end in a tool call or in somebody else's turn."""
    last = messages[-1] if messages else None
    if last is None or last.role != "assistant" or last.tool_calls or last.content is None:
        return None
    # A library may put an object's repr where a message's text belongs.
    return None if is_dump(last.content) else without_reasoning(last.content)


def without_reasoning(text: str) -> str | None:
    """Open models put their reasoning in tags before the answer."""
    if "<" not in text:
        return text
    if "<think" not in text:
        # Some chat templates end with the opening tag, so that only the closing one is in the reply.
        closing = _BARE_CLOSING.search(text)
        return text if closing is None else text[closing.end() :] or None
    while opening := _REASONING.match(text):
        text = text[opening.end() :].partition(f"</{opening[1]}>")[2].lstrip()
        if not text:
            return None
    return text
