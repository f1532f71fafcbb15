#pragma once

#include <memory>
#include <vector>

namespace grpc {
class Service;
}

namespace ddp {

class Hub;

// JobService and ClusterService. `hub` must outlive them.
std::vector<std::unique_ptr<grpc::Service>> MakeClientServices(Hub& hub);

}  // namespace ddp
