#include "worker/engine/tools/test_training.h"

#include <numeric>

#include "worker/engine/parallel/step_builder.h"

namespace ddp::engine {
namespace {

struct RandomData {
  explicit RandomData(const TestCase& test)
      : floats(test.split.samples * Volume(test.input)), bytes(floats.size()) {
    std::mt19937 random(2);
    for (float& value : floats) value = Uniform(random);
    for (uint8_t& value : bytes) value = random() % 256;
    for (int64_t i = 0; i < test.split.samples; ++i)
      labels.push_back(i == 3 ? -100 : static_cast<float>(random() % kTestClasses));
    Column inputs = {test.bytes ? std::as_bytes(std::span(bytes)).data()
                                : std::as_bytes(std::span(floats)).data(),
                     Volume(test.input),
                     test.bytes,
                     test.bytes ? 255.0F : 1.0F,
                     {},
                     {}};
    for (int64_t channel = 0; channel < test.input[0]; ++channel) {
      inputs.mean.push_back(0.4F + static_cast<float>(channel % 3) / 10);
      inputs.deviation.push_back(0.3F + static_cast<float>(channel % 2) / 10);
    }
    table = {
        test.split.samples, false, {inputs, {std::as_bytes(std::span(labels)).data(), 1, false}}};
  }

  std::vector<float> floats;
  std::vector<uint8_t> bytes;
  std::vector<float> labels;
  Table table;
};

// A large epsilon keeps Adam from blowing up the rounding of a gradient near 0.
Update UpdateFor(const TestCase& test, const TestNetwork& network) {
  const int64_t size = std::ssize(network.weights);
  auto chunks = std::make_shared<std::vector<UpdateChunk>>();
  for (const Parameter& parameter : network.parameters) {
    for (int64_t i = 0; i < DivideUp(parameter.range().size(), kChunkFloats); ++i) {
      const Range piece = Piece(parameter.range(), kChunkFloats, i);
      chunks->push_back({piece.first, static_cast<int32_t>(piece.size()), 0.1F, 0.01F,
                         parameter.statistic ? 1 : 0});
    }
  }
  return {{},
          FloatPtr() + size,
          FloatPtr() + 2 * size,
          {},
          {test.optimizer, 1, 0.9F, 0.1F, 0.99F, 0.01F, 0.1F, test.bytes ? 0.2F : 0},
          chunks};
}

}  // namespace

absl::StatusOr<Trained> TrainTestCase(Device& device, const TestCase& test, Precision precision,
                                      int streams) {
  const RandomData random(test);
  const TestNetwork network = BuildNetwork(test, 1, precision);
  const int64_t size = std::ssize(network.weights);
  DDP_ASSIGN_OR_RETURN(const auto feed, device.OpenFeed(random.table, test.split.samples));
  StepRecipe recipe = {.split = test.split,
                       .shares = {{0, test.split.micro_batches()}},
                       .streams = streams,
                       .feed = feed.get(),
                       .buckets = {{0, size + kStatsSize}},
                       .scratch = (FloatPtr() + 3 * size).address(),
                       .update = UpdateFor(test, network)};
  const FusedAttention fused = device.traits().FusedAttentionIn(precision);
  std::vector<std::unique_ptr<Program>> programs;
  for (const int64_t samples :
       {test.split.micro_batch, test.split.samples % test.split.micro_batch}) {
    DDP_ASSIGN_OR_RETURN(programs.emplace_back(),
                         device.Compile(BuildNetwork(test, samples, precision, fused).graph));
    recipe.programs[samples] = programs.back().get();
  }
  const CommandList list = BuildStep(recipe);
  DDP_RETURN_IF_ERROR(device.Reserve(list.end));
  DDP_RETURN_IF_ERROR(device.Write(FloatPtr(), network.weights));
  DDP_ASSIGN_OR_RETURN(const auto executable, device.Record(list));

  Trained trained = {std::vector<float>(size)};
  std::vector<int64_t> samples(test.split.samples);
  std::iota(samples.rbegin(), samples.rend(), 0);
  for (uint32_t step = 0; step < test.steps; ++step) {
    DDP_RETURN_IF_ERROR(executable->Launch(samples, {{step, 7}, 0.5F, 0.4F, 0.3F}));
    DDP_ASSIGN_OR_RETURN(trained.stats, device.Collect());
  }
  DDP_RETURN_IF_ERROR(device.Read(FloatPtr(), trained.weights));
  return trained;
}

}  // namespace ddp::engine
