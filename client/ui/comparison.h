#pragma once

#include <string>
#include <vector>

#include "client/ui/table.h"
#include "ddp/v1/advice.pb.h"

// What a comparison's trials show.

namespace ddp {

// Fills in the speed-ups and the findings.
void DrawConclusions(v1::Comparison& comparison);

std::vector<Row> RowsOf(const v1::Comparison& comparison);

// One page with its charts, which loads nothing else.
std::string HtmlReport(const v1::Comparison& comparison);

}  // namespace ddp
