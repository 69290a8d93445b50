/* Causal attention from C, for a prompt and for a generation step, checked against plain loops.
 *
 *   attend             runs on the first GPU
 *   attend --plan 90   only shows the kernels for a card of that SM, and needs no GPU */
#include <attngen.h>
#include <cuda_runtime_api.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH = 2, KEYS = 300, HEADS = 8, KV_HEADS = 2, DIM = 128 };

typedef uint16_t bf16;

static void require(int ok, const char* message) {
  if (ok) return;
  fprintf(stderr, "%s\n", message);
  exit(EXIT_FAILURE);
}

static void check(attngen_status status) {
  if (status != ATTNGEN_OK) require(0, attngen_last_error());
}

static void check_cuda(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }

/* A dense [BATCH, tokens, heads, DIM] view, with no memory yet. */
static attngen_tensor view(int tokens, int heads) {
  return (attngen_tensor){.dtype = ATTNGEN_BF16,
                          .ndim = 4,
                          .shape = {BATCH, tokens, heads, DIM},
                          .strides = {tokens * heads * DIM, heads * DIM, DIM, 1}};
}

static attngen_attention_params describe(int queries) {
  return (attngen_attention_params){.size = sizeof(attngen_attention_params),
                                    .q = view(queries, HEADS),
                                    .k = view(KEYS, KV_HEADS),
                                    .v = view(KEYS, KV_HEADS),
                                    .out = view(queries, HEADS),
                                    .causal = 1};
}

/* Prints the call's kernels, and returns the size of its workspace. */
static size_t show_plan(const attngen_attention_params* params, const attngen_call* call) {
  attngen_plan plan = {.size = sizeof plan};
  check(attngen_attention_plan(params, call, &plan));
  printf("%d queries, %zu bytes of workspace:", (int)params->q.shape[1], plan.workspace_bytes);
  for (int i = 0; i < plan.kernel_count; ++i) printf(" %s", plan.kernels[i]);
  printf("\n");
  return plan.workspace_bytes;
}

static size_t bytes_of(const attngen_tensor* tensor) { return BATCH * tensor->strides[0] * sizeof(bf16); }

static double widen(bf16 value) {
  const uint32_t bits = (uint32_t)value << 16;
  float wide;
  memcpy(&wide, &bits, sizeof wide);
  return wide;
}

/* Gives the view device memory with values in [-2, 2], and returns a copy of those. */
static bf16* fill(attngen_tensor* tensor, cudaStream_t stream) {
  const size_t bytes = bytes_of(tensor);
  bf16* values = malloc(bytes);
  require(values != NULL, "out of memory");
  for (size_t i = 0; i < bytes / sizeof(bf16); ++i) {
    const float value = 4 * ((float)rand() / (float)RAND_MAX) - 2;
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    values[i] = (bf16)(bits >> 16);
  }
  check_cuda(cudaMalloc(&tensor->data, bytes));
  check_cuda(cudaMemcpyAsync(tensor->data, values, bytes, cudaMemcpyHostToDevice, stream));
  return values;
}

/* Whether `out` is right for one query and head. k and v point to the first of `keys` visible keys. */
static int row_is_right(const bf16* q, const bf16* k, const bf16* v, int keys, const bf16* out) {
  double total = 0, sums[DIM] = {0}, magnitudes[DIM] = {0};
  for (int j = 0; j < keys; ++j, k += KV_HEADS * DIM, v += KV_HEADS * DIM) {
    double score = 0;
    for (int d = 0; d < DIM; ++d) score += widen(q[d]) * widen(k[d]);
    const double weight = exp(score / sqrt(DIM));
    total += weight;
    for (int d = 0; d < DIM; ++d) {
      sums[d] += weight * widen(v[d]);
      magnitudes[d] += weight * fabs(widen(v[d]));
    }
  }
  /* The weights and the output are each rounded to bfloat16, by at most one part in 256. */
  for (int d = 0; d < DIM; ++d) {
    if (!(fabs(widen(out[d]) - sums[d] / total) <= 2.0 / 256 * magnitudes[d] / total)) return 0;
  }
  return 1;
}

static int count_wrong_rows(int queries, const bf16* q, const bf16* k, const bf16* v, const bf16* out) {
  int wrong = 0;
  for (int row = 0; row < BATCH * queries * HEADS; ++row) {
    const int head = row % HEADS, query = row / HEADS % queries, sequence = row / HEADS / queries;
    const int first_key = (sequence * KEYS * KV_HEADS + head / (HEADS / KV_HEADS)) * DIM;
    const int visible = KEYS - queries + query + 1;
    wrong += !row_is_right(q + row * DIM, k + first_key, v + first_key, visible, out + row * DIM);
  }
  return wrong;
}

static void attend(int queries, cudaStream_t stream) {
  attngen_attention_params params = describe(queries);
  bf16* q = fill(&params.q, stream);
  bf16* k = fill(&params.k, stream);
  bf16* v = fill(&params.v, stream);
  bf16* out = fill(&params.out, stream);

  attngen_call call = {.size = sizeof call, .stream = stream, .device = 0};
  call.workspace_bytes = show_plan(&params, &call);
  if (call.workspace_bytes) check_cuda(cudaMalloc(&call.workspace, call.workspace_bytes));
  check(attngen_attention(&params, &call));
  check_cuda(cudaMemcpyAsync(out, params.out.data, bytes_of(&params.out), cudaMemcpyDeviceToHost, stream));
  check_cuda(cudaStreamSynchronize(stream));

  require(count_wrong_rows(queries, q, k, v, out) == 0, "The result is wrong.");
  printf("All %d rows are right.\n", BATCH * queries * HEADS);

  void* on_device[] = {params.q.data, params.k.data, params.v.data, params.out.data, call.workspace};
  for (size_t i = 0; i < sizeof on_device / sizeof *on_device; ++i) check_cuda(cudaFree(on_device[i]));
  free(q);
  free(k);
  free(v);
  free(out);
}

/* The second sequence claims more keys than it has. */
static void make_a_mistake(cudaStream_t stream) {
  attngen_attention_params params = describe(1);
  attngen_tensor* tensors[] = {&params.q, &params.k, &params.v, &params.out};
  for (int i = 0; i < 4; ++i) free(fill(tensors[i], stream));
  const int32_t lengths[BATCH] = {KEYS, KEYS + 1};
  params.kv_lens = (attngen_tensor){.dtype = ATTNGEN_INT32, .ndim = 1, .shape = {BATCH}, .strides = {1}};
  check_cuda(cudaMalloc(&params.kv_lens.data, sizeof lengths));
  check_cuda(cudaMemcpyAsync(params.kv_lens.data, lengths, sizeof lengths, cudaMemcpyHostToDevice, stream));

  attngen_call call = {.size = sizeof call, .stream = stream, .device = 0};
  call.workspace_bytes = show_plan(&params, &call);
  check_cuda(cudaMalloc(&call.workspace, call.workspace_bytes));
  check(attngen_attention(&params, &call));
  check_cuda(cudaStreamSynchronize(stream));
  require(attngen_check() == ATTNGEN_BAD_VALUE, "The mistake went unseen.");
  printf("Reported: %s.\n", attngen_last_error());
}

int main(int argc, char** argv) {
  if (argc > 1) {
    require(argc == 3 && strcmp(argv[1], "--plan") == 0 && atoi(argv[2]) > 0, "Usage: attend [--plan SM]");
    const attngen_call call = {.size = sizeof call, .sm = atoi(argv[2])};
    const attngen_attention_params prompt = describe(KEYS), step = describe(1);
    show_plan(&prompt, &call);
    show_plan(&step, &call);
    return 0;
  }
  /* The library follows the stream's context, so it outlives a reset. */
  for (int round = 0; round < 2; ++round) {
    cudaStream_t stream;
    check_cuda(cudaStreamCreate(&stream));
    attend(KEYS, stream);
    make_a_mistake(stream);
    attend(1, stream);
    check_cuda(cudaDeviceReset());
  }
  return 0;
}
