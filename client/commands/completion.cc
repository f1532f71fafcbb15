#include "client/commands/completion.h"

#include <CLI/CLI.hpp>

namespace ddp {

std::string Complete(const CLI::App& app, const std::vector<std::string>& words) {
  const CLI::App* scope = &app;
  for (size_t at = 0; at + 1 < words.size(); ++at) {
    const CLI::Option* option =
        words[at].starts_with('-') ? scope->get_option_no_throw(words[at]) : nullptr;
    if (option != nullptr && option->get_items_expected_min() > 0) {
      if (++at + 1 == words.size()) return "";
      continue;
    }
    for (const CLI::App* command : scope->get_subcommands({})) {
      if (command->get_name() == words[at]) scope = command;
    }
  }
  const std::string start = words.empty() ? "" : words.back();
  std::string lines;
  const auto offer = [&](const std::string& word) {
    lines += word.starts_with(start) ? word + "\n" : "";
  };
  for (const CLI::App* command : scope->get_subcommands({})) offer(command->get_name());
  for (const CLI::Option* option : scope->get_options()) {
    if (start.starts_with('-') && !option->get_lnames().empty())
      offer("--" + option->get_lnames()[0]);
  }
  return lines;
}

}  // namespace ddp
