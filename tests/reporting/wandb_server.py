"""As much of W&B's server as a run needs to start, to log, and to resume."""

import gzip
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"name": "megaplug", "entity": {"name": "team"}}


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Answering)
        self.down, self.refused = False, 0
        self.runs = {}  # by id, each file's lines by their number

    @property
    def variables(self):
        return {"WANDB_API_KEY": "a" * 40, "WANDB_BASE_URL": f"http://127.0.0.1:{self.server_port}"}

    def lines(self, run, file="wandb-history.jsonl"):
        return [line for _, line in sorted(self.runs[run].get(file, {}).items())]

    def answer(self, path, request):
        if path.endswith("/file_stream"):
            for name, chunk in request.get("files", {}).items():
                lines = self.runs[path.split("/")[-2]].setdefault(name, {})
                lines.update(enumerate(chunk["content"], chunk["offset"]))
            return {}
        query, run = request.get("query", ""), (request.get("variables") or {}).get("name")
        if "upsertBucket" in query:
            self.runs.setdefault(run := run or next(reversed(self.runs)), {})
            return {
                "data": {"upsertBucket": {"bucket": {"id": "1", "name": run, "project": PROJECT}}}
            }
        if "createRunFiles" in query:
            return {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}}
        if "RunResumeStatus" in query:
            return {"data": {"model": {"id": "1", **PROJECT, "bucket": self._to_resume(run)}}}
        return {"data": {}}

    def _to_resume(self, run):
        if run not in self.runs:
            return None
        history = self.lines(run)
        counts = {"historyLineCount": len(history), "logLineCount": 0, "eventsLineCount": 0}
        tails = {"historyTail": json.dumps(history[-1:]), "eventsTail": "[]"}
        stored = {"config": "{}", "summaryMetrics": "{}", "wandbConfig": '{"t": 1}', "tags": []}
        return {"id": "1", "name": run, **counts, **tails, **stored}


class _Answering(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.refused += (down := self.server.down)
        answer = json.dumps({} if down else self.server.answer(self.path, json.loads(body)))
        self.send_response(503 if down else 200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer.encode())

    def log_message(self, *_):
        pass
