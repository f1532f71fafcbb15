#include "worker/launcher/store.h"

#include <algorithm>

#include <absl/strings/numbers.h>

namespace ddp {
namespace {

enum class QueryKind : uint8_t {
  kValidate,
  kSet,
  kCompareSet,
  kGet,
  kAdd,
  kCheck,
  kWait,
  kCountKeys,
  kDelete,
  kAppend,
  kMultiGet,
  kMultiSet,
  kCancelWait,
  kPing,
  kQueuePush,
  kQueuePop,
  kQueueLength,
  kListKeys,
  kBarrier,
};

constexpr uint32_t kGreeting = 0x3C85F7CE;
constexpr size_t kLargestQuery = 1 << 28;
constexpr char kYes = 0;
constexpr char kNo = 1;

// Numbers are in the host's byte order, and a text follows its length.
template <typename T>
void PutNumber(std::string& output, T number) {
  output.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void PutText(std::string& output, const std::string& text) {
  PutNumber(output, text.size());
  output += text;
}

}  // namespace

// Past the end of the input, it gives zeros and is no longer whole.
class Store::Query {
 public:
  explicit Query(absl::string_view input) : rest_(input) {}

  template <typename T>
  T Number() {
    T value = {};
    Take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }
  std::string Text() { return std::string(Take(Number<uint64_t>())); }
  std::vector<std::string> Texts(uint64_t count) {
    std::vector<std::string> all;
    while (is_whole_ && all.size() < count) all.push_back(Text());
    return all;
  }

  // Reads the arguments that a query of its kind has.
  void Parse() {
    using enum QueryKind;
    kind = Number<QueryKind>();
    const auto is = [&](auto... kinds) { return ((kind == kinds) || ...); };
    if (is(kCheck, kWait, kMultiGet)) texts = Texts(Number<uint64_t>());
    if (is(kMultiSet)) texts = Texts(2 * Number<uint64_t>());
    if (is(kGet, kAdd, kDelete, kQueuePop, kQueueLength, kBarrier)) texts = Texts(1);
    if (is(kSet, kAppend, kQueuePush)) texts = Texts(2);
    if (is(kCompareSet)) texts = Texts(3);
    if (is(kAdd, kBarrier)) number = Number<int64_t>();
    if (is(kValidate, kPing)) number = Number<uint32_t>();
  }

  bool is_whole() const { return is_whole_; }
  size_t bytes_left() const { return rest_.size(); }

  QueryKind kind = QueryKind::kValidate;
  std::vector<std::string> texts;
  int64_t number = 0;

 private:
  absl::string_view Take(uint64_t size) {
    is_whole_ &= size <= rest_.size();
    const absl::string_view taken = rest_.substr(0, is_whole_ ? size : 0);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  absl::string_view rest_;
  bool is_whole_ = true;
};

absl::Status Store::Answer(Client& client) {
  while (true) {
    Query query(client.input);
    query.Parse();
    if (!query.is_whole())
      return client.input.size() > kLargestQuery ? BadInput("too long") : absl::OkStatus();
    client.input.erase(0, client.input.size() - query.bytes_left());
    client.is_known |= query.kind == QueryKind::kValidate && query.number == kGreeting;
    if (!client.is_known) return BadInput("not PyTorch");
    DDP_RETURN_IF_ERROR(Execute(query, client));
    EndWaits();
  }
}

absl::Status Store::Execute(Query& query, Client& client) {
  using enum QueryKind;
  std::vector<std::string>& texts = query.texts;
  std::string& output = client.output;
  switch (query.kind) {
    case kValidate:
      break;
    case kPing:
      PutNumber(output, static_cast<uint32_t>(query.number));
      break;
    case kSet:
    case kMultiSet:
      for (size_t at = 0; at < texts.size(); at += 2) values_[texts[at]] = std::move(texts[at + 1]);
      break;
    case kAppend:
      values_[texts[0]] += texts[1];
      break;
    case kCompareSet: {
      const auto found = values_.find(texts[0]);
      const std::string present = found == values_.end() ? "" : found->second;
      if (present == texts[1]) values_[texts[0]] = texts[2];
      PutText(output, values_.contains(texts[0]) ? values_[texts[0]] : texts[1]);
      break;
    }
    case kGet:
    case kMultiGet:
      for (const std::string& key : texts)
        PutText(output, values_.contains(key) ? values_[key] : "");
      break;
    case kAdd:
      values_[texts[0]] = absl::StrCat(Count(texts[0]) + query.number);
      PutNumber(output, Count(texts[0]));
      break;
    case kCheck:
      output += Has(texts) ? kYes : kNo;
      break;
    case kBarrier:
      values_[texts[0]] = absl::StrCat(Count(texts[0]) + 1);
      [[fallthrough]];
    case kWait:
      client.awaited = std::move(texts);
      client.awaited_count = query.number;
      break;
    case kCancelWait:
      client.awaited.reset();
      output += kNo;
      break;
    case kCountKeys:
      PutNumber(output, values_.size());
      break;
    case kListKeys:
      PutNumber(output, values_.size());
      for (const auto& [key, value] : values_) PutText(output, key);
      break;
    case kDelete:
      PutNumber(output, values_.erase(texts[0]));
      break;
    case kQueuePush:
      queues_[texts[0]].push_back(texts[1]);
      break;
    case kQueueLength:
    case kQueuePop: {
      std::deque<std::string>& queue = queues_[texts[0]];
      PutNumber(output, queue.size());
      if (query.kind == kQueueLength || queue.empty()) break;
      PutText(output, queue.front());
      queue.pop_front();
      break;
    }
    default:
      return absl::UnimplementedError(
          "this PyTorch asks its store for something new. Let rank 0 serve it, with --env "
          "TORCHELASTIC_USE_AGENT_STORE=False.");
  }
  return absl::OkStatus();
}

bool Store::Has(const std::vector<std::string>& keys) const {
  return std::ranges::all_of(keys, [&](const std::string& key) {
    return values_.contains(key) || (queues_.contains(key) && !queues_.at(key).empty());
  });
}

int64_t Store::Count(const std::string& key) const {
  int64_t count = 0;
  return values_.contains(key) && absl::SimpleAtoi(values_.at(key), &count) ? count : 0;
}

void Store::EndWaits() {
  for (auto& [fd, client] : clients) {
    if (!client.awaited || !Has(*client.awaited)) continue;
    if (client.awaited_count > 0 && Count(client.awaited->front()) < client.awaited_count) continue;
    client.awaited.reset();
    client.output += kYes;
  }
}

}  // namespace ddp
