#include "client/python/native/bind_host_group.h"

#include "worker/runtime/comm/host_process_group.h"

namespace ddp::python {
namespace {

class HostGroup : private runtime::Mailbox {
 public:
  using Transfers = std::vector<std::pair<int, py::capsule>>;

  HostGroup(int rank, int size, Run host_ranks, std::string address, py::function send,
            py::function receive)
      : send_(std::move(send)), receive_(std::move(receive)) {
    const py::gil_scoped_release unlocked;
    group_ = Raise(runtime::JoinHostProcessGroup(
        {rank, size, {host_ranks.first, host_ranks.second}, std::move(address), this, {}}));
  }

  void Exchange(const Transfers& sends, const Transfers& receives) {
    const std::vector<runtime::PeerBuffer> out = Locate(sends);
    const std::vector<runtime::PeerBuffer> in = Locate(receives);
    const py::gil_scoped_release unlocked;
    Raise(group_->Exchange(out, in));
  }

 private:
  static std::vector<runtime::PeerBuffer> Locate(const Transfers& transfers) {
    std::vector<runtime::PeerBuffer> buffers;
    for (const auto& [peer, tensor] : transfers)
      buffers.push_back({peer, MemoryOf<std::byte>(tensor)});
    return buffers;
  }

  void Send(int peer, const std::string& content) override {
    const py::gil_scoped_acquire locked;
    send_(peer, py::bytes(content));
  }

  absl::StatusOr<std::string> Receive(int peer) override {
    const py::gil_scoped_acquire locked;
    return receive_(peer).cast<std::string>();
  }

  py::function send_;
  py::function receive_;
  std::unique_ptr<runtime::ProcessGroup> group_;
};

}  // namespace

void BindHostGroup(py::module_& module) {
  py::class_<HostGroup>(module, "HostGroup")
      .def(py::init<int, int, Run, std::string, py::function, py::function>())
      .def("exchange", &HostGroup::Exchange);
}

}  // namespace ddp::python
