// The linear layer as three matrix products: by oneDNN where it serves, else by the tile product.
#include "cpu.h"
#include "tile.h"

enum {
    ROWS = 96,    // a thread computes ROWS x COLS of the result at a time,
    COLS = 256,   // in strips of STRIP columns,
    STRIP = 64,   //
    DEPTH = 128,  // packing this much of the sum at a time
    TOKEN_BLOCK = 16 * SUM_BLOCK,
};

typedef struct {
    Word a[ROWS * DEPTH], b[DEPTH * STRIP];
    float c[ROWS * COLS];
    float ones[STRIP];
} Scratch;

// Computes the rows [row, row + ROWS) and columns [col, col + COLS) of the result.
static void gemm_tile(const Gemm* g, void* c, const floatX* a, const floatX* b, const floatX* bias,
                      int64_t row, int64_t col) {
    Scratch* w = thread_scratch();
    int rows = (int)min64(ROWS, g->rows - row);
    int cols = (int)min64(COLS, g->cols - col);
    int even_rows = (rows + 1) & ~1;
    for (int j = 0; j < STRIP; j++) {
        w->ones[j] = 1;
    }
    for (int64_t k = 0; k < g->depth; k += DEPTH) {
        int depth = (int)min64(DEPTH, g->depth - k);
        int words = (int)ceil_div(depth, PER_WORD);
        Product p = {NULL, COLS,  k ? w->ones : NULL, w->a, words, 1,
                     w->b, STRIP, even_rows,          0,    words};
        if (g->a_transposed) {
            pack_across(w->a, ROWS, a + k * g->rows + row, g->rows, 1, depth, depth, rows);
            p.a_row = 1;
            p.a_step = ROWS;
        } else {
            pack_along(w->a, words, a + row * g->depth + k, g->depth, rows, even_rows, depth);
        }
        for (int j = 0; j < cols; j += STRIP) {
            int width = (int)min64(STRIP, cols - j);
            if (g->b_transposed) {
                const floatX* strip = b + (col + j) * g->depth + k;
                pack_across(w->b, STRIP, strip, 1, g->depth, depth, depth, width);
            } else {
                pack_across(w->b, STRIP, b + k * g->cols + col + j, g->cols, 1, depth, depth,
                            width);
            }
            p.c = w->c + j;
            p.cols = (int)round_up(width, LANES);
            tile_product(p);
        }
    }
    for (int r = 0; r < rows; r++) {
        const float* sum = w->c + r * COLS;
        int64_t at = (row + r) * g->cols + col;
        if (g->c_is_float) {
            float* out = (float*)c + at;
            for (int j = 0; j < cols; j++) {
                out[j] = sum[j] + (g->add ? out[j] : 0);
            }
            continue;
        }
        floatX* out = (floatX*)c + at;
        for (int j = 0; j < cols; j += LANES) {
            vec value = load(sum + j);
            value += bias ? load_x(bias + col + j, cols - j) : splat(0);
            value += g->add ? load_x(out + j, cols - j) : splat(0);
            store_x(out + j, cols - j, value);
        }
    }
}

static void gemm(Gemm g, void* c, const floatX* a, const floatX* b, const floatX* bias) {
    g.has_bias = bias != NULL;
    if (onednn_gemm(&g, c, a, b, bias)) {
        return;
    }
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int64_t col = 0; col < g.cols; col += COLS) {
        for (int64_t row = 0; row < g.rows; row += ROWS) {
            gemm_tile(&g, c, a, b, bias, row, col);
        }
    }
}

void matmul_forward(floatX* out, const floatX* x, const floatX* weight, const floatX* bias,
                    int64_t n, int64_t rows, int64_t cols) {
    gemm((Gemm){n, rows, cols, .b_transposed = true}, out, x, weight, bias);
}

// dbias += the sum of each column. A thread takes a strip of columns down all the tokens.
static void bias_backward(float* dbias, const floatX* dout, int64_t n, int64_t width) {
#pragma omp parallel for
    for (int64_t col = 0; col < width; col += STRIP) {
        int64_t cols = min64(STRIP, width - col);
        double total[STRIP] = {0};
        for (int64_t i = 0; i < n; i++) {
            for (int64_t j = 0; j < cols; j++) {
                total[j] += x_to_float(dout[i * width + col + j]);
            }
        }
        for (int64_t j = 0; j < cols; j++) {
            dbias[col + j] += (float)total[j];
        }
    }
}

void matmul_backward(floatX* dx, bool add_to_dx, float* dweight, float* dbias, const floatX* dout,
                     const floatX* x, const floatX* weight, int64_t n, int64_t rows, int64_t cols) {
    gemm((Gemm){n, cols, rows, .add = add_to_dx}, dx, dout, weight, NULL);
    for (int64_t at = 0; at < n; at += TOKEN_BLOCK) {
        int64_t tokens = min64(TOKEN_BLOCK, n - at);
        Gemm block = {rows, cols, tokens, .a_transposed = true, .add = true, .c_is_float = true};
        gemm(block, dweight, dout + at * rows, x + at * cols, NULL);
        if (dbias) {
            bias_backward(dbias, dout + at * rows, tokens, rows);
        }
    }
}
