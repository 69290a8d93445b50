#include "host/table/table.h"

#include <cstring>
#include <string>

#include "host/error.h"
#include "host/table/gate.h"
#include "host/table/match.h"

namespace attngen::table {
namespace {

const Family& family_named(const char* name) {
  for (const Family* family : kFamilies) {
    if (std::strcmp(family->name, name) == 0) return *family;
  }
  throw Error(ATTNGEN_BAD_ARGUMENT, std::string("This library knows no family ") + name + ".");
}

ValueSet values_at(const Family& family, const int32_t* indices) {
  ValueSet values = 0;
  int first_bit = 0;
  for (const Axis& axis : family.axes) {
    const int index = *indices++;
    if (index < 0 || index >= axis.values.size) {
      throw Error(ATTNGEN_BAD_ARGUMENT,
                  std::string("This library knows no such value of ") + axis.name + ".");
    }
    values |= ValueSet{1} << (first_bit + index);
    first_bit += axis.values.size;
  }
  return values;
}

}  // namespace

const Kernel* find(const Family& family, const Variant& variant, const Target& target) {
  for (const Row& row : family.rows) {
    if (!serves(row, variant, target)) continue;
    if (!gate::applies_to(row.kernel) || gate::admits(row.kernel, target)) return &row.kernel;
  }
  return nullptr;
}

const Kernel& require(const Family& family, const Variant& variant, const Target& target) {
  if (const Kernel* kernel = find(family, variant, target)) return *kernel;
  for (const Row& row : family.rows) {
    if (serves(row, variant, target))
      throw Error(ATTNGEN_NO_KERNEL, gate::why_held_back(row.kernel, target.card));
  }
  throw Error(ATTNGEN_NO_KERNEL, explain_miss(family, variant, target));
}

}  // namespace attngen::table

attngen_status attngen_private_dispatch(const char* family_name, const int32_t* values, int32_t dim_qk,
                                        int32_t dim_v, int32_t sm, int32_t backend, const char** answer) {
  using namespace attngen;
  static thread_local std::string reason;
  try {
    if (backend < 0 || backend > int(Backend::blackwell)) {
      throw Error(ATTNGEN_BAD_ARGUMENT, "This library knows no such back end.");
    }
    const table::Family& family = table::family_named(family_name);
    const table::Variant variant{table::values_at(family, values), {dim_qk, dim_v}};
    *answer = table::require(family, variant, Target{sm, 0, static_cast<Backend>(backend)}).name;
    return ATTNGEN_OK;
  } catch (const Error& error) {
    reason = error.what();
    *answer = reason.c_str();
    return error.status();
  }
}
