#include "attention/variant/checks.h"

#include <cmath>
#include <string>
#include <string_view>

#include "host/entry.h"

namespace attngen::attention {
namespace {

const VariantDeclaration& declaration_of(std::string_view given) {
  const size_t at = given.find('@');
  const std::string_view name = given.substr(0, at);
  for (const VariantDeclaration& variant : kVariants) {
    if (name != variant.name) continue;
    if (at == given.npos || given.substr(at + 1) == variant.digest) return variant;
    throw Error(ATTNGEN_NO_KERNEL, "This library was built from another definition of the variant " +
                                       std::string(name) + ". Run gen-kernels again, or load its own.");
  }
  std::string known;
  for (const VariantDeclaration& variant : kVariants) (known += known.empty() ? "" : ", ") += variant.name;
  throw Error(ATTNGEN_NO_KERNEL, "This library has no variant " + std::string(name) + "; it has " +
                                     (known.empty() ? "none" : known) +
                                     ". Define it under 'variants' in the spec and run gen-kernels again.");
}

void require_count(const char* what, const void* items, int count, int needed) {
  require(count == needed, "variant must have ", needed, " ", what, ", got ", count);
  require(items || !count, "variant must have a pointer to its ", what, ", got null");
}

VariantArray checked_array(const Tensor& array, Per per, Problem& problem) {
  switch (per) {
    case Per::head:
      array.require_shape({problem.heads}, "[heads]");
      break;
    case Per::request:
      array.require_shape({problem.batch}, "[batch]");
      break;
    case Per::query:
      problem.cu_seqlens_q ? array.require_shape({problem.q_tokens}, "[tokens]")
                           : array.require_shape({problem.batch, problem.q_tokens}, "[batch, tokens]");
      break;
    case Per::key:
      array.require_ndim(2, "[batch or 1, keys]");
      array.require_shape({array.size(0) == 1 ? 1 : problem.batch, Shape::kAny}, "[batch or 1, keys]");
      problem.key_limit.lower_to(array.size(1), Demand::variant_keys);
  }
  array.require_rows(4);
  return {array.data(), array.ndim() == 2 ? array.stride(0) : 0, array.size(-1)};
}

}  // namespace

VariantArguments check_variant(const attngen_variant* given, Problem& problem, const TensorReader& read) {
  const attngen_variant variant = entry::read("variant", given);
  require(variant.name, "variant must have a name, got null");
  const VariantDeclaration& declared = declaration_of(variant.name);
  require_count("arrays", variant.arrays, variant.array_count, declared.arrays.size);
  require_count("ints", variant.ints, variant.int_count, declared.ints);
  require_count("floats", variant.floats, variant.float_count, declared.floats);

  VariantArguments arguments{};
  arguments.number = 1 + int(&declared - kVariants.begin());
  for (int i = 0; i < declared.ints; ++i) arguments.scalars[i].integer = variant.ints[i];
  for (int i = 0; i < declared.floats; ++i) {
    require(!std::isnan(variant.floats[i]), "variant must have floats that are numbers, got NaN");
    arguments.scalars[VariantArguments::kMaxScalars - 1 - i].real = variant.floats[i];
  }
  for (int i = 0; i < declared.arrays.size; ++i) {
    const auto& [name, dtype, per] = declared.arrays.items[i];
    const Tensor array = read.required(name, variant.arrays[i]);
    arguments.arrays[i] = checked_array(array.require_dtype({dtype}), per, problem);
  }
  return arguments;
}

}  // namespace attngen::attention
