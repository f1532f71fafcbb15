#include <csignal>

#include "common/net/endpoint.h"
#include "common/os/cores.h"
#include "common/os/subprocess.h"
#include "tests/support/helpers.h"

namespace ddp {
namespace {

TEST(CpuQuota, TakesTheTightestAncestorInVersion2) {
  const TempFolder root;
  root.Write("proc/self/cgroup", "0::/pods/one\n");
  root.Write("sys/fs/cgroup/pods/one/cpu.max", "max 100000\n");
  EXPECT_EQ(CpuQuota(root.path()), std::nullopt);
  root.Write("sys/fs/cgroup/pods/cpu.max", "250000 100000\n");
  root.Write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(CpuQuota(root.path()), 2.5);
}

TEST(CpuQuota, FindsAContainersOwnGroupInVersion1) {
  const TempFolder root;
  root.Write("proc/self/cgroup", "3:cpuset:/other\n2:cpu,cpuacct:/docker/abc\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(CpuQuota(root.path()), std::nullopt);
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  EXPECT_EQ(CpuQuota(root.path()), 0.5);
}

TEST(CoreList, ReadsRangesAndRefusesNonsense) {
  EXPECT_THAT(ParseCoreList("8,0-2,1").value(), ElementsAre(0, 1, 2, 8));
  for (const char* text : {"", "3-1", "-1", "a", "1-2-3", "0-99999999"}) {
    EXPECT_THAT(ErrorOf(ParseCoreList(text)), HasSubstr("not a list of cores")) << text;
  }
}

TEST(Endpoint, ReadsTheUsualForms) {
  for (const auto& [text, expected] : std::map<std::string, std::string>{{"node1", "node1:7"},
                                                                         {"node1:80", "node1:80"},
                                                                         {":80", "127.0.0.1:80"},
                                                                         {"::1", "[::1]:7"},
                                                                         {"[::1]", "[::1]:7"},
                                                                         {"[::]:80", "[::]:80"}}) {
    EXPECT_EQ(ParseEndpoint(text, 7).value().ToString(), expected);
  }
  for (const char* text : {"", "node:", "node:70000", "http://node:80", "a b"}) {
    EXPECT_THAT(ErrorOf(ParseEndpoint(text, 7)), HasSubstr("HOST:PORT")) << text;
  }
}

TEST(Subprocess, PassesArgumentsUntouchedAndSaysHowItEnded) {
  EXPECT_EQ(Subprocess::Output({"/bin/echo", "$HOME; *"}).value(), "$HOME; *\n");
  EXPECT_EQ(ErrorOf(Subprocess::Output({"/bin/sh", "-c", "echo why >&2; exit 3"})), "why");
  EXPECT_THAT(ErrorOf(Subprocess::Output({"/no/such/program"})), HasSubstr("cannot run"));
  const auto child = Subprocess::Start({"/bin/sleep", "100"}, {}).value();
  child->Signal(SIGKILL);
  EXPECT_THAT(std::string(child->Wait().message()), HasSubstr("signal 9"));
}

}  // namespace
}  // namespace ddp
