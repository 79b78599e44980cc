"""Answers as the engines' servers do, with no model. It writes what it is given to its output, as lines of JSON."""

import argparse
import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser()
parser.add_argument("--host")
parser.add_argument("--port", type=int)
parser.add_argument("--fault")
args, _ = parser.parse_known_args()


def note(**facts):
    os.write(1, f"{json.dumps(facts)}\n".encode())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(503 if args.fault == "never ready" else 200, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/generate":
            prompts, tokens = body["input_ids"], body["sampling_params"]["max_new_tokens"]
        else:
            prompts, tokens = body["prompt"], body["max_tokens"]
        note(path=self.path, prompts=len(prompts), length=len(prompts[0]), tokens=tokens, sum=sum(prompts[0]))
        tokens -= args.fault == "stops early"
        if args.fault == "hangs":
            time.sleep(60)
        if args.fault == "refuses":
            self.reply(400, "too long")
        elif self.path == "/generate":
            self.reply(200, [{"meta_info": {"completion_tokens": tokens}}] * len(prompts))
        else:
            self.reply(200, {"usage": {"completion_tokens": tokens * len(prompts)}})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


names = ("SPARSEMLA_STAGES", "SPARSEMLA_SHADOW", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK")
note(argv=sys.argv[1:], host=args.host, pid=os.getpid(), environment=[os.environ[name] for name in names])
if args.fault == "exits":
    sys.exit(3)
if os.environ["SPARSEMLA_STAGES"] and args.fault != "no plugin":
    note(message="sparsemla runs attention")
ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer((args.host, args.port), Handler).serve_forever()
