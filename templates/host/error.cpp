#include "host/error.h"

namespace attngen {
namespace {

thread_local std::string last_error;

}  // namespace

attngen_status record_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    last_error = error.what();
    return error.status();
  } catch (const std::exception& error) {
    last_error = error.what();
  } catch (...) {
    last_error = "unknown exception";
  }
  return ATTNGEN_INTERNAL_ERROR;
}

}  // namespace attngen

const char* attngen_last_error(void) { return attngen::last_error.c_str(); }
