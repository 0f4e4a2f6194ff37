// Matrix products on cuBLASLt.
//
// cuBLASLt is column-major, and so sees each of our matrices transposed. Our C = A B is its
// C^T = B^T A^T: the operands change places, and no data moves.
#include <cublasLt.h>

#include "gpu.h"

#define LT(call) lt_check(call, __LINE__)
#define SET(description, name, value) \
    LT(cublasLtMatmulDescSetAttribute(description, name, &(value), sizeof(value)))
#define PREFER(name, value) \
    LT(cublasLtMatmulPreferenceSetAttribute(lt.preference, name, &(value), sizeof(value)))

// A long sum in fp32 loses digits, so it is made in blocks of this many terms. With bf16 inputs far
// fewer digits matter.
#define SUM_BLOCK (X_IS_BF16 ? 16384 : 1024)

// c (rows, cols) = or += a (rows, depth) b (depth, cols) + bias. Each operand is row-major, with
// its rows `pitch` apart, or is the transpose of such a matrix. It has no padding, for memcmp.
typedef struct {
    int64_t rows, cols, depth, a_pitch, b_pitch;
    int32_t a_transposed, b_transposed, c_is_float, has_bias;
} Shape;

typedef struct {
    Shape shape;
    cublasLtMatmulDesc_t description;
    cublasLtMatrixLayout_t a, b, c;
    bool offered;
    cublasLtMatmulAlgo_t algorithm;
} Plan;

static struct {
    cublasLtHandle_t handle;
    cublasLtMatmulPreference_t preference;
    Plan* plans;
    int count;
} lt;

static void lt_check(cublasStatus_t status, int line) {
    if (status != CUBLAS_STATUS_SUCCESS) {
        fail("cuBLASLt failed at %s:%d: %s; CUBLASLT_LOG_LEVEL=1 prints its reason", __FILE__, line,
             cublasLtGetStatusString(status));
    }
}

void matmul_start(void) {
    const uint64_t workspace = GPU_WORKSPACE_BYTES;
    const uint32_t alignment = 16;  // left alone, it would count on 256
    const uint32_t in_fp32 = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;  // and in a fixed order
    LT(cublasLtCreate(&lt.handle));
    LT(cublasLtMatmulPreferenceCreate(&lt.preference));
    PREFER(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace);
    PREFER(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_fp32);
    PREFER(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment);
    PREFER(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment);
    PREFER(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment);
    PREFER(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment);
}

void matmul_finish(void) {
    for (const Plan* p = lt.plans; p < lt.plans + lt.count; p++) {
        LT(cublasLtMatmulDescDestroy(p->description));
        LT(cublasLtMatrixLayoutDestroy(p->a));
        LT(cublasLtMatrixLayoutDestroy(p->b));
        LT(cublasLtMatrixLayoutDestroy(p->c));
    }
    LT(cublasLtMatmulPreferenceDestroy(lt.preference));
    LT(cublasLtDestroy(lt.handle));
    free(lt.plans);
    memset(&lt, 0, sizeof lt);
}

static cublasLtMatrixLayout_t layout(bool is_float, int64_t rows, int64_t cols, int64_t pitch,
                                     bool transposed) {
    cublasLtMatrixLayout_t result;
    LT(cublasLtMatrixLayoutCreate(&result, is_float || !X_IS_BF16 ? CUDA_R_32F : CUDA_R_16BF,
                                  transposed ? rows : cols, transposed ? cols : rows, pitch));
    return result;
}

// Asks for an algorithm once for each shape.
static const Plan* plan_for(const Shape* s, const floatX* bias) {
    for (const Plan* p = lt.plans; p < lt.plans + lt.count; p++) {
        if (memcmp(&p->shape, s, sizeof *s) == 0) {
            return p;
        }
    }
    lt.plans = host_resize(lt.plans, (lt.count + 1) * (int64_t)sizeof(Plan));
    Plan* p = &lt.plans[lt.count++];
    p->shape = *s;
    p->a = layout(false, s->rows, s->depth, s->a_pitch, s->a_transposed);
    p->b = layout(false, s->depth, s->cols, s->b_pitch, s->b_transposed);
    p->c = layout(s->c_is_float, s->rows, s->cols, s->cols, false);

    const int32_t first = s->b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    const int32_t second = s->a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    const uint32_t epilogue = CUBLASLT_EPILOGUE_BIAS;
    LT(cublasLtMatmulDescCreate(&p->description, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    SET(p->description, CUBLASLT_MATMUL_DESC_TRANSA, first);
    SET(p->description, CUBLASLT_MATMUL_DESC_TRANSB, second);
    if (s->has_bias) {
        const void* pointer = bias;
        SET(p->description, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
        SET(p->description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointer);
    }

    cublasLtMatmulHeuristicResult_t best = {0};
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        lt.handle, p->description, p->b, p->a, p->c, p->c, lt.preference, 1, &best, &found);
    LT(status == CUBLAS_STATUS_NOT_SUPPORTED ? CUBLAS_STATUS_SUCCESS : status);
    p->offered = status == CUBLAS_STATUS_SUCCESS && found && best.state == CUBLAS_STATUS_SUCCESS;
    p->algorithm = best.algo;
    return p;
}

static void run(Shape s, void* c, bool add, const floatX* a, const floatX* b, const floatX* bias) {
    s.has_bias = bias != NULL;
    const Plan* p = plan_for(&s, bias);
    if (!p->offered && bias) {  // without the epilogue, c starts as the bias in every row
        const int64_t width = s.cols * (int64_t)sizeof(floatX);
        copy_rows(c, width, bias, 0, width, s.rows);
        s.has_bias = false;
        add = true;
        p = plan_for(&s, NULL);
    }
    if (!p->offered) {
        fail("cuBLASLt has no " PRECISION_NAME " product of %" PRId64 " x %" PRId64 " by %" PRId64
             " x %" PRId64 " on this GPU; try another PRECISION or a newer toolkit",
             s.rows, s.depth, s.depth, s.cols);
    }
    if (s.has_bias) {
        const void* pointer = bias;
        SET(p->description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointer);
    }
    const float alpha = 1;
    const float beta = add ? 1 : 0;
    LT(cublasLtMatmul(lt.handle, p->description, &alpha, b, p->b, a, p->a, &beta, c, p->c, c, p->c,
                      &p->algorithm, gpu.workspace, GPU_WORKSPACE_BYTES, gpu.stream));
}

// A bf16 result is made in one go, since it would be rounded after every block.
static void product(Shape s, void* c, bool add, const floatX* a, const floatX* b,
                    const floatX* bias) {
    const int64_t depth = s.depth;
    const int64_t block = s.c_is_float || !X_IS_BF16 ? SUM_BLOCK : depth;
    for (int64_t at = 0; at < depth; at += block) {
        s.depth = min64(block, depth - at);
        run(s, c, add || at > 0, a + at * (s.a_transposed ? s.a_pitch : 1),
            b + at * (s.b_transposed ? 1 : s.b_pitch), at == 0 ? bias : NULL);
    }
}

// cuBLASLt promises nothing for a matrix of more than 2^31 elements.
static int64_t tokens_at_once(int64_t rows, int64_t cols) {
    return (1 << 24) / max64(rows, cols) * 64 + 64;
}

void matmul_forward(floatX* out, const floatX* x, const floatX* weight, const floatX* bias,
                    int64_t n, int64_t rows, int64_t cols) {
    for (int64_t at = 0, most = tokens_at_once(rows, cols); at < n; at += most) {
        product((Shape){min64(most, n - at), rows, cols, cols, cols, .b_transposed = true},
                out + at * rows, false, x + at * cols, weight, bias);
    }
}

void matmul_backward(floatX* dx, bool add_to_dx, float* dweight, float* dbias, const floatX* dout,
                     const floatX* x, const floatX* weight, int64_t n, int64_t rows, int64_t cols) {
    for (int64_t at = 0, most = tokens_at_once(rows, cols); at < n; at += most) {
        const int64_t tokens = min64(most, n - at);
        product((Shape){tokens, cols, rows, rows, cols}, dx + at * cols, add_to_dx,
                dout + at * rows, weight, NULL);
        product((Shape){rows, cols, tokens, rows, cols, .a_transposed = true, .c_is_float = true},
                dweight, true, dout + at * rows, x + at * cols, NULL);
    }
    if (dbias) {  // cuBLASLt's own epilogue for this is not documented for fp32 gradients
        add_column_sums(dbias, NULL, dout, NULL, NULL, n, rows);
    }
}
