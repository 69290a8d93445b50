// How the library fails: an exception inside, a status and a message at the C interface.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "attngen/core.h"

namespace attngen {

class Error : public std::runtime_error {
 public:
  Error(attngen_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  attngen_status status() const { return status_; }

 private:
  attngen_status status_;
};

template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(attngen_status status, const Parts&... parts) {
  throw Error(status, joined(parts...));
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(ATTNGEN_BAD_ARGUMENT, parts...);
}

// Ends the message of a refusal that the CPU path need not share.
constexpr const char* kLimit = " (a limit of the kernels)";

// The parts are only formatted on failure: pass literals and numbers, not built strings.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) refuse(parts...);
}

// Inside a catch block: keeps the exception's message for attngen_last_error, and returns its status.
attngen_status record_current_exception() noexcept;

}  // namespace attngen
