#include "worker/runtime/checkpoint/checkpoint_manager.h"

#include <latch>

#include "tests/support/helpers.h"

namespace ddp::runtime {
namespace {

using ::testing::IsEmpty;

// Asks for one checkpoint after another, while the writer is held up at that of step 1.
class SlowDiskTest : public ::testing::Test {
 protected:
  void SaveAll(int keep, const std::vector<size_t>& mebibytes, std::optional<int64_t> best = {}) {
    const TempFolder temp;
    const std::shared_ptr<OutputFolder> folder =
        OutputFolder::Claim(temp.path(), "run", 1, /*take_over=*/false).value();
    const std::string mebibyte(size_t{1} << 20, 'x');
    std::latch held(1);
    std::latch released(1);
    v1::CheckpointSpec spec;
    spec.set_keep(keep);
    CheckpointManager manager(
        temp.path(), spec, {}, {}, [&](const std::string& text) { warnings_.push_back(text); },
        [&](int64_t step, int64_t /*best_step*/) {
          written_.push_back(step);
          if (step == 1) held.count_down();
          released.wait();
        });
    int64_t step = 0;
    for (const size_t size : mebibytes) {
      SavedState state;
      state.header.set_steps(++step);
      state.values.assign(size, mebibyte);
      manager.Save(folder, std::move(state), {best});
      held.wait();
    }
    released.count_down();
    EXPECT_TRUE(manager.Outcome().ok());
  }

  std::vector<int64_t> written_;
  std::vector<std::string> warnings_;
};

TEST_F(SlowDiskTest, WritesAllThatWouldBeKept) {
  SaveAll(3, {1, 1, 1, 1, 1, 1, 1}, /*best=*/2);
  EXPECT_THAT(written_, ElementsAre(1, 2, 5, 6, 7));
  EXPECT_THAT(warnings_, IsEmpty());
}

TEST_F(SlowDiskTest, BoundsTheBacklogAndSaysSoOnce) {
  const size_t all = CheckpointManager::kMaxBacklogBytes >> 20;
  SaveAll(9, {1, all, all, 1, 1});
  EXPECT_THAT(written_, ElementsAre(1, 4, 5));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("no checkpoint of step 2")));
}

}  // namespace
}  // namespace ddp::runtime
