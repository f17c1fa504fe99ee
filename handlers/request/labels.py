"""Zero-shot classification as a chat question with the labels as `choices`."""

from collections.abc import Sequence
from dataclasses import replace

from handlers.errors import RequestError
from handlers.request.conversation import Conversation, Message


def build_label_question(labels: Sequence[str], hypothesis_template: str | None) -> str:
    if hypothesis_template is None:
        instruction = "Which of these labels fits best"
    elif "{}" in hypothesis_template:
        statement = hypothesis_template.replace("{}", "___")
        instruction = f'Which of these labels best completes the statement "{statement}"'
    else:
        raise RequestError(
            'hypothesis_template: has no {} placeholder for the label, as in "This is about {}."'
        )
    return f"{instruction}: {', '.join(labels)}? Answer with the label only."


def append_question(conversation: Conversation, question: str) -> tuple[Message, ...]:
    """Append `question` to the text, image or messages to classify."""
    if isinstance(conversation, str):
        return (Message("user", (f"Text: {conversation}\n\n{question}",)),)
    *history, last_message = conversation
    if last_message.role != "user":
        return (*conversation, Message("user", (question,)))
    parts = [part for part in last_message.parts if part]
    if parts and isinstance(parts[-1], str):
        question = f"{parts.pop()}\n\n{question}"
    return (*history, replace(last_message, parts=(*parts, question)))
