// The variants that this library was built with, and the checks on a call of one.
#pragma once

#include "attention/problem.h"
#include "attngen/attention.h"
#include "host/table/table.h"
#include "host/tensor.h"

namespace attngen::attention {

enum class Per { head, request, query, key };

struct ArrayDeclaration {
  const char* name;
  attngen_dtype dtype;
  Per per;
};

struct VariantDeclaration {
  const char *name, *digest;
  table::List<ArrayDeclaration> arrays;
  int ints, floats;
};

// Generated, in the order of the axis `variant`.
extern const table::List<VariantDeclaration> kVariants;

// `problem` holds the rest of the call.
VariantArguments check_variant(const attngen_variant* given, Problem& problem, const TensorReader& read);

}  // namespace attngen::attention
