// The import rule for GridSample, as a weighted sum of gathered neighbours.

#include "common/base/text.h"
#include "worker/engine/onnx/importer.h"

namespace ddp::engine {
namespace {

// The neighbours of each point lie along the last axis of both.
struct Neighbours {
  Tensor places;
  Tensor weights;
};

// One of the image's axes.
class GridAxis {
 public:
  GridAxis(const Importer& in, int64_t size)
      : size_(static_cast<double>(size)),
        corners_(in.Int("align_corners", 0) != 0),
        padding_(in.Text("padding_mode", "zeros")),
        mode_(in.Text("mode", "linear")) {}

  // `grid` runs from -1 to 1, and has a last axis of size 1.
  Neighbours Around(const Tensor& grid) const {
    const Tensor at = corners_ ? (grid + 1) / 2 * (size_ - 1) : ((grid + 1) * size_ - 1) / 2;
    if (mode_ == "nearest") return Masked(Apply(Fn::kRound, {Folded(at)}), 1);
    if (mode_.ends_with("linear")) {
      const Tensor inside = Folded(at);
      const Tensor low = Apply(Fn::kFloor, {inside});
      return Masked(low + Row({0, 1}), Row({1, 0}) + Row({-1, 1}) * (inside - low));
    }
    Require(mode_.ends_with("cubic"), "the mode ", Quoted(mode_), " is not supported.");
    const Tensor low = Apply(Fn::kFloor, {at});
    const Tensor t = at - low;
    // Keys' kernel with a = -0.75, as a polynomial in t for each neighbour.
    const Tensor weights =
        ((Row({-0.75, 1.25, -1.25, 0.75}) * t + Row({1.5, -2.25, 1.5, -0.75})) * t +
         Row({-0.75, 0, 0.75, 0})) *
            t +
        Row({0, 1, 0, 0});
    return Masked(Folded(low + Row({-1, 0, 1, 2})), weights);
  }

 private:
  static Tensor Row(const std::vector<double>& numbers) {
    return Tensor::Known({std::ssize(numbers)}, numbers, Element::kFloat);
  }

  Tensor Clamped(const Tensor& at) const { return Apply(Fn::kClamp, {at, 0, size_ - 1}); }

  Tensor Folded(const Tensor& at) const {
    if (padding_ == "zeros") return at;
    const double span = corners_ ? size_ - 1 : size_;
    if (padding_ == "border" || span == 0) return Clamped(at);
    Require(padding_ == "reflection", "the padding ", Quoted(padding_), " is not supported.");
    const double edge = corners_ ? 0 : -0.5;
    const Tensor phase = Apply(Fn::kFmod, {Apply(Fn::kAbs, {at - edge}), 2 * span});
    return Clamped(Where(phase < span, phase, 2 * span - phase) + edge);
  }

  Neighbours Masked(const Tensor& places, const Tensor& weights) const {
    const Tensor inside = Clamped(places);
    return {Detach(inside), weights * Equal(inside, places)};
  }

  double size_;
  bool corners_;
  std::string padding_;
  std::string mode_;
};

Tensor GridSample(Importer& in) {
  const Shape& image = in[0].shape();
  const Tensor& grid = in[1];
  const int64_t axes = in[0].rank() - 2;
  Require(axes >= 1 && grid.rank() == in[0].rank() && grid.shape().back() == axes &&
              grid.shape()[0] == image[0] && grid.size() > 0 && in[0].size() > 0,
          "a grid of the shape ", FormatShape(grid.shape()), " does not fit the shape ",
          FormatShape(image), ".");
  const int64_t count = grid.size() / axes / image[0];
  const Tensor points = Reshape(grid, {image[0], count, axes});
  Neighbours all = {Broadcast(0, {image[0], count, 1}), Broadcast(1, {image[0], count, 1})};
  for (int64_t axis = 0; axis < axes; ++axis) {
    const int64_t size = image[2 + axis];
    const Neighbours more = GridAxis(in, size).Around(Slice(points, 2, axes - 1 - axis, 1));
    const Shape shape = {image[0], count, all.places.shape()[2] * more.places.shape()[2]};
    all = {
        Reshape(Unsqueezed(all.places, 3) * static_cast<double>(size) + Unsqueezed(more.places, 2),
                shape),
        Reshape(Unsqueezed(all.weights, 3) * Unsqueezed(more.weights, 2), shape)};
  }
  const int64_t each = all.places.shape()[2];
  const Tensor pixels =
      MoveAxis(Reshape(in[0], {image[0], image[1], in[0].size() / image[0] / image[1]}), 1, 2);
  const Tensor places = Broadcast(Reshape(all.places, {image[0], count * each, 1}),
                                  {image[0], count * each, image[1]});
  const Tensor picked =
      Reshape(GatherElements(pixels, 1, places), {image[0], count, each, image[1]});
  const Tensor blended = Sum(picked * Unsqueezed(all.weights, 3), {2});
  return MoveAxis(Reshape(blended, With(grid.shape(), axes + 1, image[1])), -1, 1);
}

}  // namespace

ImportRules GridSampleRules() { return {{"GridSample", GridSample}}; }

}  // namespace ddp::engine
