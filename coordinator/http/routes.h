#pragma once

#include <vector>

#include "common/service/http_server.h"
#include "coordinator/host/authorizer.h"
#include "coordinator/host/cluster_host.h"

namespace ddp::coordinator {

// What the server does for one path. The OpenAPI document is made from these.
struct HttpRoute {
  // `arguments` holds the query, and the path's {id}.
  using Arguments = std::map<std::string, std::string>;

  std::string path;
  std::string summary;
  std::string type;
  bool needs_token = true;
  const google::protobuf::Descriptor* request = nullptr;
  const google::protobuf::Descriptor* response = nullptr;  // Of each event, for a stream.
  std::function<absl::StatusOr<HttpResponse>(const Arguments& arguments)> answer;
};

// The status API and the dashboard. With `only_local`, it answers only to loopback's names.
HttpServer::Handler MakeHttpHandler(ClusterHost& cluster_host, const Authorizer& authorizer,
                                    bool only_local);

std::string OpenApiOf(const std::vector<HttpRoute>& routes);

// In Prometheus' text format.
std::string Measure(ClusterHost& cluster_host);

// A file of coordinator/dashboard/, which the build embeds.
absl::string_view DashboardFile(absl::string_view name);

}  // namespace ddp::coordinator
