// The linear layer, which is one matmul (GEMM) forward and two backward. They use oneDNN 2.x or 3.x
// if it has a fast kernel for this processor, and otherwise the built-in matmul.
#include "simd.h"

// c (rows, cols) = a (rows, depth) b (depth, cols) + bias. Each operand is a dense row-major
// matrix or the transpose of one.
typedef struct {
    int64_t rows, cols, depth;
    bool a_transposed, b_transposed;
    bool has_bias;
    bool add;  // c is a sum in floats, and gets +=; otherwise it is floatX
} Gemm;

// ---------------------------------------------------------------------------------------------
// oneDNN

#ifdef HAVE_ONEDNN
#include <dnnl.h>

enum { A, B, C, BIAS, OPERANDS };

typedef struct {
    Gemm gemm;
    dnnl_primitive_t primitive;  // NULL if oneDNN has no fast kernel
    dnnl_memory_t operands[OPERANDS];
} Kernel;

static dnnl_engine_t engine;
static dnnl_stream_t stream;
static Kernel* kernels;
static int kernel_count;

#define CHECK(call) check(call, #call, __LINE__)
static void check(dnnl_status_t status, const char* call, int line) {
    if (status != dnnl_success) {
        fail("oneDNN returned status %d from %s (%s:%d); `make ONEDNN=0` builds without it",
             (int)status, call, __FILE__, line);
    }
}

// A descriptor is a struct in version 2, and a handle in version 3. `pd` is a primitive descriptor.
#if DNNL_VERSION_MAJOR >= 3
#define DESC(desc) (desc)
#define init_desc dnnl_memory_desc_create_with_strides
#define free_desc dnnl_memory_desc_destroy
#define append_sum(ops) dnnl_post_ops_append_sum(ops, 1, 0, dnnl_data_type_undef)
#define create_pd(pd, a, b, bias, c, attr) \
    dnnl_matmul_primitive_desc_create(pd, engine, a, b, bias, c, attr)
#else
#define DESC(desc) (&(desc))
#define init_desc dnnl_memory_desc_init_by_strides
#define free_desc(desc) (void)(desc)
#define append_sum(ops) dnnl_post_ops_append_sum(ops, 1)
static dnnl_status_t create_pd(dnnl_primitive_desc_t* pd, const dnnl_memory_desc_t* a,
                               const dnnl_memory_desc_t* b, const dnnl_memory_desc_t* bias,
                               const dnnl_memory_desc_t* c, dnnl_primitive_attr_t attr) {
    dnnl_matmul_desc_t matmul;
    dnnl_status_t status = dnnl_matmul_desc_init(&matmul, a, b, bias, c);
    return status ? status : dnnl_primitive_desc_create(pd, &matmul, attr, engine, NULL);
}
#endif

static dnnl_memory_desc_t matrix(int64_t rows, int64_t cols, bool transposed, bool is_float) {
    dnnl_dims_t dims = {rows, cols};
    dnnl_dims_t strides = {transposed ? 1 : cols, transposed ? rows : 1};
    dnnl_data_type_t type = X_IS_BF16 && !is_float ? dnnl_bf16 : dnnl_f32;
    dnnl_memory_desc_t desc;
    CHECK(init_desc(&desc, 2, dims, type, strides));
    return desc;
}

// In bf16 with AVX-512 but no AMX, oneDNN is slower than the built-in matmul on Zen 5, and about as
// fast on Zen 4. Without bf16 instructions it emulates them, at half the speed.
static bool is_slower_than_ours(void) {
#ifdef __x86_64__
    const dnnl_cpu_isa_t isa = dnnl_get_effective_cpu_isa();
    const bool emulates = isa == dnnl_cpu_isa_avx512_core || isa == dnnl_cpu_isa_avx512_core_vnni;
    const bool lacks_amx = isa == dnnl_cpu_isa_avx512_core_bf16 && PER_WORD == 2;
    return (emulates || lacks_amx) && X_IS_BF16;
#else
    return false;
#endif
}

static Kernel make_kernel(const Gemm* g) {
    Kernel kernel = {.gemm = *g};
    dnnl_memory_desc_t desc[OPERANDS] = {
        [A] = matrix(g->rows, g->depth, g->a_transposed, false),
        [B] = matrix(g->depth, g->cols, g->b_transposed, false),
        [C] = matrix(g->rows, g->cols, false, g->add),
        [BIAS] = matrix(1, g->cols, false, false),
    };
    dnnl_primitive_attr_t attr;
    dnnl_post_ops_t ops;
    CHECK(dnnl_primitive_attr_create(&attr));
    CHECK(dnnl_post_ops_create(&ops));
    if (g->add) {
        CHECK(append_sum(ops));
    }
    CHECK(dnnl_primitive_attr_set_post_ops(attr, ops));

    dnnl_primitive_desc_t pd;
    if (create_pd(&pd, DESC(desc[A]), DESC(desc[B]), g->has_bias ? DESC(desc[BIAS]) : NULL,
                  DESC(desc[C]), attr) == dnnl_success) {
        const char* name;
        CHECK(dnnl_primitive_desc_query(pd, dnnl_query_impl_info_str, 0, (void*)&name));
        if (strncmp(name, "ref", 3) != 0 && !is_slower_than_ours()) {  // "ref" is very slow
            CHECK(dnnl_primitive_create(&kernel.primitive, pd));
        }
        dnnl_primitive_desc_destroy(pd);
    }
    for (int i = 0; i < OPERANDS; i++) {
        CHECK(dnnl_memory_create(&kernel.operands[i], DESC(desc[i]), engine, DNNL_MEMORY_NONE));
        free_desc(desc[i]);
    }
    dnnl_post_ops_destroy(ops);
    dnnl_primitive_attr_destroy(attr);
    return kernel;
}

// A kernel is made once for each shape, and is cached until the process exits.
static const Kernel* find_kernel(const Gemm* g) {
    for (const Kernel* k = kernels; k && k < kernels + kernel_count; k++) {
        const Gemm* h = &k->gemm;
        if (g->rows == h->rows && g->cols == h->cols && g->depth == h->depth &&
            g->a_transposed == h->a_transposed && g->b_transposed == h->b_transposed &&
            g->has_bias == h->has_bias && g->add == h->add) {
            return k;
        }
    }
    kernels = HOST_RESIZE(kernels, Kernel, kernel_count + 1);
    kernels[kernel_count] = make_kernel(g);
    return &kernels[kernel_count++];
}

static const char* onednn_start(void) {
    CHECK(dnnl_engine_create(&engine, dnnl_cpu, 0));
    CHECK(dnnl_stream_create(&stream, engine, dnnl_stream_default_flags));
    bool is_fast = find_kernel(&(Gemm){64, 64, 64, .b_transposed = true})->primitive;
    const dnnl_version_t* v = dnnl_version();
    return text_format(
        is_fast ? "oneDNN %d.%d" : "built-in matmul (preferred to oneDNN %d.%d on this processor)",
        v->major, v->minor);
}

// Returns false, and does nothing, if oneDNN has no fast kernel.
static bool onednn_gemm(const Gemm* gemm, void* c, const floatX* a, const floatX* b,
                        const floatX* bias) {
    const Kernel* kernel = find_kernel(gemm);
    if (!kernel->primitive) {
        return false;
    }
    static const int arg_ids[OPERANDS] = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST,
                                          DNNL_ARG_BIAS};
    void* data[OPERANDS] = {(void*)a, (void*)b, c, (void*)bias};
    dnnl_exec_arg_t args[OPERANDS];
    int count = bias ? OPERANDS : BIAS;
    for (int i = 0; i < count; i++) {
        CHECK(dnnl_memory_set_data_handle(kernel->operands[i], data[i]));
        args[i] = (dnnl_exec_arg_t){arg_ids[i], kernel->operands[i]};
    }
    CHECK(dnnl_primitive_execute(kernel->primitive, stream, count, args));
    CHECK(dnnl_stream_wait(stream));
    return true;
}

#else
#define onednn_start() "built-in matmul (oneDNN was not found at build time)"
#define onednn_gemm(gemm, c, a, b, bias) false
#endif

// ---------------------------------------------------------------------------------------------
// The built-in matmul

// A thread computes a tile of c, of up to MC x NC. It packs KC terms of the sum at a time, and b in
// panels of PANEL columns, so that they stay in the cache.
enum { MC = 516, NC = 256, KC = 128 * PER_WORD, PANEL = 64 };

typedef struct {
    Word a[MC * KC / PER_WORD], b[KC / PER_WORD * PANEL];
    float c[MC * NC];
} GemmWorkspace;

static Workspace workspace;

// Computes the rows [row, row + height) and columns [col, col + NC) of the result.
static void gemm_tile(const Gemm* g, void* c, const floatX* a, const floatX* b, const floatX* bias,
                      int64_t row, int64_t col, int height) {
    GemmWorkspace* w = thread_workspace(workspace);
    int rows = (int)min64(height, g->rows - row);
    int cols = (int)min64(NC, g->cols - col);
    int even_rows = (int)round_up(rows, 2);
    for (int64_t k = 0; k < g->depth; k += KC) {
        int depth = (int)min64(KC, g->depth - k);
        int words = (int)ceil_div(depth, PER_WORD);
        TileGemm p = {NULL, NC, k ? ONES : NULL, w->a, words, 1, w->b, PANEL, even_rows, 0, words};
        if (g->a_transposed) {
            pack_row_pairs(w->a, height, a + k * g->rows + row, g->rows, 1, depth, depth, rows);
            p.a_row = 1;
            p.a_step = height;
        } else {
            pack_col_pairs(w->a, words, a + row * g->depth + k, g->depth, rows, even_rows, depth);
        }
        for (int j = 0; j < cols; j += PANEL) {
            int width = (int)min64(PANEL, cols - j);
            if (g->b_transposed) {
                const floatX* panel = b + (col + j) * g->depth + k;
                pack_row_pairs(w->b, PANEL, panel, 1, g->depth, depth, depth, width);
            } else {
                const floatX* panel = b + k * g->cols + col + j;
                pack_row_pairs(w->b, PANEL, panel, g->cols, 1, depth, depth, width);
            }
            p.c = w->c + j;
            p.cols = (int)round_up(width, LANES);
            macro_kernel(p);
        }
    }
    for (int r = 0; r < rows; r++) {
        const float* sum = w->c + r * NC;
        int64_t at = (row + r) * g->cols + col;
        if (g->add) {
            float* out = (float*)c + at;
            for (int j = 0; j < cols; j++) {
                out[j] += sum[j];
            }
            continue;
        }
        floatX* out = (floatX*)c + at;
        for (int j = 0; j < cols; j += LANES) {
            vec value = load(sum + j);
            value += bias ? load_x(bias + col + j, cols - j) : splat(0);
            store_x(out + j, cols - j, value);
        }
    }
}

// ---------------------------------------------------------------------------------------------
// The linear layer

const char* matmul_start(void) {
    workspace = workspace_alloc(sizeof(GemmWorkspace));
    return onednn_start();
}

void matmul_finish(void) {
    free(workspace.memory);
}

static void gemm(Gemm g, void* c, const floatX* a, const floatX* b, const floatX* bias) {
    g.has_bias = bias != NULL;
    if (onednn_gemm(&g, c, a, b, bias)) {
        return;
    }
    // A tall tile packs b less often, but each thread should get a few. The sums stay the same.
    const int64_t wanted = ceil_div(3L * omp_get_max_threads(), ceil_div(g.cols, NC));
    const int64_t tiles = max64(wanted, ceil_div(g.rows, MC));
    const int height = (int)round_up(max64(48, ceil_div(g.rows, tiles)), MR);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int64_t col = 0; col < g.cols; col += NC) {
        for (int64_t row = 0; row < g.rows; row += height) {
            gemm_tile(&g, c, a, b, bias, row, col, height);
        }
    }
}

// One token uses each weight once, so packing would only double the traffic that limits it.
static void matrix_times_vector(floatX* out, const floatX* x, const floatX* weight,
                                const floatX* bias, int64_t rows, int64_t cols) {
    enum { ROWS = 4 };  // at a time, to have independent sums
#pragma omp parallel for
    for (int64_t row = 0; row < rows; row += ROWS) {
        const floatX* w = weight + row * cols;
        vec sums[ROWS] = {0};
        for (int64_t c = 0; c < cols; c += LANES) {
            prefetch_x(w + ROWS * (cols + c), ROWS * LANES);
            const vec input = load_x(x + c, cols - c);
            for (int r = 0; r < ROWS; r++) {
                sums[r] += input * load_x(w + r * cols + c, cols - c);
            }
        }
        for (int r = 0; r < ROWS; r++) {
            out[row + r] = float_to_x(vec_sum(sums[r]) + (bias ? x_to_float(bias[row + r]) : 0));
        }
    }
}

void matmul_forward(floatX* out, const floatX* x, const floatX* weight, const floatX* bias,
                    int64_t n, int64_t rows, int64_t cols) {
    if (n == 1) {
        matrix_times_vector(out, x, weight, bias, rows, cols);
    } else {
        gemm((Gemm){n, rows, cols, .b_transposed = true}, out, x, weight, bias);
    }
}

// dbias += the sum of each column. A thread sums one panel of columns over all tokens.
static void bias_backward(float* dbias, const floatX* dout, int64_t n, int64_t width) {
#pragma omp parallel for
    for (int64_t col = 0; col < width; col += PANEL) {
        int64_t cols = min64(PANEL, width - col);
        double total[PANEL] = {0};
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

void matmul_backward(floatX* dx, float* dweight, float* dbias, const floatX* dout, const floatX* x,
                     const floatX* weight, int64_t n, int64_t rows, int64_t cols) {
    enum { TOKEN_BLOCK = 16 * SUM_BLOCK };  // dweight sums over tokens, so it is added up in blocks
    gemm((Gemm){n, cols, rows}, dx, dout, weight, NULL);
    for (int64_t at = 0; at < n; at += TOKEN_BLOCK) {
        int64_t tokens = min64(TOKEN_BLOCK, n - at);
        Gemm block = {rows, cols, tokens, .a_transposed = true, .add = true};
        gemm(block, dweight, dout + at * rows, x + at * cols, NULL);
        if (dbias) {
            bias_backward(dbias, dout + at * rows, tokens, rows);
        }
    }
}
