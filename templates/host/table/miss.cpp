// The message for a call that no kernel serves.
#include <algorithm>
#include <string>
#include <vector>

#include "host/table/match.h"

namespace attngen::table {
namespace {

constexpr const char* kBackendNames[] = {"any", "portable", "hopper", "blackwell"};

// The SM to ask gen-kernels for, so as to serve the target; 0 if there is none.
int buildable_sm(const Family& family, const Target& target) {
  int best = 0;
  for (int sm : family.sms_by_backend[static_cast<int>(target.backend)]) {
    if (runs_on(sm, target.sm)) best = std::max(best, sm);
  }
  return best;
}

std::string join(const std::vector<std::string>& parts) {
  std::string text;
  for (const std::string& part : parts) text += (text.empty() ? "" : ", ") + part;
  return text;
}

std::string sm_list(std::vector<int> sms) {
  std::sort(sms.begin(), sms.end());
  sms.erase(std::unique(sms.begin(), sms.end()), sms.end());
  std::string text;
  for (int sm : sms) text += (text.empty() ? "" : ",") + std::to_string(sm);
  return text;
}

std::string head_dim_field(HeadDim size) {
  const std::string qk = std::to_string(size.qk), v = std::to_string(size.v);
  return "head_dim: " + (qk == v ? qk : "{qk: " + qk + ", v: " + v + "}");
}

// The values in `wanted`, each as "axis: value".
std::vector<std::string> fields(const Family& family, ValueSet wanted, bool with_implied) {
  std::vector<std::string> result;
  for (const Axis& axis : family.axes) {
    for (int i = 0; i < axis.values.size; ++i, wanted >>= 1) {
      if ((wanted & 1) && (with_implied || i != axis.implied)) {
        result.push_back(std::string(axis.name) + ": " + axis.values.items[i]);
      }
    }
  }
  return result;
}

std::string spec_entry(const Family& family, const Variant& variant, int sm) {
  std::vector<std::string> matrix = fields(family, variant.values, false);
  if (family.has_head_dim) matrix.insert(matrix.begin(), head_dim_field(variant.head_dim));
  matrix.insert(matrix.begin(), "sm: " + std::to_string(sm));
  return std::string(family.name) + ":\n  - matrix: {" + join(matrix) + "}";
}

std::string nearest_miss(const Family& family, const Variant& variant, const Target& target) {
  const Kernel* nearest = nullptr;
  std::vector<std::string> fewest;
  for (const Row& row : family.rows) {
    if (!suits(row.kernel, target)) continue;
    std::vector<std::string> unmet = fields(family, variant.values & ~row.serves, true);
    if (!holds(row.kernel, variant.head_dim)) unmet.push_back(head_dim_field(variant.head_dim));
    if (!nearest || unmet.size() < fewest.size()) {
      nearest = &row.kernel;
      fewest = unmet;
    }
  }
  return nearest ? std::string(" The nearest, ") + nearest->name + ", lacks " + join(fewest) + "." : "";
}

}  // namespace

std::string explain_miss(const Family& family, const Variant& variant, const Target& target) {
  const bool forced = target.backend != Backend::any;
  const std::string backend = kBackendNames[static_cast<int>(target.backend)];
  const std::string kind = (forced ? backend + " " : "") + family.name;
  const std::string card = "SM" + std::to_string(target.sm);
  const int sm = buildable_sm(family, target);
  if (sm == 0) {
    const List<int>& sms = family.sms_by_backend[static_cast<int>(target.backend)];
    return "attngen has no " + kind + " kernels for " + card + "." +
           (sms.size ? " They exist for SM " + sm_list({sms.begin(), sms.end()}) + "." : "") +
           (forced ? " Leave the back end unset." : "");
  }

  std::vector<int> built_sms;
  bool target_is_built = false;
  for (const Family* other : kFamilies) {
    for (const Row& row : other->rows) {
      built_sms.push_back(row.kernel.sm);
      target_is_built |= suits(row.kernel, target) && (!forced || other == &family);
    }
  }
  const std::string entry = spec_entry(family, variant, sm);
  if (target_is_built) {
    return "No " + kind + " kernel of this library serves the call on " + card + "." +
           nearest_miss(family, variant, target) +
           " Add this entry to the spec and run gen-kernels again:\n" + entry;
  }
  const std::string options = "--sm " + std::to_string(sm) + (forced ? " --backend " + backend : "");
  return "This library has no " + kind + " kernels for " + card + "; it was built for SM " +
         sm_list(built_sms) + ". Run `gen-kernels " + options + "`, with a spec that covers:\n" + entry;
}

}  // namespace attngen::table
