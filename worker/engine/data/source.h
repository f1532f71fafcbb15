#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "worker/engine/data/array.h"

namespace ddp::v1 {
class DataFiles;
class DataSpec;
}  // namespace ddp::v1

namespace ddp::engine {

class ImageFolder;

// What the training data decides, and all other data must follow.
struct Schema {
  std::vector<std::string> classes;  // Empty if labels are numbers.
  std::vector<std::string> columns;  // A CSV file's inputs.
};

// What a reader is asked for.
struct Request {
  const v1::DataSpec& spec;
  std::vector<std::string> input_names;  // The model's.
  bool labelled = true;                  // Otherwise labels may be missing, and are not read.
  bool has_classes = true;               // Whether labels may be names.
  std::optional<Schema> schema;          // Absent for the training data.
  bool takes_integers = false;           // Of the model's first input.
  bool shifts_tokens = true;             // Otherwise a token is its own label.
};

// What some files hold, before it is fitted to a model.
struct Source {
  std::shared_ptr<const ImageFolder> images;  // The first input, if it is set.
  std::vector<Array> inputs;
  std::optional<Array> labels;
  Schema schema;
  int64_t skipped = 0;
  std::string first_skipped;  // Why.
};

// The content decides the format. `key` is the files' place in the job, such as "data.train".
Source ReadSource(const v1::DataFiles& files, const std::string& key, const Request& request);

// The place of `name` among a schema's names, or their count. A result stores the names as
// Printable makes them, since JSON has no room for bytes that are not UTF-8.
size_t FindName(const std::vector<std::string>& names, const std::string& name);

// Counts a bad sample, or refuses it, as the job asks.
void NoteBadSample(const Request& request, const std::string& problem, Source& source);

}  // namespace ddp::engine
