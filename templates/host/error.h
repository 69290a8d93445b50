// How the library fails: an exception inside, a status and a message at the C interface.
#pragma once

#include <initializer_list>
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

// Refers to anything that a stream can print, so that all messages share the code that formats them.
class Printable {
 public:
  Printable(const char* text)
      : value_(text), print_([](std::ostream& out, const void* p) { out << static_cast<const char*>(p); }) {}
  template <class T>
  Printable(const T& value)
      : value_(&value), print_([](std::ostream& out, const void* p) { out << *static_cast<const T*>(p); }) {}

  void print(std::ostream& out) const { print_(out, value_); }

 private:
  const void* value_;
  void (*print_)(std::ostream&, const void*);
};

[[gnu::noinline]] inline std::string printed(std::initializer_list<Printable> parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  for (const Printable& part : parts) part.print(text);
  return text.str();
}

template <class... Parts>
std::string joined(const Parts&... parts) {
  return printed({parts...});
}

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_error(attngen_status status,
                                                               std::initializer_list<Printable> parts) {
  throw Error(status, printed(parts));
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(attngen_status status, const Parts&... parts) {
  throw_error(status, {parts...});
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
