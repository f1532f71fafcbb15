"""A cluster with TLS and tokens, and raw calls to it."""

import ssl
from http.client import HTTPSConnection

import grpc

from harness import Cluster, ddpctl

ROLES = ("viewer", "user", "admin", "worker")


def authorization(token):
    return {} if token is None else {"authorization": f"Bearer {token}"}


class SecuredCluster(Cluster):
    def __init__(self, secrets):
        super().__init__()
        self.secrets = secrets
        assert ddpctl("init", secrets).returncode == 0

    def token(self, name):
        return (self.secrets / f"{name}.token").read_text().strip()

    def access(self, name):
        return ("--ca", self.secrets / "ca.pem", "--token-file", self.secrets / f"{name}.token")

    def start_coordinator(self, *flags, **options):
        files = {"tls-cert": "coordinator.pem", "tls-key": "coordinator.key", "tokens": "tokens"}
        own = [f"--{flag}={self.secrets / name}" for flag, name in files.items()]
        super().start_coordinator(*own, *flags, **options)

    def start_worker(self, name, *flags, **options):
        return super().start_worker(name, *self.access("worker"), *flags, **options)

    def run(self, *arguments, by="admin"):
        return super().run(*self.access(by), *arguments)

    def add_token(self, name, role):
        done = self.run("token", "create", name, "--role", role)
        assert done.returncode == 0, done.stderr
        (self.secrets / f"{name}.token").write_text(done.stdout)

    def connect(self):
        context = ssl.create_default_context(cafile=self.secrets / "ca.pem")
        return HTTPSConnection(self.http, context=context, timeout=20)

    def fetch(self, path, headers=None, method="GET"):
        headers = authorization(self.token("viewer")) if headers is None else headers
        return super().fetch(path, headers, method)

    def channel(self):
        credentials = grpc.ssl_channel_credentials((self.secrets / "ca.pem").read_bytes())
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_send_message_length", -1)]
        return grpc.secure_channel(self.address, credentials, options)


def call(channel, method, token, messages=(b"",)):
    """The status code of any kind of RPC. On the wire, all are streams."""
    metadata = tuple(authorization(token).items())
    answers = channel.stream_stream(method)(iter(messages), metadata=metadata, timeout=20)
    try:
        next(answers, None)
    except grpc.RpcError as error:
        return error.code()
    answers.cancel()
    return grpc.StatusCode.OK
