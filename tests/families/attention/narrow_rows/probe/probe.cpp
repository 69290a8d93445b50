// Runs decode's products with quantised rows on a model of a warp.
#include <string_view>

#include "attention/decode/narrow_rows.cuh"

using namespace attngen;
using namespace attngen::decode;

namespace {

constexpr int kBands = 2, kRows = 16 * kBands, kKeys = 16;

struct Call {
  const uint16_t* queries;  // [kRows, channels]
  const uint32_t* weights;  // [kRows, kKeys / 2]
  const uint8_t *codes, *block_scales;
  float *scores, *output;
  bool is_e5m2;
};

// Odd rows' block scales begin in the middle of a word.
int lead_of(int key) { return key % 2 * 2; }

template <Dtype kDtype, KvDtype kFormat, int kChannels>
void multiply(const Call& call) {
  using Rows = NarrowRows<kFormat, kChannels>;
  using Order = ChannelOrder<kFormat>;
  using Operand = NarrowOperand<kDtype, kFormat, kChannels>;
  using Queries = SwizzledTile<kRows, kChannels>;
  constexpr int kChunks = kChannels / Order::kPerChunk, kBlocks = kChannels / kFp4BlockChannels;
  constexpr uint32_t kRowsAt = sizeof(Queries) + alignof(Rows);
  std::memset(model::shared, 0xff, sizeof model::shared);
  for (int i = 0; i < kRows * kChannels / 8; ++i)
    std::memcpy(model::shared + Queries::offset(i / (kChannels / 8), i % (kChannels / 8)),
                call.queries + 8 * i, 16);
  for (int i = 0; i < kKeys * kChunks; ++i)
    std::memcpy(model::shared + kRowsAt + Rows::Codes::offset(i / kChunks, i % kChunks), call.codes + 16 * i,
                16);
  for (int key = 0; key < kKeys && Rows::kHasScales; ++key)
    std::memcpy(model::shared + kRowsAt + Rows::scales_offset(key) + lead_of(key),
                call.block_scales + key * kBlocks, kBlocks);

  model::run_warp([&] {
    const int lane = model::lane;
    for (int row = 0; row < kRows; row += 4)
      match_channel_order<kFormat, 4>(reinterpret_cast<Queries&>(model::shared), row);
    __syncwarp();
    float scores[kBands][8] = {}, output[kBands][kChannels / 2] = {};
    uint32_t weights[kBands][1][4];
    for (int i = 0; i < 4 * kBands; ++i)
      weights[i / 4][0][i % 4] =
          call.weights[(i / 4 * 16 + fragment::row(lane, i % 2)) * 8 + i % 4 / 2 * 4 + lane % 4];
    const Operand rows(kRowsAt, call.is_e5m2 ? E5m2::widening(kDtype) : E4m3::widening(kDtype),
                       lead_of(lane));
    rows.mma_ABt(scores, warp::Operand<Queries>{0});
    rows.mma_AB(output, weights);
    for (int i = 0; i < 2 * kBands; ++i) {
      const int row = fragment::row(lane, i);
      for (int slot = 0; slot < kChannels / 4; ++slot) {
        const int column = fragment::column(lane, slot), element = fragment::element(i % 2, slot);
        if (column < kKeys) call.scores[row * kKeys + column] = scores[i / 2][element] * Operand::kFactor;
        call.output[row * kChannels + Order::channel(column)] = output[i / 2][element] * Operand::kFactor;
      }
    }
  });
}

template <Dtype kDtype, KvDtype kFormat>
void multiply(int channels, const Call& call) {
  if (channels == 32) multiply<kDtype, kFormat, 32>(call);
  if (channels == 64) multiply<kDtype, kFormat, 64>(call);
  if (channels == 128) multiply<kDtype, kFormat, 128>(call);
  if (channels == 256) multiply<kDtype, kFormat, 256>(call);
}

template <Dtype kDtype>
void multiply(std::string_view format, int channels, const Call& call) {
  if (format == "int8") return multiply<kDtype, KvDtype::int8>(channels, call);
  if (format == "nvfp4") return multiply<kDtype, KvDtype::nvfp4>(channels, call);
  multiply<kDtype, KvDtype::fp8>(channels, call);
}

}  // namespace

// Returns whether ldmatrix met a bank conflict.
extern "C" bool multiply(bool is_fp16, const char* format, int channels, const uint16_t* queries,
                         const uint32_t* weights, const uint8_t* codes, const uint8_t* block_scales,
                         float* scores, float* output) {
  const Call call{queries, weights, codes, block_scales, scores, output, std::string_view(format) == "e5m2"};
  model::has_bank_conflict = false;
  is_fp16 ? multiply<Dtype::fp16>(format, channels, call) : multiply<Dtype::bf16>(format, channels, call);
  return model::has_bank_conflict;
}
