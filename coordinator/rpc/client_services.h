#pragma once

#include <memory>
#include <vector>

namespace grpc {
class Service;
}

namespace ddp::coordinator {

struct Backend;

// JobService, ClusterService and TokenService. `backend` must outlive them.
std::vector<std::unique_ptr<grpc::Service>> MakeClientServices(Backend& backend);

}  // namespace ddp::coordinator
