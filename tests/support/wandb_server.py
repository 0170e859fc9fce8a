"""A stand-in for wandb's server on loopback, which answers what the real client asks while it logs a run.

It is written from the client's requests, and from the errors that wandb's users have reported.
"""

import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789abcdef" * 2 + "01234567"
ENTITY = "us"


@dataclass
class StoredRun:
    name: str = ""
    project: str = ""
    group: str = ""
    job_type: str = ""
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    exit_code: int | None = None

    def series(self, key):
        return [(row["step"], row[key]) for row in self.history if key in row]


class HttpError(Exception):
    pass


class WandbServer(ThreadingHTTPServer):
    """Keeps runs by id. `failing` is a pattern: requests whose name matches it get the status `failure`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.deleted = set()
        self.artifacts = []
        self.artifact_files = {}
        self.requests = []
        self.failing, self.failure = None, 503
        self.unreadable_rows = 0  # so many of a run's last rows have arrived, but cannot be read yet
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def delete(self, run_id):
        """Delete a run as the web page does: it is gone, and its id is refused."""
        del self.runs[run_id]
        self.deleted.add(run_id)

    def handle_error(self, request, client_address):
        """Print nothing when a client that has given up closes its connection."""

    def answer(self, path, body):
        query = json.loads(body) if path == "/graphql" else None
        name = re.search(r"(?:query|mutation) (\w+)", query["query"])[1] if query else path
        self.requests.append(name)
        if self.failing and re.search(self.failing, name):
            raise HttpError(self.failure, "the stand-in is failing")
        if query:
            return {"data": self._graphql(name, query.get("variables") or {})}
        if match := re.fullmatch(r"/files/[^/]+/[^/]+/([^/]+)/file_stream", path):
            return self._stream(self.runs[match[1]], json.loads(body))
        if match := re.fullmatch(r"/upload/run/([^/]+)/(.+)", path):
            self.runs[match[1]].files[match[2]] = body
        elif match := re.fullmatch(r"/upload/artifact/(.+)", path):
            self.artifact_files[match[1]] = body
        return {}

    def _graphql(self, name, variables):
        match name:
            case "Viewer" | "GetDefaultEntity":
                return {"viewer": {"id": "1", "entity": ENTITY, "username": ENTITY, "teams": {"edges": []}}}
            case "Run" | "RunHistoryKeys" | "RunParquetHistory" | "HistoryPage":
                return {"project": {"run": self._read(variables)}}
            case "ArtifactType":
                return {"project": None}
            case "RunResumeStatus":
                return {"model": {"id": "1", "name": variables["project"], "bucket": self._status(variables)}}
            case "UpsertBucket":
                return {"upsertBucket": {"bucket": self._upsert(variables)}}
            case "CreateRunFiles":
                folder = f"{self.url}/upload/run/{variables['run']}"
                files = [{"name": file, "uploadUrl": f"{folder}/{file}"} for file in variables["files"]]
                return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
            case "CreateArtifact":
                self.artifacts.append(variables["input"])
                artifact = {"id": str(len(self.artifacts)), "state": "PENDING", "artifactSequence": {}}
                return {"createArtifact": {"artifact": artifact}}
            case "CreateArtifactManifest" | "UpdateArtifactManifest":
                manifest = {"id": "1", "file": self._artifact_upload("manifest")}
                return {name[0].lower() + name[1:]: {"artifactManifest": manifest}}
            case "CreateArtifactFiles":
                files = variables["input"]["artifactFiles"]
                edges = [{"node": self._artifact_upload(file["name"])} for file in files]
                return {"createArtifactFiles": {"files": {"edges": edges}}}
            case "ClientIDMapping":
                return {"clientIDMapping": {"serverID": "1"}}
        return {}

    def _artifact_upload(self, name):
        return {
            "uploadUrl": f"{self.url}/upload/artifact/{name}",
            "uploadHeaders": [],
            "artifact": {"id": "1"},
        }

    def _status(self, variables):
        run = self.runs.get(variables["name"])
        return run and {
            "id": variables["name"],
            "name": variables["name"],
            "displayName": run.name,
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.history),
            "logLineCount": 0,
            "eventsLineCount": 0,
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "eventsTail": "[]",
            "config": json.dumps(run.config),
            "wandbConfig": json.dumps({"t": {}}),
        }

    def _read(self, variables):
        run_id = variables.get("name") or variables.get("runName") or variables["run"]
        if run_id not in self.runs:
            return None
        run = self.runs[run_id]
        rows = run.history[: len(run.history) - self.unreadable_rows]
        first, stop = variables.get("minStep", 0), variables.get("maxStep", 0)
        return self._status({"name": run_id}) | {
            "state": {None: "running", 0: "finished"}.get(run.exit_code, "failed"),
            "historyKeys": {"lastStep": rows[-1]["_step"] if rows else -1},
            "parquetHistory": {"parquetUrls": [], "liveData": [{"_step": row["_step"]} for row in rows]},
            "history": [json.dumps(row) for row in rows if first <= row["_step"] < stop],
        }

    def _upsert(self, variables):
        run_id = variables.get("name") or variables["id"]
        if run_id in self.deleted:
            raise HttpError(409, f"run {run_id} was previously created and deleted; try a new run id")
        run = self.runs.setdefault(run_id, StoredRun())
        run.name = variables.get("displayName") or run.name
        run.project = variables.get("project") or run.project
        run.group = variables.get("groupName") or run.group
        run.job_type = variables.get("jobType") or run.job_type
        run.config = json.loads(variables.get("config") or "{}") or run.config
        project = {"id": "1", "name": run.project, "entity": {"id": "1", "name": ENTITY}}
        return {
            "id": run_id,
            "name": run_id,
            "displayName": run.name,
            "project": project,
            "historyLineCount": len(run.history),
        }

    def _stream(self, run, request):
        files = request.get("files") or {}
        if files:
            run.exit_code = None
        if chunk := files.get("wandb-history.jsonl"):
            rows = [json.loads(line) for line in chunk["content"]]
            run.history[chunk["offset"] : chunk["offset"] + len(rows)] = rows
        if chunk := files.get("wandb-summary.json"):
            run.summary = json.loads(chunk["content"][-1])
        if request.get("complete"):
            run.exit_code = request.get("exitcode")
        return {"exitcode": None, "limits": {}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        try:
            status, answer = 200, self.server.answer(self.path, body)
        except HttpError as error:
            status, answer = error.args[0], {"errors": [{"message": error.args[1]}]}
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
