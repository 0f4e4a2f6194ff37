// The product of two small matrices, kept in registers: the inner loop of attention and matmul.
//
// Operands are first packed into 32-bit words. Where the processor has a bf16 dot product, a word
// is two bf16 values that are neighbours along the summed dimension. Elsewhere it is one float.
#pragma once

#include "simd.h"

typedef uint32_t Word __attribute__((may_alias));

#if defined(PRECISION_BF16) && defined(__AVX512BF16__)

#define PER_WORD 2
#define PRODUCT_NAME SIMD_NAME " with bf16 dot products"

INLINE vec multiply_add(vec sum, vec a, vec b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

INLINE Word make_word(const floatX* x, int64_t stride, bool whole) {
    return x[0].bits | (whole ? (Word)x[stride].bits << 16 : 0);
}

// Lane i of the result is the word of x[0][i] and x[1][i].
INLINE vec words_across(const vec* x) {
    vec_bits low = ((vec_bits)x[0] + 0x8000) >> 16;
    vec_bits high = ((vec_bits)x[1] + 0x8000) & 0xffff0000;
    return (vec)(low | high);
}

// Stores x as the values [i, i + LANES) of a row of words.
INLINE void store_along(Word* row, int i, vec x) {
    __m256bh words = _mm512_cvtneps_pbh(x);
    memcpy(row + i / 2, &words, sizeof words);
}

#else

#define PER_WORD 1
#define PRODUCT_NAME SIMD_NAME

INLINE vec multiply_add(vec sum, vec a, vec b) {
    return sum + a * b;
}

INLINE Word make_word(const floatX* x, int64_t stride, bool whole) {
    (void)stride;
    (void)whole;
    float value = x_to_float(x[0]);
    Word word;
    memcpy(&word, &value, sizeof word);
    return word;
}

INLINE vec words_across(const vec* x) {
    return x[0];
}

INLINE void store_along(Word* row, int i, vec x) {
    store(row + i, x);
}

#endif

// Both packers copy a (rows, cols) matrix whose elements lie row_stride and col_stride apart into
// words with rows `pitch` apart. They add zero rows up to padded_rows.

// For a sum along each row: words join neighbouring columns, of which there is an even number.
INLINE void pack_along(Word* restrict dst, int pitch, const floatX* restrict src,
                       int64_t row_stride, int rows, int padded_rows, int cols) {
    for (int r = 0; r < rows; r++) {
        for (int c = 0; c < cols / PER_WORD; c++) {
            dst[r * pitch + c] = make_word(src + r * row_stride + c * PER_WORD, 1, true);
        }
    }
    memset(dst + rows * pitch, 0, sizeof(Word) * (padded_rows - rows) * pitch);
}

// For a sum down each column: words join neighbouring rows. Columns up to `pitch` become zero.
INLINE void pack_across(Word* restrict dst, int pitch, const floatX* restrict src,
                        int64_t row_stride, int64_t col_stride, int rows, int padded_rows,
                        int cols) {
    for (int r = 0; r < padded_rows; r += PER_WORD) {
        Word* row = dst + r / PER_WORD * pitch;
        int filled = r < rows ? cols : 0;
        for (int c = 0; c < filled; c++) {
            row[c] = make_word(src + r * row_stride + c * col_stride, row_stride, r + 1 < rows);
        }
        if (filled < pitch) {
            memset(row + filled, 0, sizeof(Word) * (pitch - filled));
        }
    }
}

// c[r][j] = keep[j] c[r][j] + sum over k of a[r * a_row + k * a_step] b[k][j].
// The rows are even in number, and the columns fill whole vectors. A NULL `keep` overwrites c.
typedef struct {
    float* c;
    int c_pitch;
    const float* keep;
    const Word* a;
    int a_row, a_step;
    const Word* b;
    int b_pitch;
    int rows, cols, depth;  // depth is in words
} Product;

// 6 x 2 sums and their operands fill 16 registers, and 6 x 4 fill 32.
#if LANES == 16 || defined(__aarch64__)
#define BLOCK_VECS 4
#else
#define BLOCK_VECS 2
#endif
#define BLOCK_ROWS 6

// `rows` and `vecs` are constants in each inlined copy, so the sums stay in registers.
INLINE void product_block(const Product* p, int row, int col, const int rows, const int vecs) {
    vec sum[BLOCK_ROWS][BLOCK_VECS];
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
    const float* keep = p->keep;
    const int64_t pitch = p->c_pitch;
    float* c = p->c + row * pitch + col;
#pragma GCC unroll 24
    for (int i = 0; i < rows * vecs; i++) {
        int j = i % vecs * LANES;
        float* at = c + i / vecs * pitch + j;
        vec value = sum[i / vecs][i % vecs];
        store(at, keep ? value + load(keep + col + j) * load(at) : value);
    }
}

INLINE void product_columns(const Product* p, int col, const int vecs) {
    int row = 0;
    for (; row + BLOCK_ROWS <= p->rows; row += BLOCK_ROWS) {
        product_block(p, row, col, BLOCK_ROWS, vecs);
    }
    if (p->rows - row == 4) {
        product_block(p, row, col, 4, vecs);
    } else if (p->rows - row == 2) {
        product_block(p, row, col, 2, vecs);
    }
}

static __attribute__((noinline, unused)) void tile_product(Product p) {
    int col = 0;
    for (; col + BLOCK_VECS * LANES <= p.cols; col += BLOCK_VECS * LANES) {
        product_columns(&p, col, BLOCK_VECS);
    }
    for (; col + 2 * LANES <= p.cols; col += 2 * LANES) {
        product_columns(&p, col, 2);
    }
    if (col < p.cols) {
        product_columns(&p, col, 1);
    }
}
