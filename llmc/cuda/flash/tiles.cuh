// Tiles in shared memory and in registers, and their products on the tensor cores of sm_80 and on.
//
//   global memory --cp.async--> Tile --ldmatrix--> Operand --mma--> Accumulator
//                                                     ^--------round--------+
//
// A warp's registers hold a matrix as 8 x 8 squares. In each, lane 4g + t has row g, and columns 2t
// and 2t + 1. Results have the layout that left operands need, so the probabilities go from one
// product into the next without leaving the registers.
#pragma once

#include "../attention.cuh"

constexpr float LOG2E = 1.44269504088896341F;
constexpr float LN2 = 0.693147180559945309F;

// Every kernel gives a block this many tokens of its own, and streams the other side past them.
constexpr int OWNED = 128;

DEVICE float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Hides how x was made. The compiler would otherwise fold each constant that is added to it into
// the arithmetic, and keep a register for every result.
template <class T>
DEVICE T opaque(T x) {
    asm("" : "+r"(x));
    return x;
}

DEVICE uint32_t shared_address(const void* pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

// ---------------------------------------------------------------------------------------------
// Shared memory

// Starts to copy 16 bytes past the registers, or if they are not `present` to write zeros.
DEVICE void copy_async(uint32_t shared, const void* global, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared), "l"(global), "r"(present ? 16 : 0)
                 : "memory");
}

// The whole block's copies have arrived, and all its reads of shared memory so far are over.
DEVICE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// A row-major bf16 matrix, in chunks of 16 bytes. ldmatrix reads one chunk from each of 8 rows,
// which would all fall on the same banks; so a chunk's place is XORed with its row (the swizzle).
template <int ROWS, int COLS>
struct alignas(128) Tile {
    static constexpr int CHUNKS = COLS / 8;                // in a row
    static constexpr int MIXED = CHUNKS < 8 ? CHUNKS : 8;  // of them trade places
    bf16 elements[ROWS * COLS];

    // Of the element (row + more_rows, col + more_cols), where the `more` are multiples of 8 and 16
    // and `col` is below 16. Where they are constants, they cost a kernel almost no arithmetic.
    DEVICE uint32_t address(unsigned row, unsigned col, unsigned more_rows,
                            unsigned more_cols = 0) const {
        const unsigned near =
            (row * COLS + col) ^ (row / (8 / MIXED) % MIXED * 8) ^ (more_cols % 64);
        const unsigned far = more_rows * COLS + more_cols / 64 * 64;
        return shared_address(elements) + opaque(2 * near) + 2 * far;
    }

    // A block of BLOCK threads starts to fetch the tokens from `first` on. What lies past token
    // `end` or past the head's size becomes zero, which is how smaller heads run.
    template <int BLOCK>
    DEVICE void fetch(Heads<const bf16> head, int first, int end) {
        const int row = (int)(threadIdx.x / CHUNKS);
        const int col = (int)(threadIdx.x % CHUNKS) * 8;
        const int rows_left = col < head.size ? end - first - row : 0;
        const bf16* from = head[first] + opaque(row * head.pitch + col);
        UNROLLED for (int r = 0; r < ROWS; r += BLOCK / CHUNKS) {
            copy_async(address(row, col, r), from, r < rows_left);
            from += BLOCK / CHUNKS * head.pitch;
        }
    }

    // The 16 x 16 square at (row, col) as four 8 x 8: top left, bottom left, top right and bottom
    // right, or if BY_ROWS top left, top right, and so on. Each of the four may be transposed.
    template <bool BY_ROWS, bool TRANSPOSED>
    DEVICE void read(uint32_t (&x)[4], int row, int col, int first_row = 0) const {
        const int second = lane_id() & 8;
        const int half = lane_id() / 16 * 8;
        const uint32_t at = address(first_row + lane_id() % 8 + (BY_ROWS ? half : second),
                                    BY_ROWS ? second : half, row, col);
        if constexpr (TRANSPOSED) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                         : "r"(at)
                         : "memory");
        } else {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                         : "r"(at)
                         : "memory");
        }
    }
};

// ---------------------------------------------------------------------------------------------
// Registers

// A lane has ROWS / 8 rows and COLS / 4 columns of a warp's matrix. These are its r-th and c-th.
DEVICE int row_at(int r) {
    return 8 * r + opaque(lane_id() / 4);
}

DEVICE int col_at(int c) {
    return 8 * (c / 2) + c % 2 + opaque(2 * (lane_id() % 4));
}

template <int ROWS, int COLS>
struct Accumulator {
    float x[ROWS / 8][COLS / 4] = {};

    // f(element, r, c)
    template <class F>
    DEVICE void each(F f) {
        UNROLLED for (int r = 0; r < ROWS / 8; r++) {
            UNROLLED for (int c = 0; c < COLS / 4; c++) {
                f(x[r][c], r, c);
            }
        }
    }

    // As far as the last of `tokens`, and the head's size.
    template <bool ADD>
    DEVICE void write(Heads<float> head, Span tokens, float scale) const {
        UNROLLED for (int r = 0; r < ROWS / 8; r++) {
            float* row = head[tokens.first + row_at(r)];
            const int cols = tokens.first + row_at(r) < tokens.end ? head.size : 0;
            Floats<2> old[COLS / 8] = {};  // all of the loads go out before the first store
            UNROLLED for (int c = 0; ADD && c < COLS / 4; c += 2) {
                old[c / 2] = 4 * c < cols ? load<2>(row + col_at(c)) : Floats<2>{};
            }
            UNROLLED for (int c = 0; c < COLS / 4; c += 2) {
                if (4 * c < cols) {
                    store(row + col_at(c),
                          ::each<2>([&](int i) { return old[c / 2][i] + scale * x[r][c + i]; }));
                }
            }
        }
    }
};

// The left operand of a product is anything that can `get` its 16 x 16 squares. This one is in
// registers,
template <int ROWS, int COLS>
struct Operand {
    uint32_t x[ROWS / 16][COLS / 16][4];

    DEVICE void get(uint32_t (&square)[4], int row, int col) const {
        UNROLLED for (int i = 0; i < 4; i++) {
            square[i] = x[row / 16][col / 16][i];
        }
    }

    template <class Source>
    DEVICE explicit Operand(const Source& source) {
        UNROLLED for (int row = 0; row < ROWS; row += 16) {
            UNROLLED for (int col = 0; col < COLS; col += 16) {
                source.get(x[row / 16][col / 16], row, col);
            }
        }
    }

    template <class T>
    DEVICE void write(T& tile, int first_row) const {
        UNROLLED for (int i = 0; i < ROWS * COLS / 64; i++) {
            const int row = i % (ROWS / 8) * 8;
            const int col = i / (ROWS / 8) * 8;
            const uint32_t at =
                tile.address(first_row + row_at(0), col % 16 + col_at(0), row, col / 16 * 16);
            const uint32_t pair = x[row / 16][col / 16][row / 8 % 2 + col / 8 % 2 * 2];
            asm volatile("st.shared.b32 [%0], %1;" : : "r"(at), "r"(pair) : "memory");
        }
    }
};

// this is an accumulator, rounded to bf16,
template <int ROWS, int COLS>
struct Rounded {
    const Accumulator<ROWS, COLS>& sums;
    DEVICE void get(uint32_t (&square)[4], int row, int col) const {
        UNROLLED for (int i = 0; i < 4; i++) {
            const float* pair = &sums.x[row / 8 + i % 2][col / 4 + i / 2 * 2];
            square[i] = two_bf16(pair[0], pair[1]);
        }
    }
};

template <int ROWS, int COLS>
DEVICE Rounded<ROWS, COLS> rounded(const Accumulator<ROWS, COLS>& sums) {
    return {sums};
}

// and these are a tile's rows from `first` on, and a tile's transpose.
template <class T>
struct RowsOf {
    const T& tile;
    int first;
    DEVICE void get(uint32_t (&square)[4], int row, int col) const {
        tile.template read<false, false>(square, row, col, first);
    }
};

template <class T>
struct TransposeOf {
    const T& tile;
    DEVICE void get(uint32_t (&square)[4], int row, int col) const {
        tile.template read<true, true>(square, col, row);
    }
};

// Fetches the block's OWNED tokens through `room`, and leaves each warp's ROWS in its registers.
template <int ROWS, int D>
DEVICE Operand<ROWS, D> fetch_operand(Tile<OWNED, D>& room, Heads<const bf16> head, Span tokens) {
    room.template fetch<OWNED / ROWS * WARP>(head, tokens.first, tokens.end);
    await_copies();
    const Operand<ROWS, D> mine(RowsOf<Tile<OWNED, D>>{room, ROWS * warp_id()});
    __syncthreads();
    return mine;
}

// ---------------------------------------------------------------------------------------------
// Products

// The 16 x 8 of `sums` at (row, col) += a (16 x 16) b (16 x 8).
template <int ROWS, int COLS>
DEVICE void mma(Accumulator<ROWS, COLS>& sums, int row, int col, const uint32_t (&a)[4],
                const uint32_t* b) {
    float* top = &sums.x[row / 8][col / 4];
    float* bottom = &sums.x[row / 8 + 1][col / 4];
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// sums (ROWS, COLS) += a (ROWS, DEPTH) b, where read_b gives b's square at (depth, col). Each
// square of b is read once and serves all the rows, which is why a warp is given as many as it can
// hold.
template <int DEPTH, int ROWS, int COLS, class A, class ReadB>
DEVICE void add_squares_of(Accumulator<ROWS, COLS>& sums, const A& a, ReadB read_b) {
    UNROLLED for (int depth = 0; depth < DEPTH; depth += 16) {
        uint32_t a_reg[ROWS / 16][4];
        UNROLLED for (int row = 0; row < ROWS; row += 16) {
            a.get(a_reg[row / 16], row, depth);
        }
        UNROLLED for (int col = 0; col < COLS; col += 16) {
            uint32_t b_reg[4];
            read_b(b_reg, depth, col);
            UNROLLED for (int row = 0; row < ROWS; row += 16) {
                mma(sums, row, col, a_reg[row / 16], b_reg);
                mma(sums, row, col + 8, a_reg[row / 16], b_reg + 2);
            }
        }
    }
}

// sums += a b, with b's columns from `first_col` on.
template <int ROWS, int COLS, class A, int DEPTH, int B_COLS>
DEVICE void add_product(Accumulator<ROWS, COLS>& sums, const A& a, const Tile<DEPTH, B_COLS>& b,
                        int first_col = 0) {
    add_squares_of<DEPTH>(sums, a, [&](uint32_t(&x)[4], int depth, int col) {
        b.template read<false, true>(x, depth, first_col + col);
    });
}

// sums += a b^T
template <int ROWS, int COLS, class A, int DEPTH>
DEVICE void add_product_transposed(Accumulator<ROWS, COLS>& sums, const A& a,
                                   const Tile<COLS, DEPTH>& b) {
    add_squares_of<DEPTH>(sums, a, [&](uint32_t(&x)[4], int depth, int col) {
        b.template read<true, false>(x, col, depth);
    });
}
