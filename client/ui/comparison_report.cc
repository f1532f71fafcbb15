#include <functional>

#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include "client/ui/comparison.h"

namespace ddp {
namespace {

using Trial = v1::Comparison::Trial;

constexpr int kRowHeight = 22;
constexpr int kLabelWidth = 290;
constexpr int kBarWidth = 380;
constexpr const char* kColours[] = {"#0072b2", "#e69f00", "#009e73"};

constexpr char kHead[] = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<style>
body { font: 15px/1.5 sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em }
svg { display: block; max-width: 100%; height: auto; margin: 1.5em 0 }
table { border-collapse: collapse; font-size: 13px }
td, th { padding: .2em .6em; text-align: right; border-bottom: 1px solid #ddd }
</style>
)";

std::string Escaped(const std::string& text) {
  return absl::StrReplaceAll(Printable(text),
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

struct Bar {
  std::vector<double> parts;
  std::string caption;
};

// A bar for each trial that ran.
std::string Chart(const v1::Comparison& comparison, const std::string& title,
                  const std::vector<std::string>& legend,
                  const std::function<Bar(const Trial&)>& bar_of) {
  double longest = 0;
  for (const Trial& trial : comparison.trials()) {
    double length = 0;
    for (const double part : bar_of(trial).parts) length += part;
    longest = std::max(longest, length);
  }
  std::string shapes =
      absl::StrFormat(R"(<text x="8" y="20" font-weight="bold" font-size="15">%s</text>)", title);
  for (size_t i = 0; i < legend.size(); ++i) {
    const size_t x = kLabelWidth + 125 * i;
    absl::StrAppendFormat(
        &shapes,
        R"(<rect x="%d" y="10" width="11" height="11" fill="%s"/><text x="%d" y="20">%s</text>)", x,
        kColours[i], x + 15, legend[i]);
  }
  int y = kRowHeight;
  int64_t batch = 0;
  for (const Trial& trial : comparison.trials()) {
    if (!trial.error().empty()) continue;
    if (std::exchange(batch, trial.global_batch()) != trial.global_batch()) y += kRowHeight / 2;
    absl::StrAppendFormat(&shapes,
                          "\n<text x=\"%d\" y=\"%d\" text-anchor=\"end\">batch %d, %s, %s</text>",
                          kLabelWidth - 8, y + 14, batch, Escaped(trial.strategy()),
                          Count(trial.workers(), "worker"));
    const Bar bar = bar_of(trial);
    double x = kLabelWidth;
    for (size_t i = 0; i < bar.parts.size(); ++i) {
      const double width = longest > 0 ? kBarWidth * bar.parts[i] / longest : 0;
      absl::StrAppendFormat(&shapes,
                            R"(<rect x="%.1f" y="%d" width="%.1f" height="17" fill="%s"/>)", x, y,
                            width, trial.workers() == 1 && legend.empty() ? "#888" : kColours[i]);
      x += width;
    }
    absl::StrAppendFormat(&shapes, R"(<text x="%.1f" y="%d">%s</text>)", x + 6, y + 14,
                          bar.caption);
    y += kRowHeight;
  }
  return absl::StrFormat(
      R"(<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="%1$s" width="790" height="%2$d" viewBox="0 0 790 %2$d" )"
      R"(font-family="sans-serif" font-size="13"><rect width="790" height="%2$d" fill="#fff"/>%3$s</svg>)"
      "\n",
      title, y + 8, shapes);
}

}  // namespace

std::string HtmlReport(const v1::Comparison& comparison) {
  const std::string title = "ddpctl compare: " + Escaped(comparison.name());
  std::string page =
      absl::StrCat(kHead, "<title>", title, "</title>\n<h1>", title,
                   "</h1>\n<p>Each worker: ", Escaped(comparison.device()), ".</p>\n<ul>\n");
  for (const std::string& finding : comparison.findings())
    absl::StrAppend(&page, "<li>", Escaped(finding), "</li>\n");
  page += "</ul>\n";
  page += Chart(comparison, "Samples a second", {}, [](const Trial& trial) {
    const std::string ratio = trial.has_speed_up() && trial.workers() > 1
                                  ? absl::StrFormat(" (%.2f×)", trial.speed_up())
                                  : "";
    return Bar{{trial.samples_per_second()},
               WithCommas(std::llround(trial.samples_per_second())) + ratio};
  });
  page +=
      Chart(comparison, "Where the time goes", {"compute", "communication", "input"},
            [](const Trial& trial) {
              return Bar{{trial.compute_share(), trial.communication_share(), trial.input_share()}};
            });
  page += Chart(comparison, "Device memory of a worker", {}, [](const Trial& trial) {
    return Bar{{static_cast<double>(trial.planned_bytes())}, FormatBytes(trial.planned_bytes())};
  });
  page += "<table>\n";
  const char* cell = "th";
  for (const Row& row : RowsOf(comparison)) {
    page += "<tr>";
    for (const std::string& text : row)
      absl::StrAppend(&page, "<", cell, ">", Escaped(text), "</", cell, ">");
    page += "</tr>\n";
    cell = "td";
  }
  return page + "</table>\n</html>\n";
}

}  // namespace ddp
