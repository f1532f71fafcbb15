#include "tests/support/helpers.h"
#include "worker/launcher/command_output.h"
#include "worker/launcher/environment.h"
#include "worker/launcher/work_folder.h"

namespace ddp {
namespace {

std::vector<std::string> LinesOf(const std::string& bytes) {
  std::vector<std::string> lines;
  LineCutter cutter([&](const std::string& line) { lines.push_back(line); });
  for (const char byte : bytes) cutter.Take({&byte, 1});
  cutter.Finish();
  return lines;
}

TEST(Launcher, OutputBecomesPlainLines) {
  EXPECT_THAT(LinesOf("a\r\n\n10%\r50%\r100%\n\x1b[1;31mred\x1b[0m\tb\n\x1b]0;t\a\xff"),
              ElementsAre("a", "", "100%", "red     b", "\\x1b]0;t\\x07\\xff"));
  std::string wide = "x";
  for (int i = 0; i < 50'000; ++i) wide += "é";
  std::string joined;
  for (const std::string& piece : LinesOf(wide)) {
    EXPECT_LE(piece.size(), 2000);
    EXPECT_NE(piece[0], "é"[1]);
    joined += piece;
  }
  EXPECT_EQ(joined, wide);
}

TEST(Launcher, TellsAnErrorFromALostPeer) {
  const std::pair<std::string, bool> cases[] = {
      {"ConnectionResetError: [Errno 104] Connection reset by peer", false},
      {"RuntimeError: [gloo/transport/tcp/pair.cc:544] Connection closed by peer", true},
      {"torch.distributed.DistBackendError: NCCL error: invalid usage", false}};
  for (const auto& [exception, is_symptom] : cases) {
    std::vector<std::string> shown;
    TracebackFilter filter([&](const std::string& line) { shown.push_back(line); });
    filter.Take("before");
    filter.Take("[rank1]: Traceback (most recent call last):");
    filter.Take("[rank1]:   File gloo.py: # closed by peer");
    filter.Take("[rank1]: " + exception);
    filter.Take("a warning at exit");
    EXPECT_THAT(shown, ElementsAre("before"));
    EXPECT_EQ(filter.summary(), exception);
    EXPECT_EQ(filter.blames_a_peer(), is_symptom) << exception;
    filter.Release();
    EXPECT_EQ(shown.size(), 5);
  }
}

TEST(Launcher, RefusesAShippedPathThatLeadsOutside) {
  for (const char* path : {"../x", "/etc/x", "a/../../x", "", "a//b"}) {
    v1::ShippedFolder folder;
    folder.add_files()->set_path(path);
    EXPECT_THAT(ErrorOf(WorkFolder::Unpack("1", folder)), HasSubstr("not a plain relative path"));
  }
}

TEST(Launcher, ACommandThatStartsLateSeesOnlyItsOwnGpu) {
  const Subprocess::Environment variables = EnvironmentFor({}, {.gpu = "GPU-7"}, {}, 0);
  EXPECT_EQ(variables.at("CUDA_VISIBLE_DEVICES"), "GPU-7");
  EXPECT_EQ(variables.at("DDP_DEVICE"), "cuda:0");
}

}  // namespace
}  // namespace ddp
