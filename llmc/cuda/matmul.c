// Matmuls on cuBLASLt.
//
// cuBLASLt is column-major, so it sees each of our row-major matrices as its transpose. To get
// C = A B we ask it for C^T = B^T A^T. The operands change places, and no data is moved.
//
// In bf16 the bias is added by an epilogue, while the result is still in registers. GELU and the
// bias's gradient are kernels of their own, because their epilogues are reported to be slower.
#include <cublasLt.h>

#include "cuda.cuh"

#define LT(call) lt_check(call, __LINE__)
#define SET(desc, name, type, value)                                                     \
    LT(cublasLtMatmulDescSetAttribute(desc, CUBLASLT_MATMUL_DESC_##name, &(type){value}, \
                                      sizeof(type)))
#define PREFER(name, type, value)                                                       \
    LT(cublasLtMatmulPreferenceSetAttribute(lt.preference, CUBLASLT_MATMUL_PREF_##name, \
                                            &(type){value}, sizeof(type)))

// A long sum loses digits, so in an fp32 build it is split into blocks of this many terms.
enum { SUM_BLOCK = 1024 };

// c (m, n) = a (m, k) b (k, n). Each operand is a row-major matrix whose rows are `pitch` apart, or
// the transpose of one. The struct has no padding, so that memcmp can compare it.
typedef struct {
    int64_t m, n, k, a_pitch, b_pitch;
    int32_t a_transposed, b_transposed, c_is_float, has_bias;
} Shape;

typedef struct {
    Shape shape;
    cublasLtMatmulDesc_t desc;
    cublasLtMatrixLayout_t a, b, c;
    bool supported;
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

const char* matmul_start(void) {
    LT(cublasLtCreate(&lt.handle));
    LT(cublasLtMatmulPreferenceCreate(&lt.preference));
    PREFER(MAX_WORKSPACE_BYTES, uint64_t, GPU_WORKSPACE_BYTES);
    // Split-K must add its partial sums in fp32, and in a fixed order.
    PREFER(REDUCTION_SCHEME_MASK, uint32_t, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    PREFER(MIN_ALIGNMENT_A_BYTES, uint32_t, 16);  // by default it assumes 256
    PREFER(MIN_ALIGNMENT_B_BYTES, uint32_t, 16);
    PREFER(MIN_ALIGNMENT_C_BYTES, uint32_t, 16);
    PREFER(MIN_ALIGNMENT_D_BYTES, uint32_t, 16);
    return "cuBLASLt";
}

void matmul_finish(void) {
    for (const Plan* p = lt.plans; p < lt.plans + lt.count; p++) {
        LT(cublasLtMatmulDescDestroy(p->desc));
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

// cuBLASLt is asked for an algorithm only once for each shape.
static const Plan* plan_for(const Shape* s, const floatX* bias) {
    for (const Plan* p = lt.plans; p < lt.plans + lt.count; p++) {
        if (memcmp(&p->shape, s, sizeof *s) == 0) {
            return p;
        }
    }
    lt.plans = HOST_RESIZE(lt.plans, Plan, lt.count + 1);
    Plan* p = &lt.plans[lt.count++];
    p->shape = *s;
    p->a = layout(false, s->m, s->k, s->a_pitch, s->a_transposed);
    p->b = layout(false, s->k, s->n, s->b_pitch, s->b_transposed);
    p->c = layout(s->c_is_float, s->m, s->n, s->n, false);

    LT(cublasLtMatmulDescCreate(&p->desc, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    SET(p->desc, TRANSA, int32_t, s->b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);  // its A is our b
    SET(p->desc, TRANSB, int32_t, s->a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (bias) {
        SET(p->desc, EPILOGUE, uint32_t, CUBLASLT_EPILOGUE_BIAS);
        SET(p->desc, BIAS_POINTER, const void*, bias);
    }

    cublasLtMatmulHeuristicResult_t best = {0};
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        lt.handle, p->desc, p->b, p->a, p->c, p->c, lt.preference, 1, &best, &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) {
        LT(status);
    }
    p->supported = status == CUBLAS_STATUS_SUCCESS && found && best.state == CUBLAS_STATUS_SUCCESS;
    p->algorithm = best.algo;
    return p;
}

// If `add` is set, it adds the result to c. Returns false, and does nothing, if cuBLASLt cannot add
// the bias.
static bool gemm(Shape s, void* c, bool add, const floatX* a, const floatX* b, const floatX* bias) {
    s.has_bias = bias != NULL;
    const Plan* p = plan_for(&s, bias);
    if (!p->supported && !bias) {
        fail("cuBLASLt has no " PRECISION_NAME " matmul of %ld x %ld by %ld x %ld"
             " on this GPU; try another PRECISION or a newer toolkit",
             s.m, s.k, s.k, s.n);
    }
    if (!p->supported) {
        return false;
    }
    if (bias) {
        SET(p->desc, BIAS_POINTER, const void*, bias);
    }
    const float alpha = 1;
    const float beta = add ? 1 : 0;
    LT(cublasLtMatmul(lt.handle, p->desc, &alpha, b, p->b, a, p->a, &beta, c, p->c, c, p->c,
                      &p->algorithm, gpu.workspace, GPU_WORKSPACE_BYTES, gpu.compute));
    return true;
}

// Splits k into blocks. A bf16 result is not split, because it would be rounded after every block.
static void plain_gemm(Shape s, void* c, bool add, const floatX* a, const floatX* b) {
    const int64_t k = s.k;
    const int64_t block = X_IS_BF16 ? k : SUM_BLOCK;
    for (int64_t at = 0; at < k; at += block) {
        s.k = min64(block, k - at);
        gemm(s, c, add || at > 0, a + at * (s.a_transposed ? s.a_pitch : 1),
             b + at * (s.b_transposed ? 1 : s.b_pitch), NULL);
    }
}

// An fp32 build is for checking, so it uses no epilogue, whose accuracy is not documented.
static void forward_chunk(floatX* out, const floatX* x, const floatX* weight, const floatX* bias,
                          int64_t n, int64_t rows, int64_t cols) {
    const Shape s = {n, rows, cols, cols, cols, .b_transposed = true};
    if (!bias) {
        plain_gemm(s, out, false, x, weight);
    } else if (!X_IS_BF16 || !gemm(s, out, false, x, weight, bias)) {
        copy_rows(x_rows(out, rows), x_rows(bias, 0), n, rows);
        plain_gemm(s, out, true, x, weight);
    }
}

// cuBLASLt may not support a matrix of more than 2^31 elements, so the tokens go in chunks.
static int64_t chunk_tokens(int64_t rows, int64_t cols) {
    return (1 << 24) / max64(rows, cols) * 64 + 64;
}

void matmul_forward(floatX* out, const floatX* x, const floatX* weight, const floatX* bias,
                    int64_t n, int64_t rows, int64_t cols) {
    const int64_t chunk = chunk_tokens(rows, cols);
    for (int64_t t = 0; t < n; t += chunk) {
        forward_chunk(out + t * rows, x + t * cols, weight, bias, min64(chunk, n - t), rows, cols);
    }
}

void matmul_backward(floatX* dx, float* dweight, float* dbias, const floatX* dout, const floatX* x,
                     const floatX* weight, int64_t n, int64_t rows, int64_t cols) {
    const int64_t chunk = chunk_tokens(rows, cols);
    for (int64_t t = 0; t < n; t += chunk) {
        const Shape s = {min64(chunk, n - t), cols, rows, rows, cols};
        plain_gemm(s, dx + t * cols, false, dout + t * rows, weight);
    }
    // Tensor cores truncate their sums, so a sum over tokens goes in blocks in bf16 too.
    const int64_t block = min64(chunk, 16384);
    for (int64_t t = 0; t < n; t += block) {
        const int64_t tokens = min64(block, n - t);
        const Shape s = {rows, cols, tokens, rows, cols, .a_transposed = true, .c_is_float = true};
        plain_gemm(s, dweight, true, dout + t * rows, x + t * cols);
    }
    if (dbias) {
        add_column_sums(dbias, NULL, dout, NULL, NULL, n, rows);
    }
}
