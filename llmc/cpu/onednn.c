// Matrix products by oneDNN 2.x or 3.x. A product's kernel is made once for each shape.
#include "cpu.h"

#ifndef HAVE_ONEDNN

const char* onednn_start(void) {
    return "built-in matrix products (oneDNN was not found at build time)";
}

void onednn_finish(void) {
}

bool onednn_gemm(const Gemm* gemm, void* c, const floatX* a, const floatX* b, const floatX* bias) {
    (void)gemm, (void)c, (void)a, (void)b, (void)bias;
    return false;
}

#else

#include <dnnl.h>
#include <stdio.h>

#include "llmc/system/job.h"

#define CHECK(call) check(call, #call, __LINE__)

enum { A, B, C, BIAS, OPERANDS };

typedef struct {
    Gemm gemm;
    dnnl_primitive_t primitive;  // NULL where oneDNN has no fast kernel
    dnnl_memory_t operands[OPERANDS];
} Kernel;

static dnnl_engine_t engine;
static dnnl_stream_t stream;
static Kernel* kernels;
static int kernel_count;

static void check(dnnl_status_t status, const char* call, int line) {
    if (status != dnnl_success) {
        fail("oneDNN returned status %d from %s (%s:%d); `make ONEDNN=0` builds without it",
             (int)status, call, __FILE__, line);
    }
}

// Version 2 holds a descriptor by value and version 3 by handle.
#if DNNL_VERSION_MAJOR >= 3
#define DESC(desc) (desc)
#define init_desc dnnl_memory_desc_create_with_strides
#define free_desc dnnl_memory_desc_destroy
#define append_sum(ops) dnnl_post_ops_append_sum(ops, 1, 0, dnnl_data_type_undef)
#define plan_matmul(plan, a, b, bias, c, attr) \
    dnnl_matmul_primitive_desc_create(plan, engine, a, b, bias, c, attr)
#else
#define DESC(desc) (&(desc))
#define init_desc dnnl_memory_desc_init_by_strides
#define free_desc(desc) (void)(desc)
#define append_sum(ops) dnnl_post_ops_append_sum(ops, 1)
static dnnl_status_t plan_matmul(dnnl_primitive_desc_t* plan, const dnnl_memory_desc_t* a,
                                 const dnnl_memory_desc_t* b, const dnnl_memory_desc_t* bias,
                                 const dnnl_memory_desc_t* c, dnnl_primitive_attr_t attr) {
    dnnl_matmul_desc_t matmul;
    dnnl_status_t status = dnnl_matmul_desc_init(&matmul, a, b, bias, c);
    return status ? status : dnnl_primitive_desc_create(plan, &matmul, attr, engine, NULL);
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

static Kernel make_kernel(const Gemm* g) {
    Kernel kernel = {.gemm = *g};
    dnnl_memory_desc_t desc[OPERANDS] = {
        [A] = matrix(g->rows, g->depth, g->a_transposed, false),
        [B] = matrix(g->depth, g->cols, g->b_transposed, false),
        [C] = matrix(g->rows, g->cols, false, g->c_is_float),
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

    dnnl_primitive_desc_t plan;
    if (plan_matmul(&plan, DESC(desc[A]), DESC(desc[B]), g->has_bias ? DESC(desc[BIAS]) : NULL,
                    DESC(desc[C]), attr) == dnnl_success) {
        const char* name;
        CHECK(dnnl_primitive_desc_query(plan, dnnl_query_impl_info_str, 0, (void*)&name));
        if (strncmp(name, "ref", 3) != 0) {  // its reference loops are far slower than ours
            CHECK(dnnl_primitive_create(&kernel.primitive, plan));
        }
        dnnl_primitive_desc_destroy(plan);
    }
    for (int i = 0; i < OPERANDS; i++) {
        CHECK(dnnl_memory_create(&kernel.operands[i], DESC(desc[i]), engine, DNNL_MEMORY_NONE));
        free_desc(desc[i]);
    }
    dnnl_post_ops_destroy(ops);
    dnnl_primitive_attr_destroy(attr);
    return kernel;
}

static const Kernel* find_kernel(const Gemm* g) {
    for (const Kernel* k = kernels; k && k < kernels + kernel_count; k++) {
        const Gemm* h = &k->gemm;
        if (g->rows == h->rows && g->cols == h->cols && g->depth == h->depth &&
            g->a_transposed == h->a_transposed && g->b_transposed == h->b_transposed &&
            g->has_bias == h->has_bias && g->add == h->add && g->c_is_float == h->c_is_float) {
            return k;
        }
    }
    kernels = host_resize(kernels, (int64_t)sizeof(Kernel) * (kernel_count + 1));
    kernels[kernel_count] = make_kernel(g);
    return &kernels[kernel_count++];
}

const char* onednn_start(void) {
    static char description[128];
    CHECK(dnnl_engine_create(&engine, dnnl_cpu, 0));
    CHECK(dnnl_stream_create(&stream, engine, dnnl_stream_default_flags));
    bool serves = find_kernel(&(Gemm){64, 64, 64, .b_transposed = true})->primitive;
    const dnnl_version_t* v = dnnl_version();
    snprintf(description, sizeof description,
             serves ? "oneDNN %d.%d"
                    : "built-in matrix products (oneDNN %d.%d has no " PRECISION_NAME
                      " kernel for this processor)",
             v->major, v->minor);
    return description;
}

void onednn_finish(void) {
    for (int k = 0; k < kernel_count; k++) {
        for (int i = 0; i < OPERANDS; i++) {
            dnnl_memory_destroy(kernels[k].operands[i]);
        }
        dnnl_primitive_destroy(kernels[k].primitive);
    }
    free(kernels);
    dnnl_stream_destroy(stream);
    dnnl_engine_destroy(engine);
}

bool onednn_gemm(const Gemm* gemm, void* c, const floatX* a, const floatX* b, const floatX* bias) {
    const Kernel* kernel = find_kernel(gemm);
    if (!kernel->primitive) {
        return false;
    }
    static const int roles[OPERANDS] = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST,
                                        DNNL_ARG_BIAS};
    void* data[OPERANDS] = {(void*)a, (void*)b, c, (void*)bias};
    dnnl_exec_arg_t args[OPERANDS];
    int count = bias ? OPERANDS : BIAS;
    for (int i = 0; i < count; i++) {
        CHECK(dnnl_memory_set_data_handle(kernel->operands[i], data[i]));
        args[i] = (dnnl_exec_arg_t){roles[i], kernel->operands[i]};
    }
    CHECK(dnnl_primitive_execute(kernel->primitive, stream, count, args));
    CHECK(dnnl_stream_wait(stream));
    return true;
}

#endif
