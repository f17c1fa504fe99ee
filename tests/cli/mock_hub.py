"""A mock of the Hub, Inference Endpoints and replica routes that `handlers deploy` calls."""

import base64
import hashlib
import json
import re
from functools import partial
from urllib.parse import urlsplit

TOKEN = "hf_notARealToken"
TIMESTAMP = "2027-01-01T00:00:00.000Z"

WEIGHT_SUFFIXES = (".safetensors", ".bin")
FIRST_RANGE_BYTES = 100_001  # The size of the Hub client's first request for a header.
# Instance type: (accelerator, GB per unit, USD per unit-hour, unit counts).
INSTANCE_TYPES = {
    "nvidia-h200": ("gpu", 141, 5.0, (1, 2, 4, 8)),
    "nvidia-rtx-pro-6000": ("gpu", 96, 2.75, (1, 2, 4, 8)),
    "nvidia-a100": ("gpu", 80, 2.5, (1, 2, 4, 8)),
    "nvidia-l40s": ("gpu", 48, 1.8, (1, 4, 8)),
    "nvidia-a10g": ("gpu", 24, 1.0, (1, 4)),
    "nvidia-l4": ("gpu", 24, 0.8, (1, 4)),
    "nvidia-t4": ("gpu", 16, 0.5, (1, 4)),
    "intel-spr": ("cpu", 2, 0.0335, (1, 2, 4, 8, 16)),
}


def build_hardware_list():
    """Return the entries that `InferenceEndpointHardware.from_raw` parses, by id."""
    return {
        f"{instance_type}-x{count}": {
            "accelerator": accelerator,
            "instanceType": instance_type,
            "instanceSize": f"x{count}",
            "architecture": instance_type,
            "numAccelerators": count,
            "numCpus": count if accelerator == "cpu" else 7 * count,
            "memoryGb": memory_gb * count if accelerator == "cpu" else 300 * count,
            "gpuMemoryGb": memory_gb * count if accelerator == "gpu" else None,
            "pricePerHour": price * count,
            "geoRegions": make_region_statuses(),
            "deprecated": False,
            "reserved": False,
            "quota": {"maxAccelerators": 16, "usedAccelerators": 0},
        }
        for instance_type, (accelerator, memory_gb, price, counts) in INSTANCE_TYPES.items()
        for count in counts
    }


def make_region_statuses(**overrides):
    statuses = {"us": "available", "eu": "low_availability"} | overrides
    return [{"geoRegionName": name, "computeStatus": status} for name, status in statuses.items()]


def compute_blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class MockHub:
    def __init__(self):
        self.url = None
        self.repos = {}
        self.endpoints = {}
        self.writes = []  # (method, path, body) of each mutating API call.
        self.states = ["pending", "initializing", "running"]  # The last state repeats.
        self.status_message = ""
        self.replica_statuses = [503, 200]
        self.create_error = None  # If set, the (status, body) response to endpoint creation.
        self.poll_errors = []  # The responses to the next polls; None is a successful poll.
        self.hardware = build_hardware_list()
        self.header_reads = []  # (repository, path) of each range request for a header.
        self.weight_downloads = []  # (repository, path) of any other GET of a weight file.

    def add_repo(self, name, files, **info):
        self.repos[name] = {"files": files, "private": False, "gated": False} | info

    def add_directory(self, name, directory, **info):
        files = {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}
        self.add_repo(name, files, **info)

    def get_commit_hash(self, name):
        files = sorted((path, hash(data)) for path, data in self.repos[name]["files"].items())
        return hashlib.sha1(repr(files).encode()).hexdigest()

    def __call__(self, method, path, headers, body):
        path = urlsplit(path).path
        if method in ("POST", "PUT") and path != "/replica":
            self.writes.append((method, path, body))
        routes = {
            r"GET /api/models/([^/]+/[^/]+)(?:/revision/[^/]+)?": self.get_model_info,
            r"(?:GET|HEAD) /([^/]+/[^/]+)/resolve/[^/]+/(.+)": partial(
                self.download_file, method, headers.get("Range")
            ),
            r"POST /api/repos/create": self.create_repo,
            r"POST /api/models/(.+)/preupload/main": self.get_upload_modes,
            r"POST /api/models/(.+)/commit/main": self.create_commit,
            r"GET /v2/compute/([^/]+)": self.list_hardware,
            r"GET /v2/endpoint/([^/]+/[^/]+)": self.poll_endpoint,
            r"POST /v2/endpoint/([^/]+)": self.create_endpoint,
            r"PUT /v2/endpoint/([^/]+/[^/]+)": self.update_endpoint,
            r"POST /v2/endpoint/([^/]+/[^/]+)/resume": self.get_endpoint,
            r"POST /replica": self.call_replica,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, f"{method} {path}"):
                return route(body, *match.groups())
        return 404, {"error": "no such route"}

    def get_model_info(self, _, name):
        if name not in self.repos:
            return 404, {"error": "no such repository"}, {"X-Error-Code": "RepoNotFound"}
        info = dict(self.repos[name])
        siblings = [
            {"rfilename": path, "size": len(data), "blobId": compute_blob_id(data)}
            for path, data in info.pop("files").items()
        ]
        return 200, info | {"id": name, "sha": self.get_commit_hash(name), "siblings": siblings}

    def download_file(self, method, byte_range, _, name, path):
        if name not in self.repos:
            return self.get_model_info(_, name)
        headers = {"X-Repo-Commit": self.get_commit_hash(name)}
        data = self.repos[name]["files"].get(path)
        if data is None:
            return 404, {}, headers | {"X-Error-Code": "EntryNotFound"}
        start, end = map(int, re.findall(r"\d+", byte_range)) if byte_range else (0, len(data) - 1)
        if method == "GET" and path.endswith(WEIGHT_SUFFIXES):
            header_size = max(8 + int.from_bytes(data[:8], "little"), FIRST_RANGE_BYTES)
            is_header = byte_range and path.endswith(".safetensors") and end < header_size
            (self.header_reads if is_header else self.weight_downloads).append((name, path))
        headers["ETag"] = f'"{compute_blob_id(data)}"'
        return 206 if byte_range else 200, data[start : end + 1], headers

    def list_hardware(self, _, namespace):
        return 200, {"computes": list(self.hardware.values())}

    def create_repo(self, body):
        request = json.loads(body)
        name = f"{request['organization']}/{request['name']}"
        if name in self.repos:
            return 409, {"error": "repository exists", "url": f"{self.url}/{name}"}
        private = request.get("private") is True or request.get("visibility") == "private"
        self.add_repo(name, {}, private=private)
        return 200, {"url": f"{self.url}/{name}"}

    def get_upload_modes(self, body, name):
        files = json.loads(body)["files"]
        mode = {"uploadMode": "regular", "shouldIgnore": False}
        return 200, {"files": [mode | {"path": file["path"]} for file in files]}

    def create_commit(self, body, name):
        files = self.repos[name]["files"]
        for operation in map(json.loads, body.splitlines()):
            value = operation["value"]
            if operation["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif operation["key"] == "deletedFile":
                del files[value["path"]]
        sha = self.get_commit_hash(name)
        return 200, {"commitOid": sha, "commitUrl": f"{self.url}/{name}/commit/{sha}"}

    def create_endpoint(self, body, namespace):
        if self.create_error:
            return self.create_error
        endpoint = json.loads(body)
        self.endpoints[f"{namespace}/{endpoint['name']}"] = endpoint
        return self.get_endpoint(body, f"{namespace}/{endpoint['name']}")

    def update_endpoint(self, body, name):
        for section, values in json.loads(body).items():
            self.endpoints[name][section] |= values
        return self.get_endpoint(body, name)

    def poll_endpoint(self, body, name):
        error = self.poll_errors.pop(0) if self.poll_errors and name in self.endpoints else None
        return error or self.get_endpoint(body, name)

    def get_endpoint(self, _, name):
        if name not in self.endpoints:
            return 404, {"error": "no such endpoint"}
        state = pop_or_repeat_last(self.states)
        status = {
            "state": state,
            "message": self.status_message,
            "createdAt": TIMESTAMP,
            "updatedAt": TIMESTAMP,
        }
        if state in ("running", "scaledToZero"):
            status["url"] = f"{self.url}/replica"
        return 200, self.endpoints[name] | {"status": status, "healthRoute": "/health"}

    def call_replica(self, _):
        status = pop_or_repeat_last(self.replica_statuses)
        return status, [{"generated_text": " there"}] if status == 200 else {
            "error": "replica error"
        }


def pop_or_repeat_last(values):
    return values.pop(0) if len(values) > 1 else values[0]
