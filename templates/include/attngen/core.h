/* What every operation of the C interface shares.
 *
 * A struct that starts with `size` only ever grows at its end: zero it, set `size` to its sizeof, and fill in
 * what you need. Zero means off. Calls neither allocate device memory nor synchronise.
 *
 * Beside each operation attngen_X stands attngen_X_plan, which checks the arguments and chooses kernels, but
 * reads no tensor and launches nothing. */
#ifndef ATTNGEN_CORE_H_
#define ATTNGEN_CORE_H_

#include <stddef.h>
#include <stdint.h>

#define ATTNGEN_API __attribute__((visibility("default")))
#define ATTNGEN_MAX_DIMS 6
#define ATTNGEN_MAX_LAUNCHES 8

#ifdef __cplusplus
extern "C" {
#endif

typedef enum attngen_status {
  ATTNGEN_OK = 0,
  ATTNGEN_BAD_ARGUMENT = 1, /* nothing was launched */
  ATTNGEN_NO_KERNEL = 2,    /* nothing was launched; the message shows the spec entry to add */
  ATTNGEN_CUDA_ERROR = 3,
  ATTNGEN_INTERNAL_ERROR = 4,
  ATTNGEN_BAD_VALUE = 5 /* nothing was launched; an earlier call met a bad value on the device */
} attngen_status;

typedef enum attngen_dtype {
  ATTNGEN_ABSENT = 0,
  ATTNGEN_FP16 = 1,
  ATTNGEN_BF16 = 2,
  ATTNGEN_FP32 = 3,
  ATTNGEN_INT32 = 4,
  ATTNGEN_INT64 = 5,
  ATTNGEN_INT8 = 6,
  ATTNGEN_FP8_E4M3 = 7,
  ATTNGEN_FP4_E2M1_X2 = 8, /* an element is one byte: two channels, the even one in the low nibble */
  ATTNGEN_UINT8 = 9,
  ATTNGEN_FP8_E5M2 = 10 /* only for a paged cache under 16-bit queries */
} attngen_dtype;

typedef enum attngen_backend {
  ATTNGEN_BACKEND_AUTO = 0,
  ATTNGEN_BACKEND_PORTABLE = 1,
  ATTNGEN_BACKEND_HOPPER = 2,
  ATTNGEN_BACKEND_BLACKWELL = 3
} attngen_backend;

/* A view of device memory. Strides count elements. An all-zero view is an absent argument. */
typedef struct attngen_tensor {
  void* data;
  int32_t dtype; /* attngen_dtype */
  int32_t ndim;
  int64_t shape[ATTNGEN_MAX_DIMS];
  int64_t strides[ATTNGEN_MAX_DIMS];
} attngen_tensor;

/* Where and how an operation runs. */
typedef struct attngen_call {
  size_t size;
  void* stream;    /* a cudaStream_t of `device`; the call runs in its context */
  int32_t device;  /* CUDA device ordinal */
  int32_t backend; /* attngen_backend */
  void* workspace; /* 16-byte-aligned device memory with any contents, in use until the call has run */
  size_t workspace_bytes;
  int32_t sm; /* plans only: answer for a card of this SM, such as 90, without touching a GPU */
  /* Attention can run with less workspace than its plan states, more slowly. Not 0: refuse that instead. */
  size_t needs_planned_workspace;
  /* For several calls that must run all or not at all. */
  int32_t defers_bad_values; /* not 0: leaves earlier calls' bad values to a later call */
  int32_t checks_only;       /* not 0: fails as the call would, but launches nothing */
} attngen_call;

/* What an operation would do. */
typedef struct attngen_plan {
  size_t size;
  size_t workspace_bytes;
  int32_t kernel_count;
  const char* kernels[ATTNGEN_MAX_LAUNCHES]; /* names as in the manifest, owned by the library */
  const char* note; /* null, or why a preferred kernel is not used; valid until this thread's next plan */
} attngen_plan;

/* Why this thread's last call failed. */
ATTNGEN_API const char* attngen_last_error(void);

/* ---- Bad values on the device ---- */

/* A length, page, index or scale that a kernel could not use. Its request's results are NaN, or -1. */
typedef struct attngen_bad_value {
  const char *operation, *argument;
  const char* message;
  int32_t request; /* -1 for a value that all requests share */
  int32_t is_real; /* the value is in `real`, not in `integer` */
  int64_t integer;
  double real;
} attngen_bad_value;

/* Takes what kernels have reported so far, without waiting for any, as every call does before it launches.
 * If there is something and no handler, it returns ATTNGEN_BAD_VALUE. */
ATTNGEN_API attngen_status attngen_check(void);

/* What this thread's last ATTNGEN_BAD_VALUE stood for, by request. Valid until its next one. */
ATTNGEN_API const attngen_bad_value* attngen_last_bad_values(size_t* count);

/* From now on, calls on any thread pass each bad value to `handler` and go on. Null undoes that. */
typedef void (*attngen_bad_value_handler)(const attngen_bad_value* value, void* data);
ATTNGEN_API void attngen_on_bad_value(attngen_bad_value_handler handler, void* data);

#ifdef __cplusplus
}
#endif

#endif /* ATTNGEN_CORE_H_ */
