// The import rule for Resize, which works on one axis after another.

#include "common/base/text.h"
#include "worker/engine/onnx/importer.h"

namespace ddp::engine {
namespace {

struct Stretch {
  double in = 0;
  double out = 0;
  double scale = 1;
  double crop_first = 0;
  double crop_last = 1;
  double exact_out = 0;  // Before it is rounded down.
};

// Where in the input an output position lies.
double Origin(const std::string& mode, const Stretch& axis, double position) {
  const double exact_out = axis.exact_out;
  const double centred = (position + 0.5) / axis.scale - 0.5;
  if (mode == "half_pixel") return centred;
  if (mode == "half_pixel_symmetric") return centred + axis.in / 2 * (1 - axis.out / exact_out);
  if (mode == "pytorch_half_pixel") return axis.out > 1 ? centred : 0;
  if (mode == "asymmetric") return position / axis.scale;
  if (mode == "tf_half_pixel_for_nn") return centred + 0.5;
  Require(mode == "align_corners" || mode == "tf_crop_and_resize", "the coordinate mode ",
          Quoted(mode), " is not supported.");
  const double share = exact_out > 1             ? position / (exact_out - 1)
                       : mode == "align_corners" ? 0
                                                 : 0.5;
  return (axis.crop_first + share * (axis.crop_last - axis.crop_first)) * (axis.in - 1);
}

double Nearest(const std::string& mode, double origin) {
  if (mode == "floor") return std::floor(origin);
  if (mode == "ceil") return std::ceil(origin);
  return mode == "round_prefer_ceil" ? std::floor(origin + 0.5) : std::ceil(origin - 0.5);
}

// Keys' cubic convolution kernel.
double Cubic(double a, double x) {
  return x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : x < 2 ? a * (((x - 5) * x + 8) * x - 4) : 0;
}

std::vector<Tap> TapsAt(const Importer& in, const Stretch& axis, double origin) {
  const auto inside = [&](double at) {
    return static_cast<int32_t>(std::clamp(at, 0.0, axis.in - 1));
  };
  const std::string mode = in.Text("mode", "nearest");
  if (mode == "nearest") return {{inside(Nearest(in.Text("nearest_mode", ""), origin))}};
  Require(mode == "linear" || mode == "cubic", "the mode ", Quoted(mode), " is not supported.");
  const double width = in.Int("antialias", 0) != 0 ? std::clamp(1 / axis.scale, 1.0, axis.in) : 1;
  const double reach = (mode == "cubic" ? 2 : 1) * width;
  std::vector<Tap> taps;
  double sum = 0;
  for (int64_t at = std::llround(std::ceil(origin - reach)); at <= std::llround(origin + reach);
       ++at) {
    const double distance = std::abs(static_cast<double>(at) - origin) / width;
    const double weight = mode == "cubic" ? Cubic(in.Float("cubic_coeff_a", -0.75), distance)
                                          : std::max(1 - distance, 0.0);
    const int32_t source = inside(static_cast<double>(at));
    if (weight == 0 || (source != at && in.Int("exclude_outside", 0) != 0)) continue;
    taps.push_back({source, static_cast<float>(weight)});
    sum += weight;
  }
  for (Tap& tap : taps) tap.weight = static_cast<float>(tap.weight / sum);
  return taps;
}

Tensor Resize(Importer& in) {
  Tensor x = in[0];
  const Shape axes = AxesOf(in.Ints("axes", Sequence(x.rank())), x.rank());
  const bool by_size = in.Has(3) && in[3].size() > 0;
  const std::vector<double> given = in.Numbers(by_size ? 3 : in.opset() < 11 ? 1 : 2);
  const std::string mode =
      in.Text("coordinate_transformation_mode", in.opset() < 11 ? "asymmetric" : "half_pixel");
  const bool crops = mode == "tf_crop_and_resize";
  const std::vector<double> crop = crops ? in.Numbers(1) : std::vector<double>();
  Require(given.size() == axes.size() && (!crops || crop.size() == 2 * axes.size()),
          "it needs a scale or a size for each axis.");
  Require(in.Text("keep_aspect_ratio_policy", "stretch") == "stretch",
          "only the keep_aspect_ratio_policy stretch is supported.");
  Tensor inside = 1;
  for (size_t i = 0; i < axes.size(); ++i) {
    // PyTorch never resizes the batch, whose exported size may stand in the file.
    if (axes[i] == 0 && by_size && x.rank() > 2 && !crops) continue;
    Stretch axis = {static_cast<double>(x.shape()[axes[i]])};
    axis.scale = by_size ? given[i] / axis.in : given[i];
    axis.out = by_size ? given[i] : std::floor(static_cast<float>(axis.in * axis.scale));
    axis.exact_out = in.from_pytorch() ? axis.out : axis.in * axis.scale;
    if (crops) axis.crop_first = crop[i], axis.crop_last = crop[axes.size() + i];
    Require(axis.out >= 1 && axis.in >= 1 && std::max(axis.in, axis.out) < kLargestIndex &&
                std::abs(axis.crop_first) + std::abs(axis.crop_last) < kLargestIndex,
            "it cannot resize ", axis.in, " positions to ", axis.out, ".");
    Taps taps;
    std::vector<double> within;
    for (int64_t position = 0; position < std::llround(axis.out); ++position) {
      // PyTorch multiplies in float32, which decides the nearest pixel at a border.
      const double origin = in.from_pytorch() && mode == "asymmetric"
                                ? static_cast<float>(position) * static_cast<float>(1 / axis.scale)
                                : Origin(mode, axis, static_cast<double>(position));
      taps.push_back(TapsAt(in, axis, origin));
      within.push_back(origin >= 0 && origin <= axis.in - 1 ? 1 : 0);
    }
    Shape line(x.rank(), 1);
    line[axes[i]] = std::ssize(taps);
    x = Resample(x, axes[i], std::move(taps));
    if (crops) inside = inside * Tensor::Known(line, std::move(within), Element::kBool);
  }
  return crops ? Where(inside, x, in.Float("extrapolation_value", 0)) : x;
}

}  // namespace

ImportRules ResizeRules() { return {{"Resize", Resize}}; }

}  // namespace ddp::engine
