"""A real object store, behind a proxy that fails as a busy one does."""

import os
import random
import socket
import subprocess
import threading
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3

from harness import free_port, program, wait_for

KEY, SECRET = "tester", "a/secret+of-the-store"
FAULTS = ("SlowDown", "InternalError", "no answer", "lost answer", "half an answer")


class Minio:
    def __init__(self, folder):
        self.port = free_port()
        env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "PATH": os.environ["PATH"]}
        command = [program("minio"), "server", "--quiet", f"--address=127.0.0.1:{self.port}"]
        self.process = subprocess.Popen([*command, folder / "data"], env=env)
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{self.port}",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
        )
        wait_for(self.is_ready, "MinIO")

    def is_ready(self):
        with suppress(OSError):
            link = HTTPConnection("127.0.0.1", self.port)
            link.request("GET", "/minio/health/cluster")
            return link.getresponse().status == 200

    def close(self):
        self.process.kill()
        self.process.wait()


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        bucket = self.server.bucket
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        fault = bucket.fault_for(self.command, self.path)
        if fault in ("SlowDown", "InternalError"):
            text = f"<Error><Code>{fault}</Code></Error>".encode()
            return self.answer(
                503 if fault == "SlowDown" else 500, [("Content-Length", len(text))], text
            )
        if fault != "no answer":
            link = HTTPConnection("127.0.0.1", bucket.minio.port)
            link.request(self.command, self.path, body, dict(self.headers))
            response = link.getresponse()
            content = response.read()
            headers = [each for each in response.getheaders() if each[0] != "Transfer-Encoding"]
            if response.chunked:
                headers.append(("Content-Length", len(content)))
            if fault != "lost answer":
                self.answer(
                    response.status, headers, content[: len(content) // 2] if fault else content
                )
        self.close_connection |= bool(fault)
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def handle(self):
        with suppress(OSError, HTTPException):  # Workers are killed in mid-request.
            super().handle()


class Bucket:
    """`failing` is the share of the requests that fail. `before` is called with each one."""

    def __init__(self, minio, name):
        self.minio, self.name, self.url = minio, name, f"s3://{name}"
        self.failing, self.requests, self.faults, self.before = 0, [], 0, lambda *_: None
        self.random = random.Random(0)
        minio.client.create_bucket(Bucket=name)
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Relay)
        self.server.socket.listen(socket.SOMAXCONN)
        self.server.bucket = self
        self.endpoint = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def fault_for(self, method, path):
        self.requests.append((method, path))
        fault = self.before(method, path)
        if not fault and self.random.random() < self.failing:
            fault = self.random.choice(FAULTS)
        self.faults += bool(fault)
        return fault

    def put(self, key, content):
        content = content if isinstance(content, bytes) else content.read_bytes()
        self.minio.client.put_object(Bucket=self.name, Key=key, Body=content)
        return f"{self.url}/{key}"

    def get(self, key):
        return self.minio.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self, prefix=""):
        listing = self.minio.client.list_objects_v2(Bucket=self.name, Prefix=prefix)
        return [each["Key"] for each in listing.get("Contents", [])]

    def close(self):
        self.server.shutdown()
        self.server.server_close()
