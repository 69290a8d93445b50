// The CUDA context that a call runs in. It is the caller's, and may have only a part of a card.
#pragma once

#include <mutex>

#include "device/alarm.h"
#include "host/device.h"

struct CUctx_st;

namespace attngen {

// Kept for good, so its address can serve as a key. A context that is reset counts as a new one.
class Context {
 public:
  // The stream's, or for a default stream the current one. Null if that is none of this device's.
  static Context* find(int device, void* stream);
  // Likewise, or else the device's primary context.
  static Context& open(int device, void* stream);

  int device() const { return device_; }
  int multiprocessors() const { return multiprocessors_; }
  // As kernels address it. The context must be current.
  Mailbox* mailbox();

 private:
  friend class CurrentContext;
  Context(CUctx_st* handle, unsigned long long id);
  static Context& of(CUctx_st* handle);

  CUctx_st* const handle_;
  const unsigned long long id_;
  int device_, multiprocessors_;
  std::once_flag has_mailbox_;
  Mailbox* mailbox_ = nullptr;
};

// Makes a context current on this thread, until the end of the scope.
class CurrentContext {
 public:
  explicit CurrentContext(const Context& context);
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext();

 private:
  bool pushed_;
};

// For driver calls that enqueue nothing. They are safe during a graph capture, which must be told so.
class RelaxedCapture {
 public:
  RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture();

 private:
  int earlier_mode_;
};

}  // namespace attngen
