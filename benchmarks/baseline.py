"""The baseline: a typical custom handler, which calls `generate()` once per request.

It reads a chat request from `inputs`, because a host requires that key. Run as a module, it
serves one request at a time, as a host does.
"""

import base64
import io
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import torch
import transformers
from PIL import Image


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        path = os.environ.get("HANDLERS_MODEL", path)
        self.dtype = getattr(torch, os.environ.get("HANDLERS_DTYPE", "bfloat16"))
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.has_vision = hasattr(transformers.AutoConfig.from_pretrained(path), "vision_config")
        if self.has_vision:
            self.processor = transformers.AutoProcessor.from_pretrained(path)
            self.tokenizer, class_name = self.processor.tokenizer, "AutoModelForImageTextToText"
        else:
            self.processor = transformers.PreTrainedTokenizerFast.from_pretrained(path)
            self.tokenizer, class_name = self.processor, "AutoModelForCausalLM"
        model = getattr(transformers, class_name).from_pretrained(path, torch_dtype=self.dtype)
        self.model = model.to(self.device)

    def __call__(self, body: dict[str, Any]) -> dict[str, Any]:
        request = body["inputs"]
        inputs = self._encode_messages(request["messages"]).to(self.device)
        num_prompt_tokens = inputs["input_ids"].shape[1]
        options = {"min_new_tokens": request.get("min_new_tokens", 0)}
        if "choices" in request:
            options["prefix_allowed_tokens_fn"] = self._make_choice_constraint(
                request["choices"], num_prompt_tokens
            )
        with torch.inference_mode():
            output = self.model.generate(
                **inputs, max_new_tokens=request["max_tokens"], do_sample=False, **options
            )
        output_ids = output[0, num_prompt_tokens:]
        text = self.tokenizer.decode(output_ids, skip_special_tokens=True)
        usage = {"prompt_tokens": num_prompt_tokens, "completion_tokens": len(output_ids)}
        return {"choices": [{"message": {"content": text}}], "usage": usage}

    def _encode_messages(self, messages: list[dict[str, Any]]) -> Any:
        if not self.has_vision:
            text = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
            return self.tokenizer(
                text, add_special_tokens=False, return_token_type_ids=False, return_tensors="pt"
            )
        images = []
        for part in messages[-1]["content"]:
            if part["type"] == "image_url":
                data = base64.b64decode(part.pop("image_url")["url"].partition(",")[2])
                images.append(Image.open(io.BytesIO(data)).convert("RGB"))
                part["type"] = "image"
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        return self.processor(text=text, images=images, return_tensors="pt").to(self.dtype)

    def _make_choice_constraint(self, choices: list[str], num_prompt_tokens: int) -> Any:
        choice_ids = [
            [*self.tokenizer.encode(choice, add_special_tokens=False), self.tokenizer.eos_token_id]
            for choice in choices
        ]

        def get_allowed_tokens(_: int, token_ids: torch.Tensor) -> list[int]:
            prefix = token_ids[num_prompt_tokens:].tolist()
            return [ids[len(prefix)] for ids in choice_ids if ids[: len(prefix)] == prefix]

        return get_allowed_tokens


def main() -> None:
    handler = EndpointHandler()

    class RequestHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._send_json("Ok")

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self._send_json(handler(body))

        def _send_json(self, response: Any) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(response).encode())

    HTTPServer.request_queue_size = 128
    HTTPServer(("127.0.0.1", int(sys.argv[1])), RequestHandler).serve_forever()


if __name__ == "__main__":
    main()
