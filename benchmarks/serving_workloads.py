"""The workloads of `benchmarks.serving`: greedy OpenAI chat requests for real weights."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from benchmarks.dialects import (
    UnsupportedWorkloadError,
    get_dialect,
    make_choice_fields,
    make_length_fields,
    make_schema_fields,
)
from benchmarks.inputs import (
    LABELS,
    PRODUCTS,
    Json,
    make_image_part,
    make_messages,
    make_object_schema,
    make_sentence,
    matches_schema_keys,
)

COMPLAINTS = {
    "billing": ["I was charged twice for the {}.", "The invoice for my {} has the wrong total."],
    "shipping": ["My {} has not arrived yet.", "The courier left the {} at another address."],
    "returns": ["I want to send the {} back.", "Can I swap this {} for a smaller one?"],
    "technical": ["The {} stopped working today.", "My {} makes a noise and then turns off."],
    "account": ["I cannot log in to order a {}.", "Change my email before I buy the {}."],
}
FEW_SHOT_PROMPT = f"Sort each message into one of: {', '.join(LABELS)}.\n\n" + "".join(
    f"Message: {templates[index % 2].format(product)}\nLabel: {label}\n\n"
    for index, product in enumerate(PRODUCTS[:3])
    for label, templates in COMPLAINTS.items()
)
SHORT_STRING = {"type": "string", "maxLength": 24}
PERSON_SCHEMA = make_object_schema(
    {"name": SHORT_STRING, "age": {"type": "integer"}, "job": SHORT_STRING, "city": SHORT_STRING}
)


@dataclass(frozen=True)
class Workload:
    title: str
    # Takes a generator seeded per request, and one seeded identically for all requests of a run.
    make_messages: Callable[[Random, Random], list[Json]]
    concurrency: int
    max_tokens: int  # also the exact output length, unless the output is constrained
    unit: str = "req/s"
    has_image: bool = False
    labels: list[str] | None = None
    schema: Json | None = None

    def build_body(self, server_name: str, seed: str, index: int) -> Json | None:
        """Return a request in the dialect of `server_name`, or None if it cannot express it."""
        messages = self.make_messages(Random(f"{seed} {self.title} {index}"), Random(seed))
        body = {"messages": messages, "max_tokens": self.max_tokens, "temperature": 0}
        dialect = get_dialect(server_name)
        if self.schema:
            is_baseline = server_name.startswith("baseline")
            return None if is_baseline else body | make_schema_fields(self.schema)
        if not self.labels:
            return body | make_length_fields(dialect, self.max_tokens)
        try:
            return body | make_choice_fields(dialect, self.labels)
        except UnsupportedWorkloadError:
            return None

    def is_valid_output(self, text: str, num_tokens: int) -> bool:
        """Return whether the output satisfies the constraint, or has the requested length."""
        if self.labels:
            return text in self.labels
        if self.schema:
            return matches_schema_keys(text, self.schema)
        return num_tokens == self.max_tokens


def _make_story_prompt(random: Random, _: Random) -> list[Json]:
    return make_messages(f"{make_sentence(random)} Write a long story about what happened next.")


def _make_ticket_prompt(random: Random, _: Random) -> list[Json]:
    complaint = random.choice(COMPLAINTS[random.choice(LABELS)]).format(random.choice(PRODUCTS))
    ticket = f"Message: Order {random.randrange(10**5)}. {complaint}\nLabel:"
    return make_messages(FEW_SHOT_PROMPT + ticket)


def _make_extraction_prompt(random: Random, _: Random) -> list[Json]:
    return make_messages(f"{make_sentence(random)} Give the name, age, job and city as JSON.")


def _make_new_image_prompt(random: Random, _: Random) -> list[Json]:
    return make_messages("Describe this image in detail.", make_image_part(random))


def _make_same_image_prompt(random: Random, shared_random: Random) -> list[Json]:
    question = f"Question {random.randrange(10**4)}: is there a {random.choice(PRODUCTS)}? Explain."
    return make_messages(question, make_image_part(shared_random))


WORKLOADS = {
    "one": Workload("1 client", _make_story_prompt, 1, 96, "tok/s"),
    "sixteen": Workload("16 clients", _make_story_prompt, 16, 48, "tok/s"),
    "classify": Workload("Classify, 8 clients", _make_ticket_prompt, 8, 8, labels=LABELS),
    "json": Workload("JSON, 4 clients", _make_extraction_prompt, 4, 128, schema=PERSON_SCHEMA),
    "new-image": Workload("New image", _make_new_image_prompt, 1, 24, has_image=True),
    "same-image": Workload(
        "Same image, new question", _make_same_image_prompt, 1, 24, has_image=True
    ),
}
