#include "host/entry.h"

#include <algorithm>
#include <cstring>

namespace attngen {
namespace {

constexpr size_t kMaxStructBytes = 1 << 16;  // past this, `size` was never set
constexpr uintptr_t kWorkspaceAlignment = 16;

size_t size_of(const char* name, const void* given) {
  require(given, name, " must point to a struct, got null");
  const size_t size = *static_cast<const size_t*>(given);
  require(sizeof(size_t) < size && size <= kMaxStructBytes, name, "->size must be the struct's sizeof, got ",
          size);
  return size;
}

Target target_for(const attngen_call& call, const Card& card, Context* context) {
  Target target{card.sm, card.multiprocessors, Backend(call.backend), card.name};
  if (context && context->multiprocessors() < card.multiprocessors) {
    target.multiprocessors = context->multiprocessors();
    target.partition = context;
  }
  return target;
}

}  // namespace

attngen_call entry::read_call(const attngen_call* given) {
  const attngen_call call = read("call", given);
  require(ATTNGEN_BACKEND_AUTO <= call.backend && call.backend <= ATTNGEN_BACKEND_BLACKWELL,
          "backend must be an attngen_backend, got ", call.backend);
  return call;
}

void entry::copy_versioned(const char* name, const void* given, void* known, size_t known_size) {
  const size_t size = size_of(name, given), shared = std::min(size, known_size);
  const char* bytes = static_cast<const char*>(given);
  require(std::all_of(bytes + shared, bytes + size, [](char byte) { return byte == 0; }), name,
          " sets a field past the ", known_size,
          " bytes that this library knows: rebuild the library with the attngen that the header came from");
  std::memcpy(known, given, shared);
  std::memset(static_cast<char*>(known) + shared, 0, known_size - shared);
}

Target entry::target_of(const attngen_call& call) {
  require(call.sm >= 0, "sm must be a number such as 90, got ", call.sm);
  if (call.sm) return target_for(call, largest_card(call.sm), nullptr);
  const Card card = card_of(call.device);
  return target_for(call, card, Context::find(call.device, call.stream));
}

Call entry::call_of(const attngen_call& call) {
  require(call.sm == 0, "sm is for plans, and must be 0 in a call that runs, got ", call.sm);
  require(call.workspace || !call.workspace_bytes, "workspace must point to its ", call.workspace_bytes,
          " bytes, got null");
  const uintptr_t excess = uintptr_t(call.workspace) % kWorkspaceAlignment;
  require(excess == 0, "workspace must start at a multiple of ", kWorkspaceAlignment,
          " bytes, got an address ", excess, " past one", kLimit);
  const Card card = card_of(call.device);
  Context& context = Context::open(call.device, call.stream);
  return {target_for(call, card, &context),
          &context,
          call.stream,
          call.workspace,
          call.workspace_bytes,
          call.needs_planned_workspace != 0,
          call.checks_only != 0,
          {}};
}

void entry::write(const Plan& plan, attngen_plan* answer) {
  static thread_local std::string note;
  note = gate::take_reason();
  attngen_plan known{size_of("plan", answer),
                     plan.workspace_bytes,
                     plan.kernel_count,
                     {},
                     note.empty() ? nullptr : note.c_str()};
  for (int i = 0; i < plan.kernel_count; ++i) known.kernels[i] = plan.kernels[i]->name;
  std::memset(answer, 0, known.size);
  std::memcpy(answer, &known, std::min(known.size, sizeof(known)));
}

void Call::require_workspace(size_t bytes) const {
  require(workspace_bytes >= bytes, "workspace must hold ", bytes, " bytes for this call, got ",
          workspace_bytes);
}

}  // namespace attngen
