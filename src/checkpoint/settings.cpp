#include "checkpoint/settings.hpp"

#include <algorithm>
#include <cfloat>
#include <climits>
#include <cmath>

#include "checkpoint/file.hpp"

namespace moe4 {
namespace {

/// Enforces the limits before the parser spends memory, and respells Python's two extra words.
std::string prepare(std::string_view text, const std::filesystem::path& file) {
  std::string result;
  result.reserve(text.size());
  size_t copied = 0;
  const auto respell = [&](size_t at, std::string_view word, std::string_view spelling) {
    if (!text.substr(at).starts_with(word)) return;
    result.append(text, copied, at - copied).append(spelling);
    copied = at + word.size();
  };
  int depth = 0;
  size_t values = 0;
  size_t lines = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char symbol = text[i];
    if (symbol == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
    } else if (symbol == ',' || symbol == '[' || symbol == '{') {
      if (symbol != ',' && ++depth > kMaxNesting) {
        refuse(file, "its JSON is nested deeper than the limit of {}", kMaxNesting);
      }
      if (++values > kMaxJsonValues) {
        refuse(file, "its JSON has more than the limit of {} values", kMaxJsonValues);
      }
    } else if (symbol == ']' || symbol == '}') {
      --depth;
    } else if (symbol == '\t' || symbol == '\r') {
      respell(i, {&symbol, 1},
              " ");  // The parser's errors spell out each control character, slowly.
    } else if (symbol == '\n' && ++lines > kMaxJsonValues) {
      refuse(file, "its JSON has more than the limit of {} lines", kMaxJsonValues);
    } else if (symbol == 'I') {
      respell(i, "Infinity", "1e308");
    } else if (symbol == 'N' && i >= copied) {
      respell(i, "NaN", R"("NaN")");
    }
  }
  return std::move(result.append(text, copied));
}

}  // namespace

Json parse_json(std::string_view text, const std::filesystem::path& file) {
  if (text.size() > kMaxHeaderBytes) {
    refuse(file, "has {} bytes of JSON, but the limit is {}", text.size(), kMaxHeaderBytes);
  }

  Json value;
  try {
    value = Json::parse(prepare(text, file));
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    refuse(file, "is not valid UTF-8 JSON: {}", printable(what.substr(what.find(' ') + 1)));
  }
  if (!value.is_object()) refuse(file, "holds a JSON {}, but needs an object", value.type_name());
  return value;
}

Json read_json(const std::filesystem::path& file) {
  return parse_json(MappedFile(file).bytes(), file);
}

Setting Setting::operator[](std::string_view key) const {
  static const Json kAbsent;
  if (*this && !value_->is_object()) refuse("must be an object");
  const auto found = value_->find(key);
  return {found == value_->end() ? kAbsent : *found, *file_,
          key_.empty() ? std::string(key) : fmt::format("{}.{}", key_.substr(0, kMaxQuoted), key)};
}

Setting Setting::any_of(std::initializer_list<std::string_view> keys) const {
  Setting chosen = (*this)[*keys.begin()];
  for (const std::string_view key : keys) {
    const Setting other = (*this)[key];
    if (chosen && other && chosen.json() != other.json()) {
      other.refuse(fmt::format("{} says otherwise", chosen.key_));
    }
    if (!chosen && other) chosen = other;
  }
  return chosen;
}

std::vector<Setting> Setting::items() const {
  if (*this && (!value_->is_array() || value_->size() > kMaxLayers)) {
    refuse(fmt::format("must be a list of at most {} items", kMaxLayers));
  }
  std::vector<Setting> result;
  for (const Json& item : *value_) {
    result.emplace_back(item, *file_,
                        fmt::format("{}[{}]", key_.substr(0, kMaxQuoted), result.size()));
  }
  return result;
}

int Setting::count(std::optional<int> fallback) const {
  if (!*this && fallback) return *fallback;
  const double value = value_->is_number() ? value_->get<double>() : -1;
  if (!(value >= 0 && value <= INT_MAX) || value != std::floor(value)) {
    refuse("must be a whole number from 0 to 2147483647");
  }
  return static_cast<int>(value);
}

float Setting::number(float fallback) const {
  if (!*this) return fallback;
  if (!value_->is_number()) refuse("must be a number");
  const auto value = value_->get<double>();
  return static_cast<float>(std::abs(value) > FLT_MAX ? value * INFINITY : value);
}

bool Setting::flag(bool fallback) const {
  if (!*this) return fallback;
  if (*value_ == 0 || *value_ == 1) return *value_ == 1;
  if (!value_->is_boolean()) refuse("must be true or false");
  return value_->get<bool>();
}

std::string_view Setting::text(std::string_view fallback) const {
  if (!*this) return fallback;
  if (!value_->is_string()) refuse("must be a string");
  return value_->get_ref<const std::string&>();
}

void Setting::refuse(std::string_view reason) const {
  const std::string value = value_->dump(-1, ' ', true, Json::error_handler_t::replace);
  moe4::refuse(*file_, "{} is {}, but {}", printable(key_),
               *this ? value.substr(0, kMaxQuoted) : "missing", reason);
}

}  // namespace moe4
