"""A mock endpoint, and builders and readers of batch files."""

import json
import time


class EchoEndpoint:
    """A mock endpoint that echoes `inputs`.

    It first returns each of `statuses` once. `hooks[inputs]()` runs before that request's
    response, and may return another response.
    """

    def __init__(self):
        self.received_inputs, self.processed_inputs, self.statuses = [], [], []
        self.hooks, self.headers, self.model_id = {}, None, "first-model"

    def __call__(self, method, path, headers, body):
        if method == "GET":
            if path != "/v1/models" or self.model_id is None:
                return 404, {"error": "route not found"}
            return 200, {"data": [{"id": self.model_id}]}
        self.headers = headers
        self.received_inputs.append(text := json.loads(body)["inputs"])
        if self.statuses and (status := self.statuses.pop(0)) != 200:
            return status, {"error": f"status {status}"}
        if isinstance(response := self.hooks.get(text, tuple)(), tuple) and response:
            return response
        self.processed_inputs.append(text)
        return 200, [{"generated_text": text}]

    def pop_received_inputs(self):
        inputs, self.received_inputs = self.received_inputs, []
        return sorted(inputs)


def encode_requests(texts):
    return "".join(json.dumps({"inputs": text}) + "\n" for text in texts).encode()


def read_records(output_path):
    return [json.loads(line) for line in output_path.read_bytes().splitlines()]


def read_texts(output_path):
    """Return each record's generated text, or None for an error."""
    return [
        record["reply"][0]["generated_text"] if "reply" in record else None
        for record in read_records(output_path)
    ]


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"the condition was false for {timeout_s} s"
        time.sleep(0.01)
