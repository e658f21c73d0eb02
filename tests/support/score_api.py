"""Real Phoenix and MLflow servers, and a scripted API for scores that keeps what Langfuse would."""

import base64
import json
import os
import subprocess
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import psutil

from tests.support.servers import free_port, get, installed, wait_until


class _Server:
    def __init__(self, folder):
        self.port, self._log = free_port(), folder / "server.log"
        self.url = f"http://127.0.0.1:{self.port}"
        command, variables = self._command(folder)
        with self._log.open("wb") as log:
            self._process = psutil.Popen(
                command, cwd=folder, env=os.environ | variables, stdout=log, stderr=subprocess.STDOUT
            )
        try:
            wait_until(lambda: self._process.poll() is not None or get(self.url + self.health), 400, self.log)
            assert self._process.poll() is None, self.log()
        except BaseException:
            self.stop()
            raise

    def log(self):
        return self._log.read_text()

    def stop(self):
        if self._process.poll() is None:
            for process in *self._process.children(recursive=True), self._process:
                process.kill()
            self._process.wait()

    def _json(self, path):
        return json.loads(get(self.url + path) or "{}")


# Phoenix's gRPC listener takes every interface, and has no setting for that. These tests need only HTTP.
_PHOENIX = """
from phoenix.server.grpc_server import GrpcServer
from phoenix.server.main import main

async def nothing(self):
    pass

GrpcServer.__aenter__ = nothing
main()
"""


class Phoenix(_Server):
    name, health, headers = "phoenix", "/healthz", ""

    def _command(self, folder):
        variables = {
            "HOST": "127.0.0.1",
            "PORT": str(self.port),
            "WORKING_DIR": str(folder),
            "TELEMETRY_ENABLED": "false",
            "ALLOW_EXTERNAL_RESOURCES": "false",
            "ALLOWED_SANDBOX_PROVIDERS": "NONE",
            "DISABLE_AGENT_ASSISTANT": "true",
            "ENABLE_MCP_SERVER": "false",
        }
        command = [installed("phoenix") / "bin/python", "-c", _PHOENIX, "serve"]
        return command, {f"PHOENIX_{name}": value for name, value in variables.items()}

    def spans(self, trace_id):
        found = self._json("/v1/projects/default/spans?limit=1000").get("data", [])
        return [span for span in found if span["context"]["trace_id"] == trace_id]

    def scores(self, trace_id):
        """Each as its name, its span's name (None for the whole trace), its value, its rationale and its source."""
        names = {span["context"]["span_id"]: span["parent_id"] and span["name"] for span in self.spans(trace_id)}
        ids = "&".join(f"span_ids={span_id}" for span_id in names)
        found = self._json(f"/v1/projects/default/span_annotations?limit=100&{ids}").get("data", []) if ids else []
        found += self._json(f"/v1/projects/default/trace_annotations?trace_ids={trace_id}").get("data", [])
        return [
            Shown(
                each["name"],
                names.get(each.get("span_id")),
                {"true": True, "false": False}.get(label := each["result"]["label"], label or each["result"]["score"]),
                each["result"]["explanation"],
                each["annotator_kind"],
            )
            for each in found
        ]


class MLflow(_Server):
    name, health, headers = "mlflow", "/health", "x-mlflow-experiment-id=0"

    def _command(self, folder):
        command = [installed("mlflow") / "bin/mlflow", "server", "--host=127.0.0.1", f"--port={self.port}"]
        variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        variables["MLFLOW_MODEL_CATALOG_URI"] = ""  # or it fetches prices
        return [*command, "--workers=1", f"--backend-store-uri=sqlite:///{folder}/mlflow.db"], variables

    def assessments(self, trace_id):
        trace = self._json(f"/api/3.0/mlflow/traces/tr-{trace_id}").get("trace", {})
        return trace.get("trace_info", {}).get("assessments", [])

    def scores(self, trace_id):
        trace = self._json(f"/api/3.0/mlflow/traces/get?trace_id=tr-{trace_id}&allow_partial=true").get("trace", {})
        names = {base64.b64decode(span["span_id"]).hex(): span["name"] for span in trace.get("spans", [])}
        return [
            Shown(
                each["assessment_name"],
                names[each["span_id"]] if each.get("span_id") else None,
                each["feedback"].get("value"),
                each.get("rationale") or None,
                each["source"]["source_type"],
            )
            for each in self.assessments(trace_id)
            if "error" not in each["feedback"]
        ]


class Shown(NamedTuple):
    name: str
    span: str | None
    value: object
    rationale: str | None
    source: str


class Call(NamedTuple):
    path: str
    headers: dict
    body: object


class ScriptedApi:
    """`script(call)` may give a status, a body and headers. If it gives None, Langfuse's rules apply."""

    def __init__(self, script=lambda call: None):
        self.script, self.calls, self.stored, api = script, [], {}, self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self):
                data = self.rfile.read(int(self.headers["Content-Length"]))
                body = json.loads(data) if self.headers["Content-Type"] == "application/json" else data
                api.calls.append(call := Call(self.path, {k.lower(): v for k, v in self.headers.items()}, body))
                status, reply, *headers = api.script(call) or api._as_langfuse(call)
                self.send_response(status)
                for name, value in [("Content-Length", len(reply := reply.encode())), *headers]:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", free_port()), Handler)
        self._server.handle_error = lambda *_: None  # a killed collector breaks its connections
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    @property
    def settings(self):
        return {"score_api": "langfuse", "score_api_url": self.url}

    def scores(self, root):
        return [each for each in list(self.stored.values()) if each["traceId"] == root.trace_id.hex()]

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def _as_langfuse(self, call):
        if call.path == "/api/public/otel/v1/traces":
            return 200, ""
        if call.path != "/api/public/scores":
            return 404, "{}"
        bodies = call.body if isinstance(call.body, list) else [call.body]
        valid = list(filter(_is_valid, bodies))
        self.stored |= {(each["id"], each["name"], each["timestamp"]): each for each in valid}
        if len(valid) == len(bodies):
            return 202, '{"message": "Accepted"}'
        return 207, json.dumps({"accepted": len(valid), "rejected": len(bodies) - len(valid), "errors": []})


def _is_valid(score):
    """By `CreateScoreRequest` in the API's definition, as SDK 5.4 has it."""
    texts = {"id", "traceId", "observationId", "name", "comment", "environment", "dataType", "timestamp"}
    value = score["value"]
    fits = {
        "NUMERIC": type(value) in (int, float),
        "BOOLEAN": type(value) in (int, float) and value in (0, 1),
        "CATEGORICAL": isinstance(value, str),
    }
    return (
        fits[score["dataType"]]
        and all(isinstance(score[key], str) and key in texts for key in score.keys() - {"value", "metadata"})
        and datetime.fromisoformat(score["timestamp"]).tzinfo is not None
    )
