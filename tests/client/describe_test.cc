#include "client/ui/describe.h"

#include "tests/support/helpers.h"

namespace ddp {
namespace {

std::string Split(int64_t batch, int64_t micro_batch, int workers, int64_t last_batch) {
  v1::TrainingPlan plan;
  plan.set_global_batch(batch);
  plan.set_micro_batch(micro_batch);
  plan.set_workers(workers);
  plan.set_steps_per_epoch(235);
  plan.set_last_batch(last_batch);
  return DescribeSplit(plan);
}

TEST(DescribeSplit, SaysHowTheBatchIsCut) {
  EXPECT_EQ(Split(256, 32, 2, 96),
            "global batch 256 = 2 workers × 4 micro-batches × 32; 235 steps an epoch, the last "
            "with 96 samples");
  EXPECT_EQ(Split(100, 32, 3, 100),
            "global batch 100 = 3 micro-batches × 32 + 1 × 4, on 3 workers (up to 2 each); 235 "
            "steps an epoch");
  EXPECT_THAT(Split(64, 32, 7, 64), HasSubstr("on 7 workers (5 with none"));
}

TEST(WorkerTable, KeepsAWorkersTextFromTheTerminal) {
  v1::WorkerList list;
  list.add_workers()->set_name("a\x1b[2Jb");
  EXPECT_THAT(WorkerTable(list.workers()), HasSubstr("a\\x1b[2Jb"));
}

}  // namespace
}  // namespace ddp
