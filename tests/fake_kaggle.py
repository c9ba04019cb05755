"""A strict fake of Kaggle's API on loopback. The real SDK reaches it as its HTTP proxy."""

import base64
import json
import sys
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

USER = "made-up-user"
KEY = "made-up-key-51c2"
TOKEN = "made-up-token-9d7e"
REFRESH_TOKEN = "made-up-refresh-token-07ab"
PAGE_SIZE = 3
DAILY_LIMIT = 5
VALID_AUTHORIZATIONS = {
    f"Basic {base64.b64encode(f'{USER}:{KEY}'.encode()).decode()}",
    f"Bearer {TOKEN}",
}
PUBLIC_SERVICES = {"security.OAuthService", "users.AccountService"}


@dataclass
class Response:
    """`fault` is "drop", "hang" or "truncate". With `is_processed`, the request takes effect."""

    status: int = 200
    body: object = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    fault: str = ""
    is_processed: bool = False


class RejectedRequestError(Exception):
    """Its arguments are the status code and the message."""


def make_error_response(status, message, **headers):
    return Response(status, {"error": {"code": status, "message": message}}, headers)


def check_request(condition, status, message):
    if not condition:
        raise RejectedRequestError(status, message)


class FakeKaggle(ThreadingHTTPServer):
    """`overrides[method]` is a queue of responses that replace the normal ones."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.routes = {
            "security.OAuthService": {"IntrospectToken": self.introspect_token},
            "users.AccountService": {"GenerateAccessToken": self.generate_access_token},
            "competitions.CompetitionApiService": {
                "GetCompetition": lambda _: self.competition,
                "ListCompetitionPages": self.list_pages,
                "DownloadDataFiles": self.download_data_files,
                "GetSubmissionLimits": self.get_limits,
                "StartSubmissionUpload": self.start_upload,
                "CreateSubmission": self.create_submission,
                "CreateCodeSubmission": self.create_code_submission,
                "GetSubmission": self.get_submission,
                "ListSubmissions": self.list_submissions,
            },
            "blobs.BlobApiService": {"StartBlobUpload": self.start_upload},
            "datasets.DatasetApiService": {
                "GetDatasetStatus": self.get_dataset_status,
                "CreateDataset": self.create_dataset,
                "DownloadDataset": self.download_dataset,
            },
            "kernels.KernelsApiService": {
                "SaveKernel": self.save_kernel,
                "GetKernelSessionStatus": self.get_kernel_status,
                "ListKernelSessionOutput": self.list_kernel_outputs,
            },
        }
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.archives = {}
        self.archive_name = "archive.zip"
        self.competition = {"evaluationMetric": "Roc Auc Score"}
        self.evaluation_page = ""
        self.remaining_submissions = DAILY_LIMIT
        self.uploads = []
        self.submissions = []
        self.calls = []
        self.overrides = defaultdict(list)
        self.storage = {}
        self.upload_requests = {}
        self.partial_uploads = {}
        self.max_upload_bytes = sys.maxsize
        self.datasets = {}
        self.notebook_outputs = {}
        self.notebook_versions = defaultdict(list)

    def add_submission(self, description, **fields):
        ref = len(self.submissions) + 1
        defaults = {
            "ref": ref,
            "status": "COMPLETE",
            "description": description,
            "publicScore": f"0.7{ref:02}",
            "date": f"2027-01-01T10:{ref:02}:00Z",
        }
        self.submissions.append(defaults | fields)
        return ref

    def handle_call(self, service, method, content, authorization):
        check_request(method in self.routes.get(service, ()), 404, f"Unknown method {method}")
        if service not in PUBLIC_SERVICES:
            check_request(authorization in VALID_AUTHORIZATIONS, 401, "Unauthenticated")
        request = json.loads(content)
        if service.startswith("competitions.") and method != "GetSubmission":
            check_request(request["competitionName"] in self.archives, 403, "Permission denied")
        result = self.routes[service][method](request)
        return result if isinstance(result, Response) else Response(body=result)

    def read_storage(self, path):
        check_request(path in self.storage, 404, "No such object")
        return Response(body=self.storage[path])

    def write_storage(self, path, content, content_range):
        """Follow Google Cloud Storage's protocol for resumable uploads."""
        expected_size = int(self.upload_requests[path]["contentLength"])
        received = self.partial_uploads.get(path, b"") if content_range else b""
        if content_range == f"bytes */{expected_size}":
            headers = {"Range": f"bytes=0-{len(received) - 1}"} if received else {}
            return Response() if path in self.storage else Response(308, headers=headers)
        expected_range = f"bytes {len(received)}-{expected_size - 1}/{expected_size}"
        check_request(content_range in (None, expected_range), 400, "Wrong content range")
        check_request(len(received + content) == expected_size, 400, "Wrong content length")
        if len(content) > self.max_upload_bytes:
            self.partial_uploads[path] = received + content[: self.max_upload_bytes]
            return Response(fault="drop")
        self.storage[path] = received + content
        self.uploads.append(received + content)
        return Response()

    def publish_file(self, filename, content):
        path = f"/{len(self.storage)}/{filename}"
        self.storage[path] = content
        return f"{self.address}{path}?signature=made-up-signature"

    def introspect_token(self, request):
        return {"active": request["token"] == TOKEN, "username": USER}

    def generate_access_token(self, request):
        check_request(request["refreshToken"] == REFRESH_TOKEN, 401, "Invalid refresh token")
        return {"token": TOKEN, "expiresIn": 3600}

    def list_pages(self, _):
        return {"pages": [{"name": "Evaluation", "content": self.evaluation_page}]}

    def download_data_files(self, request):
        url = self.publish_file(self.archive_name, self.archives[request["competitionName"]])
        return Response(302, headers={"Location": url})

    def get_limits(self, _):
        used_count = DAILY_LIMIT - self.remaining_submissions
        return {"numToday": used_count, "numAllowedNow": self.remaining_submissions}

    def start_upload(self, request):
        token = f"/{len(self.upload_requests)}/upload"
        self.upload_requests[token] = request
        return {"token": token, "createUrl": f"{self.address}{token}"}

    def get_uploaded_content(self, token):
        check_request(token in self.storage, 400, "The blob token has no upload")
        return self.storage[token]

    def create_submission(self, request):
        self.get_uploaded_content(request["blobFileTokens"])
        is_notebook_only = self.competition.get("isKernelsSubmissionsOnly")
        check_request(not is_notebook_only, 400, "Submission not allowed: notebooks only")
        return self.accept_submission(request)

    def create_code_submission(self, request):
        notebook = self.get_notebook(
            request["kernelOwner"], request["kernelSlug"], request["kernelVersion"]
        )
        check_request(notebook["status"] == "COMPLETE", 400, "The notebook has not completed")
        check_request(notebook["enableInternet"] is False, 400, "Internet must be disabled")
        is_attached = request["competitionName"] in notebook["competitionDataSources"]
        check_request(is_attached, 400, "The notebook must use the competition's data")
        check_request(request["fileName"] == "submission.csv", 400, "Wrong file name")
        notebook["submissionCount"] += 1
        return self.accept_submission(request)

    def accept_submission(self, request):
        is_open = self.remaining_submissions and not self.competition.get("submissionsDisabled")
        check_request(is_open, 400, "Submission not allowed: no submissions remain")
        self.remaining_submissions -= 1
        return {"ref": self.add_submission(request["submissionDescription"])}

    def get_submission(self, request):
        check_request(0 < request["ref"] <= len(self.submissions), 404, "No such submission")
        return self.submissions[request["ref"] - 1]

    def list_submissions(self, request):
        page, next_page_token = get_page(self.submissions[::-1], request)
        return {"submissions": page, "nextPageToken": next_page_token}

    def get_dataset(self, request):
        reference = f"{request['ownerSlug']}/{request['datasetSlug']}"
        check_request(reference in self.datasets, 403, "Permission denied")
        return self.datasets[reference]

    def get_dataset_status(self, request):
        return advance_status(self.get_dataset(request), "READY")

    def download_dataset(self, request):
        url = self.publish_file("archive.zip", self.get_dataset(request)["archive"])
        return Response(302, headers={"Location": url})

    def create_dataset(self, request):
        reference = f"{request['ownerSlug']}/{request['slug']}"
        check_request(request["ownerSlug"] == USER, 403, "Permission denied")
        is_valid = all(6 <= len(request[name]) <= 50 for name in ("slug", "title"))
        if reference in self.datasets or not (is_valid and request["licenseName"]):
            return {"status": "error", "error": "The slug is invalid or already in use"}
        files = {
            self.upload_requests[file["token"]]["name"]: self.get_uploaded_content(file["token"])
            for file in request["files"]
        }
        self.datasets[reference] = request | {"files": files, "status": "BLOBS_RECEIVED"}
        return {"ref": reference, "status": "ok"}

    def save_kernel(self, request):
        check_request(request["slug"] == f"{USER}/{request['newTitle']}", 409, "Title mismatch")
        versions = self.notebook_versions[request["slug"]]
        versions.append(request | {"status": "RUNNING", "submissionCount": 0})
        invalid_sources = [
            reference
            for reference in request["datasetDataSources"]
            if self.datasets.get(reference, {}).get("status") != "READY"
        ]
        return {"versionNumber": len(versions), "invalidDatasetSources": invalid_sources}

    def get_notebook(self, owner, slug, version):
        versions = self.notebook_versions[f"{owner}/{slug}"]
        check_request(versions, 403, "Permission 'kernels.get' was denied")
        check_request(0 < version <= len(versions), 404, "No such version")
        return versions[version - 1]

    def list_kernel_outputs(self, request):
        reference = f"{request['userName']}/{request['kernelSlug']}"
        check_request(reference in self.notebook_outputs, 403, "Permission denied")
        page, next_page_token = get_page(list(self.notebook_outputs[reference].items()), request)
        files = [
            {"fileName": name, "url": self.publish_file("output", content)}
            for name, content in page
        ]
        return {"files": files, "nextPageToken": next_page_token}

    def get_kernel_status(self, request):
        check_request(request["versionLabel"].startswith("v"), 404, "No such version")
        version = int(request["versionLabel"][1:])
        notebook = self.get_notebook(request["userName"], request["kernelSlug"], version)
        return advance_status(notebook, "COMPLETE")


def advance_status(resource, next_status):
    """Return the current status. The next request sees `next_status`."""
    body = {"status": resource["status"]}
    resource["status"] = next_status
    return body


def get_page(items, request):
    start = int(request.get("pageToken") or 0)
    stop = start + PAGE_SIZE
    return items[start:stop], str(stop) if stop < len(items) else ""


class RequestHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        path = urlsplit(self.path).path
        method = path.rpartition("/")[2]
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.calls.append(method)
        overrides = self.server.overrides[method]
        override = overrides.pop(0) if overrides else None
        if override is None or override.is_processed:
            response = self.process_request(path, content)
        self.write_response(override or response)

    def process_request(self, path, content):
        authorization = self.headers.get("Authorization")
        try:
            if self.command in ("GET", "HEAD"):
                return self.server.read_storage(path)
            if self.command == "PUT":
                return self.server.write_storage(path, content, self.headers["Content-Range"])
            service, method = path.split("/")[-2:]
            return self.server.handle_call(service, method, content, authorization)
        except RejectedRequestError as error:
            return make_error_response(*error.args)
        except KeyError as error:
            return make_error_response(400, f"Missing field {error}")

    def write_response(self, response):
        if response.fault == "hang":
            self.rfile.read()
        if response.fault in ("drop", "hang"):
            return
        is_raw = isinstance(response.body, bytes)
        body = response.body if is_raw else json.dumps(response.body).encode()
        content_type = "text/html" if is_raw else "application/json"
        headers = {"Content-Type": content_type, "Content-Length": len(body)} | response.headers
        self.send_response(response.status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if response.fault == "truncate" else body)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request  # noqa: N815

    def log_message(self, *_):
        """Standard error is reserved for the command under test."""
