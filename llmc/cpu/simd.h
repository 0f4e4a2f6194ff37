// What the CPU kernels share: a workspace for each thread, vectors of floats, and the matmul of two
// small tiles that is the inner loop of both attention and the built-in matmul.
#pragma once

#include <omp.h>
#include <sys/mman.h>

#include "llmc/backend.h"

enum { ALIGNMENT = 256, HUGE_PAGE = 2 << 20 };
enum { SUM_BLOCK = 256 };  // a long fp32 sum loses digits, so sums are split into such blocks

// Asks for huge pages, because attention strides through memory and would miss the TLB on each row.
static inline void* alloc_aligned(int64_t bytes) {
    char* memory = aligned_alloc(ALIGNMENT, round_up(bytes, ALIGNMENT));
    if (!memory) {
        fail("out of memory: could not allocate %ld MiB; lower -b or -t", bytes >> 20);
    }
#ifdef MADV_HUGEPAGE
    const int64_t skipped = -(int64_t)memory & (HUGE_PAGE - 1);
    if (bytes >= skipped + HUGE_PAGE) {
        madvise(memory + skipped, bytes - skipped, MADV_HUGEPAGE);
    }
#endif
    return memory;
}

// Temporary memory with `pitch` bytes for each thread, whose stack may be too small for it.
typedef struct {
    char* memory;
    int64_t pitch;
} Workspace;

static inline Workspace workspace_alloc(int64_t bytes) {
    const int64_t pitch = round_up(bytes, ALIGNMENT);
    return (Workspace){alloc_aligned(omp_get_max_threads() * pitch), pitch};
}

static inline void* thread_workspace(Workspace workspace) {
    return workspace.memory + omp_get_thread_num() * workspace.pitch;
}

// ---------------------------------------------------------------------------------------------
// Vectors, in the vector extension of GCC and Clang. They are as wide as the processor's registers.

#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, REGISTERS = 32 };
#define SIMD_NAME "AVX-512"
#define vec_max _mm512_max_ps
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, REGISTERS = 16 };
#define SIMD_NAME "AVX2"
#define vec_max _mm256_max_ps
#elif defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, REGISTERS = 32 };
#define SIMD_NAME "NEON"
#define vec_max vmaxq_f32
#else
enum { LANES = 4, REGISTERS = 16 };
#define SIMD_NAME "128-bit vectors"
#define vec_max(a, b) blend((a) > (b), a, b)  // as in the instructions, a NaN in b gives NaN
#endif

#define INLINE static inline __attribute__((always_inline))
#define LOG2E 1.44269504088896341F
#define LN2 0.693147180559945309F

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t vec_int __attribute__((vector_size(4 * LANES)));
typedef uint32_t vec_bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t vec_half __attribute__((vector_size(2 * LANES)));

INLINE vec splat(float x) {
    return x - (vec){0};
}

INLINE vec load(const void* src) {
    vec x;
    memcpy(&x, src, sizeof x);
    return x;
}

INLINE void store(void* dst, vec x) {
    memcpy(dst, &x, sizeof x);
}

// The sum of the lanes.
INLINE float vec_sum(vec x) {
    float __attribute__((vector_size(16))) quarters[LANES / 4];
    memcpy(quarters, &x, sizeof x);
    for (int i = 1; i < LANES / 4; i++) {
        quarters[0] += quarters[i];
    }
    return (quarters[0][0] + quarters[0][2]) + (quarters[0][1] + quarters[0][3]);
}

// mask ? a : b, where the mask comes from comparing vectors.
INLINE vec blend(vec_int mask, vec a, vec b) {
    return (vec)((mask & (vec_int)a) | (~mask & (vec_int)b));
}

// 2^x for x <= 127. It is exactly 1 at 0, and 0 for x <= -150. With n = round(x), it is 2^n times a
// minimax polynomial of x - n. Its error is below 2e-7, or about 1e-4 if it is only `for_bf16`.
INLINE vec vec_exp2_for(vec x, const bool for_bf16) {
#ifdef __AVX512DQ__
    const vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
    // Adding 1.5 * 2^23 leaves round(x) in the low bits, and 127 is the bias of a float's exponent.
    const float shift = 0x1.8p23F + 127;
    x = vec_max(splat(-127), x);
    const vec shifted = x + shift;
    const vec f = x - (shifted - shift);
#endif
    vec p;
    if (for_bf16) {
        p = (f * 0.0550089F + 0.242211F) * f + 0.693283F;
    } else {
        p = (f * 0.0013264736F + 0.00967151585F) * f + 0.0555073375F;
        p = (p * f + 0.24022242F) * f + 0.693146978F;
    }
    p = p * f + 1.0F;
#ifdef __AVX512DQ__
    return _mm512_scalef_ps(p, x - f);
#else
    return p * (vec)((vec_bits)shifted << 23);
#endif
}

INLINE vec vec_exp2(vec x) {
    return vec_exp2_for(x, false);
}

// Loads min(count, LANES) elements, and fills the other lanes with 0.
INLINE vec load_x(const floatX* src, int64_t count) {
    floatX padded[LANES];
    if (count < LANES) {
        memset(padded, 0, sizeof padded);
        src = memcpy(padded, src, count * sizeof(floatX));
    }
#ifdef PRECISION_BF16
    vec_half half;
    memcpy(&half, src, sizeof half);
    return (vec)(__builtin_convertvector(half, vec_bits) << 16);
#else
    return load(src);
#endif
}

// Starts to load these elements into the cache. They need not exist.
INLINE void prefetch_x(const floatX* x, int64_t count) {
    for (int64_t at = 0; at < count * (int64_t)sizeof(floatX); at += 64) {
        __builtin_prefetch((const char*)x + at, 0, 2);
    }
}

// Stores min(count, LANES) elements.
INLINE void store_x(floatX* dst, int64_t count, vec x) {
#ifdef PRECISION_BF16
    vec_bits bits = (vec_bits)x;
    vec rounded = (vec)(bits + 0x7fff + ((bits >> 16) & 1));  // as float_to_bf16 rounds
    vec_int is_nan = (bits & 0x7fffffff) > 0x7f800000;
    bits = (vec_bits)blend(is_nan, splat(NAN), rounded);
    vec_half value = __builtin_convertvector(bits >> 16, vec_half);
#else
    vec value = x;
#endif
    if (count >= LANES) {
        memcpy(dst, &value, sizeof value);
    } else {
        memcpy(dst, &value, count * sizeof(floatX));
    }
}

// ---------------------------------------------------------------------------------------------
// Packing
//
// The operands of a matmul are first packed into 32-bit words. If the processor has a bf16 dot
// product, a word is a pair of bf16 values that are adjacent in the summed dimension. Otherwise a
// word is one float, and every "pair" below is a single value.

typedef uint32_t Word __attribute__((may_alias));

#if defined(PRECISION_BF16) && defined(__AVX512BF16__)
#define PER_WORD 2
#define KERNEL_NAME SIMD_NAME " with bf16 dot products"

INLINE vec multiply_add(vec sum, vec a, vec b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

INLINE Word make_word(const floatX* x, int64_t stride, bool has_second) {
    return x[0].bits | (has_second ? (Word)x[stride].bits << 16 : 0);
}

INLINE Word load_word(const floatX* x) {
    Word word;
    memcpy(&word, x, sizeof word);
    return word;
}

// Lane i of the result is the word of x[0][i] and x[1][i].
INLINE vec make_row_pairs(const vec* x) {
    vec_bits low = ((vec_bits)x[0] + 0x8000) >> 16;
    vec_bits high = ((vec_bits)x[1] + 0x8000) & 0xffff0000;
    return (vec)(low | high);
}

// Stores x as the values [i, i + LANES) of a row of words.
INLINE void store_col_pairs(Word* row, int i, vec x) {
    __m256bh words = _mm512_cvtneps_pbh(x);
    memcpy(row + i / 2, &words, sizeof words);
}

#else
#define PER_WORD 1
#define KERNEL_NAME SIMD_NAME
#define multiply_add(sum, a, b) ((sum) + (a) * (b))
#define make_row_pairs(x) (x)[0]
#define load_word(x) make_word(x, 1, true)
#define store_col_pairs(row, i, x) store((row) + (i), x)

INLINE Word make_word(const floatX* x, int64_t stride, bool has_second) {
    (void)stride, (void)has_second;
    const float value = x_to_float(x[0]);
    return *(const Word*)&value;
}
#endif

// Both functions copy a (rows, cols) matrix with the given strides into rows of `pitch` words, and
// add rows of zeros up to padded_rows. This one is for a sum along each row, and `cols` is even.
INLINE void pack_col_pairs(Word* restrict dst, int pitch, const floatX* restrict src,
                           int64_t row_stride, int rows, int padded_rows, int cols) {
    for (int r = 0; r < rows; r++) {
        for (int c = 0; c < cols / PER_WORD; c++) {
            dst[r * pitch + c] = load_word(src + r * row_stride + c * PER_WORD);
        }
    }
    memset(dst + rows * pitch, 0, sizeof(Word) * (padded_rows - rows) * pitch);
}

// This one is for a sum down each column. The columns from `cols` to `pitch` become zero.
INLINE void pack_row_pairs(Word* restrict dst, int pitch, const floatX* restrict src,
                           int64_t row_stride, int64_t col_stride, int rows, int padded_rows,
                           int cols) {
    for (int r = 0; r < padded_rows; r += PER_WORD) {
        Word* row = dst + r / PER_WORD * pitch;
        int filled = r < rows ? cols : 0;
        for (int c = 0; c < filled; c++) {
            const floatX* x = src + r * row_stride + c * col_stride;
            const bool is_pair = r + 1 < rows;
            row[c] = is_pair && row_stride == 1 ? load_word(x) : make_word(x, row_stride, is_pair);
        }
        if (filled < pitch) {
            memset(row + filled, 0, sizeof(Word) * (pitch - filled));
        }
    }
}

// ---------------------------------------------------------------------------------------------
// The matmul of two packed tiles, organized as in GotoBLAS and BLIS

// c[r][j] = beta[j] c[r][j] + sum over k of a[r * a_row + k * a_step] b[k][j].
// `rows` is even, and `cols` is a multiple of LANES. beta = NULL overwrites c, and ONES adds to it.
typedef struct {
    float* c;
    int c_pitch;
    const float* beta;
    const Word* a;
    int a_row, a_step;
    const Word* b;
    int b_pitch;
    int rows, cols, depth;  // depth is in words
} TileGemm;

static const float ONES[MAX_HEAD_SIZE]
    __attribute__((aligned(64))) = {[0 ... MAX_HEAD_SIZE - 1] = 1};

// The micro-kernel computes MR rows of NR_VECS vectors. With their operands, 6 x 2 accumulators
// fill 16 registers, and 6 x 4 fill 32.
enum { MR = 6, NR_VECS = REGISTERS / 8 };

// `rows` and `vecs` are constants in each inlined copy, so the accumulators stay in registers.
INLINE void micro_kernel(const TileGemm* p, int row, int col, const int rows, const int vecs) {
    vec sum[MR][NR_VECS];
#pragma GCC unroll 24
    for (int i = 0; i < rows * vecs; i++) {
        sum[i / vecs][i % vecs] = splat(0);
    }
    const int64_t a_row = p->a_row;
    const Word* a = p->a + row * a_row;
    const Word* b = p->b + col;
    for (int k = p->depth; k > 0; k--, a += p->a_step, b += p->b_pitch) {
#pragma GCC unroll 6
        for (int r = 0; r < rows; r++) {
            vec word = (vec)((vec_bits){0} + a[r * a_row]);
#pragma GCC unroll 4
            for (int v = 0; v < vecs; v++) {
                sum[r][v] = multiply_add(sum[r][v], word, load(b + v * LANES));
            }
        }
    }
    const float* beta = p->beta;
    const int64_t pitch = p->c_pitch;
    float* c = p->c + row * pitch + col;
#pragma GCC unroll 24
    for (int i = 0; i < rows * vecs; i++) {
        int j = i % vecs * LANES;
        float* at = c + i / vecs * pitch + j;
        vec value = sum[i / vecs][i % vecs];
        if (beta == ONES) {
            value += load(at);
        } else if (beta) {
            value += load(beta + col + j) * load(at);
        }
        store(at, value);
    }
}

// Computes all rows of one panel of columns.
INLINE void micro_kernels(const TileGemm* p, int col, const int vecs) {
    int row = 0;
    for (; row + MR <= p->rows; row += MR) {
        micro_kernel(p, row, col, MR, vecs);
    }
    if (p->rows - row == 4) {
        micro_kernel(p, row, col, 4, vecs);
    } else if (p->rows - row == 2) {
        micro_kernel(p, row, col, 2, vecs);
    }
}

static __attribute__((noinline, unused)) void macro_kernel(TileGemm p) {
    int col = 0;
    for (; col + NR_VECS * LANES <= p.cols; col += NR_VECS * LANES) {
        micro_kernels(&p, col, NR_VECS);
    }
    for (; col + 2 * LANES <= p.cols; col += 2 * LANES) {
        micro_kernels(&p, col, 2);
    }
    if (col < p.cols) {
        micro_kernels(&p, col, 1);
    }
}
