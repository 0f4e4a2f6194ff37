// The tensor cores' instructions, with the fragment layouts of the PTX manual's section on
// warp-level matrix instructions. Lane 4g + t holds elements of row g, or of column g in B.
#include "../floats.h"
#include "ptx.h"

// Lanes 8j to 8j + 7 point at the rows of the 8 x 8 matrix j, which goes to register j.
static void load_matrices(Warp* w, Instruction* in, uint32_t mask) {
    const Operand* out = &in->operand[0];
    char* rows[32];
    locate(w, in, mask >> (32 - 8 * out->count), &in->operand[1], HAS(in, shared), 16, READ, rows);
    for (int j = 0; j < out->count; j++) {
        const uint16_t* const* matrix = (const uint16_t* const*)rows + 8 * j;
        uint64_t* fragment = element(w, out, j);
        for (int lane = 0; lane < 32; lane++) {
            const int g = lane / 4;
            const int t = lane % 4;
            fragment[lane] = HAS(in, trans)
                                 ? matrix[2 * t][g] | (uint32_t)matrix[2 * t + 1][g] << 16
                                 : matrix[g][2 * t] | (uint32_t)matrix[g][2 * t + 1] << 16;
        }
    }
}

// One register of A or B is 8 lines of 8 halves along k, or of 4 tf32 values.
static void unpack(double lines[8][16], int k, const uint64_t* fragment, const Type* type) {
    for (int lane = 0; lane < 32; lane++) {
        const uint64_t x = fragment[lane];
        if (type->bits == 32) {
            lines[lane / 4][k / 2 + lane % 4] = f32_value(x & ~0x1fffULL);
        } else {
            double* pair = &lines[lane / 4][k + lane % 4 * 2];
            pair[0] = type->is_bf16 ? bf16_value(x) : f16_value(x);
            pair[1] = type->is_bf16 ? bf16_value(x >> 16) : f16_value(x >> 16);
        }
    }
}

// D (16 x 8) = A (16 x k) B (k x 8) + C. The manual leaves the rounding open, so the sum is
// truncated: that is the choice whose errors add up.
static void multiply(Warp* w, Instruction* in, uint32_t mask) {
    const Type* type = in->type[1];
    if (in->type[0]->bits != 32 || in->type[3]->bits != 32 || type != in->type[2]) {
        kernel_fault(w, in, __builtin_ctz(mask), "an mma of these types is not simulated");
    }
    double a[16][16] = {0};
    double b[8][16] = {0};
    for (int r = 0; r < in->operand[1].count; r++) {
        unpack(a + r % 2 * 8, r / 2 * 8, element(w, &in->operand[1], r), type);
    }
    for (int r = 0; r < in->operand[2].count; r++) {
        unpack(b, r * 8, element(w, &in->operand[2], r), type);
    }
    double by_depth[16][8];
    for (int i = 0; i < 16 * 8; i++) {
        by_depth[i % 16][i / 16] = b[i / 16][i % 16];
    }
    double product[16][8] = {0};
    for (int row = 0; row < 16; row++) {
        for (int k = 0; k < 16; k++) {
#pragma omp simd
            for (int col = 0; col < 8; col++) {
                product[row][col] += a[row][k] * by_depth[k][col];
            }
        }
    }
    Lanes out[4];
    for (int r = 0; r < 4; r++) {
        const uint64_t* c = element(w, &in->operand[3], r);
        const double* mine = product[r / 2 * 8] + r % 2;
        for (int lane = 0; lane < 32; lane++) {
            out[r][lane] = f32_bits(f32_truncated(mine[2 * lane] + f32_value(c[lane])));
        }
    }
    for (int r = 0; r < 4; r++) {
        write_lanes(element(w, &in->operand[0], r), out[r], mask);
    }
    in->counts.flops += 2 * 16 * 8 * (HAS(in, m16n8k8) ? 8 : 16);
}

const Opcode tensor_opcodes[] = {
    {"ldmatrix", "b", load_matrices, MEMORY, "sync aligned m8n8 x1 x2 x4 trans shared shared::cta",
     WHOLE_WARP},
    {"mma", "f", multiply, TENSOR, "sync aligned m16n8k16 m16n8k8 row col", WHOLE_WARP},
    {NULL},
};
