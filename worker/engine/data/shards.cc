#include "worker/engine/data/shards.h"

#include "common/base/text.h"

namespace ddp::engine {

Array Joined(std::vector<Array> shards) {
  Array all = shards[0];
  if (shards.size() == 1) return all;
  Shape ends;
  all.shape[0] = 0;
  for (const Array& shard : shards) {
    Require(shard.row_shape() == all.row_shape(), shard.name, " has samples of the shape ",
            FormatShape(shard.row_shape()), ", but ", all.name, " of ",
            FormatShape(all.row_shape()), ". Give shards of one data set.");
    Require((shard.type == kByteType) == (all.type == kByteType), "only one of ", all.name, " and ",
            shard.name, " holds bytes, which are scaled. Save all shards with one dtype.");
    ends.push_back(all.shape[0] += shard.rows());
  }
  absl::StrAppend(&all.name, " and ", Count(std::ssize(shards) - 1, "more file"));
  all.shards = std::make_shared<Shards>(Shards{std::move(shards), std::move(ends)});
  return all;
}

}  // namespace ddp::engine
