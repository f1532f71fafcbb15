"""Who may use each RPC and route. The coordinator itself says which exist."""

import sys
from pathlib import Path

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from secured import ROLES, SecuredCluster, authorization, call

ADMINS = {"admin"}
USERS = {"user", *ADMINS}
VIEWERS = {"viewer", *USERS}
WORKERS = {"worker"}
ANYONE = {"none", "wrong", *ROLES}

RPCS = {
    **dict.fromkeys(["GetJob", "ListJobs", "ListMetrics", "ListLog", "WatchJob"], VIEWERS),
    **dict.fromkeys(["GetClusterStatus", "ListWorkers", "ListEvents"], VIEWERS),
    **dict.fromkeys(["Watch", "ServerReflectionInfo"], VIEWERS),
    **dict.fromkeys(["SubmitJob", "UploadModel", "DownloadResults"], USERS),
    **dict.fromkeys(["CancelJob", "ScaleJob", "PauseJob", "ResumeJob"], USERS),
    **dict.fromkeys(["MigrateJob", "GetStacks"], USERS),
    "BackUp": ADMINS,
    **dict.fromkeys(["DrainWorker", "CreateToken", "ListTokens", "RevokeToken"], ADMINS),
    **dict.fromkeys(["Attach", "FetchModel", "StoreResults"], WORKERS),
    "Check": ANYONE,
}
ROUTES = {
    **dict.fromkeys(["/v1/status", "/v1/cluster", "/v1/workers", "/v1/jobs"], VIEWERS),
    **dict.fromkeys(["/v1/events", "/v1/watch", "/metrics", "/v1/jobs/{id}"], VIEWERS),
    **{f"/v1/jobs/{{id}}/{part}": VIEWERS for part in ("metrics", "logs", "watch")},
    **dict.fromkeys(["/healthz", "/readyz", "/v1/openapi.json", "/", "/icon.svg"], ANYONE),
    **dict.fromkeys(["/dashboard.css", "/dashboard.js", "/charts.js", "/cluster.js"], ANYONE),
    **dict.fromkeys(["/job.js", "/parts.js"], ANYONE),
}
REFUSALS = {grpc.StatusCode.UNAUTHENTICATED: 401, grpc.StatusCode.PERMISSION_DENIED: 403}


class WithToken(grpc.StreamStreamClientInterceptor):
    def __init__(self, token):
        self.metadata = tuple(authorization(token).items())

    def intercept_stream_stream(self, continuation, details, requests):
        return continuation(details._replace(metadata=self.metadata), requests)


def served_methods(channel, token):
    database = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(channel, WithToken(token)))
    pool = DescriptorPool(database)
    # The health service comes without a descriptor.
    services = set(database.get_services()) - {"grpc.health.v1.Health"}
    methods = [f"/{s}/{m.name}" for s in services for m in pool.FindServiceByName(s).methods]
    return [*methods, "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"]


def check_every_door(cluster, job_id):
    tokens = {role: cluster.token(role) for role in ROLES}
    tokens |= {"none": None, "wrong": tokens["admin"][:-4] + "0000"}

    def expected(who, allowed):
        return 200 if who in allowed else 403 if who in ROLES else 401

    with cluster.channel() as channel:
        methods = served_methods(channel, tokens["viewer"])
        assert {method.rpartition("/")[2] for method in methods} == set(RPCS)
        for method in methods:
            for who, token in tokens.items():
                code = call(channel, method, token)
                assert code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
                allowed = RPCS[method.rpartition("/")[2]]
                assert REFUSALS.get(code, 200) == expected(who, allowed), (method, who, code)

    assert set(cluster.get("/v1/openapi.json")["paths"]) == set(ROUTES)
    for route, allowed in ROUTES.items():
        for who, token in tokens.items():
            with cluster.fetch(route.format(id=job_id), authorization(token)) as response:
                assert response.status == expected(who, allowed), (route, who)


if __name__ == "__main__":  # A process of its own can enter a network namespace.
    secured = SecuredCluster(Path(sys.argv[1]))
    secured.address, secured.http = f"{sys.argv[2]}:7470", f"{sys.argv[2]}:7471"
    check_every_door(secured, "1")
