#pragma once

#include "worker/engine/onnx/importer.h"

namespace ddp::engine {

// Runs a graph whose batch size is baked in on another number of samples.
//
// A first import, the probe, uses a prime number of samples, so that an axis carries the batch
// exactly if the prime divides its size. It works out which size in each Reshape stands for the
// batch. The real import then follows its shapes.
class Rebatcher {
 public:
  static constexpr int64_t kProbeSamples = 509;

  explicit Rebatcher(int64_t exported) : exported_(exported) {}
  void EndProbe(int64_t samples) { samples_ = samples, probing_ = false; }

  // Stretches constants that were written out for the exported batch.
  void Before(const onnx::NodeProto& node, std::vector<MaybeTensor>& inputs);
  // Refuses a node that picks among the samples.
  void After(const onnx::NodeProto& node, const std::vector<MaybeTensor>& inputs,
             const Tensors& outputs);
  Shape Target(const onnx::NodeProto& node, const Tensor& x, Shape target);

 private:
  // An axis of the size [outer][samples][inner].
  struct Carrier {
    int64_t axis = -1;
    int64_t inner = 1;
  };

  Carrier CarrierOf(const std::string& name) const;
  Shape ReshapeTarget(const onnx::NodeProto& node, const Shape& from, Shape target);

  int64_t exported_;
  int64_t samples_ = kProbeSamples;
  bool probing_ = true;
  std::map<std::string, Carrier> carriers_;
  std::map<std::string, Shape> shapes_;  // The probe's.
};

// ONNX's Reshape, with 0 and -1 in `target` worked out.
Shape ResolveReshape(const Shape& from, Shape target, bool allow_zero);

}  // namespace ddp::engine
