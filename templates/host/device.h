// The GPUs of this machine.
#pragma once

struct CUctx_st;

namespace attngen {

struct Card {
  int sm, multiprocessors;
  int handle;  // the CUdevice
  const char* name = nullptr;
};

// Creates no context.
Card card_of(int device);

// Stands for every card of an SM, without touching a GPU.
Card largest_card(int sm);

int ordinal_of(int handle);

// Creates it if need be, and keeps it for good.
CUctx_st* primary_context(int device);

}  // namespace attngen
