"""The state of one conversation, and the messages that wait to be added to it."""

from dataclasses import dataclass, field

from rollout_client.token_buffer import TokenBuffer, TokenBufferSet
from rollout_client.types import Message, StopReason, ToolCall

from ..chat.template import ToolSchema
from ..errors import redact_message_content


class BudgetExceededError(Exception):
    """There is no next turn, because of the budget that `reason` names."""

    def __init__(self, reason: StopReason) -> None:
        self.reason = reason


@dataclass(slots=True)
class PendingMessage:
    """A message for the next prompt. A tool result comes with the record of its `call`, and may be truncated."""

    message: Message
    call: ToolCall | None = None
    inline: bool = False
    """The content continues the assistant's last message."""

    def __post_init__(self) -> None:
        """Redact the service's secrets. Every text of a task, an environment or an agent enters a prompt this way."""
        content = self.message.get("content")
        if isinstance(content, str):
            self.message = self.message | {"content": redact_message_content(content)}


@dataclass(eq=False)
class ConversationState:
    """One sequence of messages. The tool loop has one; an agent may have several in one episode."""

    tools: list[ToolSchema] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    """The messages as the model first saw them."""
    prompt_messages: int = 0
    condensed_contents: dict[int, str] = field(default_factory=dict)
    """The text that has since replaced the content of the messages at these indices."""
    buffers: TokenBufferSet = field(default_factory=TokenBufferSet)
    """These are not shared, because a buffer that another conversation extended could not take this one's bridge."""
    current_buffer: TokenBuffer | None = None
    """The buffer that holds the last turn."""
    max_context_tokens: int | None = None
    """Set when the first prompt is known."""
    last_token_id: int = -1
    has_tool_results: bool = False

    @property
    def system_messages(self) -> list[Message]:
        return [message for message in self.messages[:1] if message["role"] == "system"]

    def get_visible_messages(self) -> list[Message]:
        """Return the messages as the model sees them now, with condensed contents."""
        condensed = self.condensed_contents
        return [
            message | {"content": condensed[index]} if index in condensed else message
            for index, message in enumerate(self.messages)
        ]

    def add_messages(self, messages: list[Message]) -> None:
        self.messages += messages
        self.has_tool_results = self.has_tool_results or any(message["role"] == "tool" for message in messages)

    def extend_last_message(self, continuation: Message) -> None:
        """Append the content of `continuation` to the last message, which keeps its other fields."""
        last = self.messages[-1]
        self.messages[-1] = continuation | last | {"content": last["content"] + continuation["content"]}

    def replace_last_message(self, message: Message) -> None:
        self.messages[-1] = message

    def rewind(self, message_count: int) -> None:
        """Keep only the first `message_count` messages. The others must not be in a token buffer."""
        if len(self.messages) > message_count:
            retained = self.messages[:message_count]
            self.messages = []
            self.has_tool_results = False
            self.add_messages(retained)

    def end_first_prompt(self) -> None:
        """Record that the messages so far are the first prompt."""
        self.prompt_messages = len(self.messages)

    def set_context_limit(self, max_context_tokens: int) -> None:
        self.max_context_tokens = max_context_tokens

    def record_turn(self, buffer: TokenBuffer, last_token_id: int) -> None:
        self.current_buffer = buffer
        self.last_token_id = last_token_id
