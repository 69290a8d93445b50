#include "attention/shared/params.h"
#include "generated/arguments/shared_prefixes.h"
#include "generated/keys.h"
#include "host/driver.h"

namespace attngen::shared {
namespace {

FindParams check(const declared::FindSharedPrefixes& in) {
  return {in.page_table.table(),
          in.kv_lens.data<int32_t>(),
          int(in.size.batch),
          in.page_table.size(1),
          Divisor::of(lesser(in.page_size, attention::kUnbounded)),
          in.out.data<int32_t>(),
          in.out.stride(0)};
}

const Kernel& required_kernel(Target target) {
  target.backend = Backend::any;
  return shared_prefixes::require_kernel({}, target);
}

Plan plan(const FindParams& params, const Target& target) {
  return single_launch(required_kernel(target), params.batch > 0);
}

void run(const FindParams& params, const Call& call) {
  const int threads = params.batch <= kMostRequests ? round_up(params.batch, 32) : 32;
  driver::launch(required_kernel(call.target), {unsigned(params.batch), threads, 0}, &params, call);
}

}  // namespace
}  // namespace attngen::shared

ATTNGEN_ENTRIES(find_shared_prefixes, shared::check, shared::plan, shared::run)
