#include "coordinator/http/routes.h"

#include "common/base/stopwatch.h"
#include "common/base/text.h"
#include "common/job/job_check.h"
#include "common/job/json.h"

namespace ddp::coordinator {
namespace {

using Field = google::protobuf::FieldDescriptor;

using Arguments = HttpRoute::Arguments;

constexpr char kJson[] = "application/json";
constexpr char kEvents[] = "text/event-stream";
constexpr char kText[] = "text/plain; charset=utf-8";

absl::Status Fill(const Arguments& arguments, google::protobuf::Message& request) {
  const auto* access = request.GetReflection();
  const auto* type = request.GetDescriptor();
  for (const auto& [name, value] : arguments) {
    const Field* field = type->FindFieldByName(name);
    int number = 0;
    if (field == nullptr) {
      std::vector<std::string> names(type->field_count());
      for (int i = 0; i < type->field_count(); ++i) names[i] = type->field(i)->name();
      return BadInput("unknown parameter ", Quoted(name), ". ",
                      names.empty() ? "There are none." : Suggestion(name, names));
    }
    if (field->type() == Field::TYPE_STRING) {
      access->SetString(&request, field, Printable(value));
    } else if (field->type() == Field::TYPE_INT32 && absl::SimpleAtoi(value, &number)) {
      access->SetInt32(&request, field, number);
    } else if (bool truth = false;
               field->type() == Field::TYPE_BOOL && absl::SimpleAtob(value, &truth)) {
      access->SetBool(&request, field, truth);
    } else if (field->type() == Field::TYPE_ENUM &&
               field->enum_type()->FindValueByName(value) != nullptr) {
      access->SetEnum(&request, field, field->enum_type()->FindValueByName(value));
    } else {
      return BadInput(name, " cannot be ", Quoted(value),
                      ". /v1/openapi.json lists what it takes.");
    }
  }
  return absl::OkStatus();
}

template <typename Request, typename Response>
HttpRoute Rpc(const char* path, const char* summary, ClusterHost& cluster_host,
              absl::StatusOr<Response> (ClusterHost::*method)(const Request&)) {
  const auto answer = [&cluster_host,
                       method](const Arguments& arguments) -> absl::StatusOr<HttpResponse> {
    Request request;
    DDP_RETURN_IF_ERROR(Fill(arguments, request));
    DDP_ASSIGN_OR_RETURN(const Response response, (cluster_host.*method)(request));
    return HttpResponse{ToJson(response, JsonStyle::kOneLine) + "\n"};
  };
  return {path, summary, kJson, true, Request::descriptor(), Response::descriptor(), answer};
}

HttpRoute Public(const char* path, const char* summary, const char* type, absl::string_view body) {
  return {
      path, summary, type, false, nullptr, nullptr, [body = std::string(body)](const Arguments&) {
        return HttpResponse{body};
      }};
}

std::string EventOf(const google::protobuf::Message& message) {
  return absl::StrCat("data: ", ToJson(message, JsonStyle::kOneLine), "\n\n");
}

HttpRoute WatchCluster(ClusterHost& cluster_host) {
  // All watchers share a second's status.
  const auto latest = std::make_shared<std::pair<Stopwatch, std::string>>();
  const auto next = [&cluster_host, latest] {
    if (latest->second.empty() || latest->first.Seconds() > 0.9)
      *latest = {Stopwatch(), EventOf(cluster_host.Status())};
    return latest->second;
  };
  return {"/v1/watch",
          "The status, every second",
          kEvents,
          true,
          nullptr,
          v1::ClusterStatus::descriptor(),
          [next](const Arguments&) { return HttpResponse{.body = next(), .more = next}; }};
}

HttpRoute WatchJob(ClusterHost& cluster_host) {
  const auto answer = [&cluster_host](const Arguments& arguments) -> absl::StatusOr<HttpResponse> {
    const std::string& id = arguments.at("id");
    DDP_RETURN_IF_ERROR(cluster_host.FindJob(id).status());
    auto next = [&cluster_host, id, cursor = ClusterHost::Cursor(),
                 over = false]() mutable -> std::optional<std::string> {
      const absl::StatusOr<v1::JobUpdate> update = cluster_host.AwaitUpdate(id, cursor, {});
      if (over || !update.ok()) return std::nullopt;
      over = IsFinal(update->job().state());
      return update->has_job() ? EventOf(*update) : ":\n\n";  // A comment finds out who has left.
    };
    const std::string first = next().value_or("");
    return HttpResponse{.body = first, .more = next};
  };
  return {"/v1/jobs/{id}/watch",
          "A job and its log, then each second's changes until it ends",
          kEvents,
          true,
          v1::WatchJobRequest::descriptor(),
          v1::JobUpdate::descriptor(),
          answer};
}

std::vector<HttpRoute> Routes(ClusterHost& cluster_host) {
  const auto ready = [&cluster_host](const Arguments&) -> absl::StatusOr<HttpResponse> {
    if (!cluster_host.IsTicking())
      return absl::UnavailableError("the coordinator is not serving workers.");
    return HttpResponse{"ok\n"};
  };
  std::vector<HttpRoute> routes = {
      Rpc("/v1/status", "The workers, and the current and latest jobs", cluster_host,
          &ClusterHost::GetClusterStatus),
      Rpc("/v1/cluster", "The same as /v1/status", cluster_host, &ClusterHost::GetClusterStatus),
      Rpc("/v1/workers", "The workers", cluster_host, &ClusterHost::ListWorkers),
      Rpc("/v1/jobs", "The jobs", cluster_host, &ClusterHost::ListJobs),
      Rpc("/v1/jobs/{id}", "A job", cluster_host, &ClusterHost::GetJob),
      Rpc("/v1/jobs/{id}/metrics", "A job's loss and speed over time", cluster_host,
          &ClusterHost::ListMetrics),
      Rpc("/v1/jobs/{id}/logs", "A job's log", cluster_host, &ClusterHost::ListLog),
      Rpc("/v1/events", "Joins, failures and changes of state", cluster_host,
          &ClusterHost::ListEvents),
      WatchCluster(cluster_host),
      WatchJob(cluster_host),
      {"/metrics", "For Prometheus", "text/plain; version=0.0.4; charset=utf-8", true, nullptr,
       nullptr, [&cluster_host](const Arguments&) { return HttpResponse{Measure(cluster_host)}; }},
      Public("/healthz", "Whether the process answers", kText, "ok\n"),
      {"/readyz", "Whether it serves workers; 503 if not", kText, false, nullptr, nullptr, ready},
      Public("/", "The dashboard", "text/html; charset=utf-8", DashboardFile("index.html")),
      Public("/dashboard.css", "Part of the dashboard", "text/css", DashboardFile("dashboard.css")),
      Public("/icon.svg", "Part of the dashboard", "image/svg+xml", DashboardFile("icon.svg"))};
  for (const char* script : {"/dashboard.js", "/charts.js", "/cluster.js", "/job.js", "/parts.js"})
    routes.push_back(
        Public(script, "Part of the dashboard", "text/javascript", DashboardFile(script + 1)));
  routes.push_back(Public("/v1/openapi.json", "This document", kJson, ""));
  routes.back().answer = [document = OpenApiOf(routes)](const Arguments&) {
    return HttpResponse{document};
  };
  return routes;
}

bool Matches(const std::string& pattern, const std::string& path, Arguments& arguments) {
  constexpr absl::string_view kId = "{id}";
  const size_t at = pattern.find(kId.data());
  if (at == std::string::npos || path.size() <= at) return pattern == path;
  const std::string id = path.substr(at, path.find('/', at) - at);
  if (std::string(pattern).replace(at, kId.size(), id) != path) return false;
  arguments["id"] = id;
  return true;
}

// A page from elsewhere names its origin, unless it has had its own name resolve to loopback.
absl::Status CheckSameSite(const HttpRequest& request, bool only_local) {
  if (!request.origin.empty() && !request.origin.ends_with("://" + request.host))
    return absl::PermissionDeniedError("pages from other sites may not use this server.");
  if (only_local && !request.host.empty() &&
      !IsLoopback(ParseEndpoint(request.host, 0).value_or(Endpoint()).host))
    return absl::PermissionDeniedError(
        "without tokens, this server answers only as localhost or 127.0.0.1.");
  return absl::OkStatus();
}

absl::StatusOr<HttpResponse> Dispatch(const std::vector<HttpRoute>& routes,
                                      const Authorizer& authorizer, const HttpRequest& request) {
  Arguments arguments = request.query;
  const auto route = std::find_if(routes.begin(), routes.end(), [&](const HttpRoute& one) {
    return Matches(one.path, request.path, arguments);
  });
  if (route == routes.end())
    return absl::NotFoundError("there is no such path. /v1/openapi.json lists them.");
  Caller caller;
  if (route->needs_token) {
    DDP_ASSIGN_OR_RETURN(caller, authorizer.Admit(request.authorization, v1::Token::viewer));
  }
  DDP_ASSIGN_OR_RETURN(HttpResponse response, route->answer(arguments));
  response.type = route->type;
  if (response.more) {
    response.more = [&authorizer, caller, more = std::move(response.more)] {
      return authorizer.Confirm(caller).ok() ? more() : std::nullopt;
    };
  }
  return response;
}

}  // namespace

HttpServer::Handler MakeHttpHandler(ClusterHost& cluster_host, const Authorizer& authorizer,
                                    bool only_local) {
  return [routes = Routes(cluster_host), &authorizer, only_local](const HttpRequest& request) {
    const absl::Status welcome = CheckSameSite(request, only_local);
    absl::StatusOr<HttpResponse> response =
        welcome.ok() ? Dispatch(routes, authorizer, request) : welcome;
    return response.ok() ? *std::move(response) : HttpResponse::Error(response.status());
  };
}

}  // namespace ddp::coordinator
