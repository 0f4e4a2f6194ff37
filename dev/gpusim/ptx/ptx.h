// The PTX interpreter.
//
//   binary.c      the PTX inside a fat binary         execute.c     blocks, warps, barriers
//   module.c      its tokens, and its declarations    arithmetic.c  integers, floats, conversions
//   parse.c       a kernel's statements               warp.c        shuffles and votes
//   decode.c      an opcode's handler and modifiers   tensor.c      ldmatrix and mma
//   counters.c    what --counters prints              access.c      loads, stores, cp.async
//                                                     races.c       shared-memory races
//
// An instruction works on all 32 lanes of a warp at once. Every operand is a register with 64 bits
// a lane: immediates and %tid are registers too, and a predicate is 0 or 1. Bits above a value's
// type are unspecified, so it is the reader that truncates or extends.
#pragma once

#include "kernel.h"

#define ALL_LANES 0xffffffffU
#define FOR_LANES(lane, mask) \
    for (uint32_t rest = (mask), lane; rest && ((lane) = __builtin_ctz(rest), 1); rest &= rest - 1)

// Generic addresses of the other spaces. Only shared memory also has addresses of its own.
#define SHARED_WINDOW (0x10ULL << 48)
#define LOCAL_WINDOW (0x11ULL << 48)
#define PARAMETER_WINDOW (0x12ULL << 48)
enum { SHARED_BASE = 1024, MAX_WARPS = 32, MAX_OPERANDS = 6 };

typedef uint64_t Lanes[32] __attribute__((aligned(64)));

// ---------------------------------------------------------------------------------------------
// Instructions

// `kind` is b, u, s, f (any float) or p. A packed type holds two elements of `bits` each.
typedef struct {
    const char* name;
    char kind;
    uint8_t bits;
    bool packed, is_bf16;
} Type;

// The modifiers that change what an instruction does.
// clang-format off
#define MODIFIERS(X) \
    X(rn) X(rz) X(rm) X(rp) X(rna) X(rni) X(rzi) X(rmi) X(rpi) X(ftz) X(sat) X(approx) X(NaN) \
    X(relu) X(lo) X(hi) X(wide) X(eq) X(ne) X(lt) X(le) X(gt) X(ge) X(ls) X(hs) X(equ) X(neu) \
    X(ltu) X(leu) X(gtu) X(geu) X(num) X(nan) X(and) X(or) X(xor) X(add) X(min) X(max) X(inc) \
    X(dec) X(exch) X(cas) X(popc) X(l) X(r) X(clamp) X(shiftamt) X(global) X(shared) X(to) X(cg) \
    X(up) X(down) X(bfly) X(all) X(any) X(ballot) X(trans) X(m16n8k8) X(arrive) X(red) \
    X(param) X(cc)
// clang-format on
#define X(name) MODIFIER_##name,
enum { MODIFIERS(X) MODIFIER_COUNT };
#undef X
#define HAS(in, name) ((bool)((in)->modifiers >> MODIFIER_##name & 1))

// A register, [register + offset], {a vector} or a|pair.
typedef struct {
    int reg;
    uint8_t count;
    bool negated, is_predicate;
    int* all;  // the registers, if there are several
    int64_t offset;
} Operand;

// Registers that the interpreter sets. SINK takes results that are thrown away.
enum {
    SINK,
    TID,
    NTID = TID + 3,
    CTAID = NTID + 3,
    NCTAID = CTAID + 3,
    LANEID = NCTAID + 3,
    WARPID,
    LANEMASK,  // eq, lt, le, gt, ge
    DYNAMIC_SHARED = LANEMASK + 5,
    CARRY,
    SPECIAL_REGISTERS,
};

typedef struct Constant {
    int reg;
    uint64_t value;
} Constant;

typedef enum { MOVE, INTEGER, FLOAT, MEMORY, SHUFFLE, TENSOR, CONTROL, UNITS } Unit;

// Which lanes must reach an instruction before any executes it.
typedef enum { ALONE, MEMBERS, LIVE_LANES, WHOLE_WARP } Company;

typedef struct Warp Warp;
typedef struct Instruction Instruction;
typedef void Handler(Warp* w, Instruction* in, uint32_t mask);

typedef struct {
    int64_t executed, flops;
    int64_t wavefronts, conflicts;  // shared memory's cycles, and those beyond the fewest possible
    int64_t sectors, bytes;         // of global memory, moved and used
} Counts;

struct Instruction {
    Handler* run;
    Operand guard;  // with a count of 0 if there is none
    Company company;
    bool is_join;  // lanes that went different ways may meet here
    Unit unit;
    unsigned __int128 modifiers;
    const Type* type[4];
    int operands;
    Operand operand[MAX_OPERANDS];
    int target;  // of a branch

    const char *text, *file;
    int line;
    Counts counts;
};

// decode.c. Returns NULL, or the part of the opcode that is not simulated.
const char* decode(Instruction* in, char* opcode);
const Type* type_named(const char* name);

static inline int type_bytes(const Type* type) {
    return type->bits / 8 << type->packed;
}

// ---------------------------------------------------------------------------------------------
// Reading PTX

typedef struct {
    const char* text;
    int length;
} Token;

// A name at the top of a module: a function or a variable.
typedef struct {
    Token name;
    const char* start;  // of its declaration
    uint64_t address;   // of a variable, once it is set up
} Global;

struct Module {
    const char* ptx;
    int architecture;
    const char* machine_code;  // an ELF file for this GPU, or NULL
    Global* globals;
    int global_count;
    char** files;
    int file_count;
};

typedef struct {
    Token space;  // .reg, .shared, ...
    const Type* type;
    bool external;
    int alignment, vector;
} Declaration;

// binary.c
int machine_code_registers(const char* elf, const char* symbol);

// module.c. A cursor is a place in the PTX, and these move it on.
Token next_token(const char** cursor);
Token peek_token(const char* cursor);
bool accept_token(const char** cursor, const char* text);
void expect_token(const char** cursor, const char* text);
bool token_is(Token token, const char* text);
bool same_token(Token a, Token b);
uint64_t read_number(const char** cursor, const Type* type);
Declaration read_declaration(const char** cursor);                   // up to the name
int read_size(const char** cursor, const Declaration* declaration);  // the bytes, after the name
void unreadable(const char* cursor, const char* why) __attribute__((noreturn));
void module_index(Module* module);
Global* module_find(const Module* module, Token name);
uint64_t module_variable(Global* global);

// ---------------------------------------------------------------------------------------------
// Executing

typedef struct {
    uint32_t to;  // in shared memory
    uint8_t lane, bytes;
    int group;
    char data[16];
    const Instruction* in;
} AsyncCopy;

struct Warp {
    Lanes* registers;
    char* local;
    int index;
    uint32_t live, active, stalled;  // stalled lanes wait for company
    int pc;                          // of the active lanes
    int pcs[32];                     // of the others
    bool blocked;                    // at a barrier
    AsyncCopy* copies;
    int copy_count;
    int groups[32];  // that each lane has committed
};

typedef struct {
    const Launch* launch;
    uint32_t index[3];
    char* shared;  // from address 0, though nothing lies below SHARED_BASE
    uint32_t shared_end;
} Block;

extern Block block;

static inline uint64_t* lanes(const Warp* w, const Instruction* in, int operand) {
    return w->registers[in->operand[operand].reg];
}

static inline uint64_t* element(const Warp* w, const Operand* operand, int i) {
    return w->registers[operand->count > 1 ? operand->all[i] : operand->reg];
}

static inline void write_lanes(uint64_t* dst, const uint64_t* src, uint32_t mask) {
    if (mask == ALL_LANES) {
        memcpy(dst, src, sizeof(Lanes));
    } else {
        FOR_LANES(lane, mask) {
            dst[lane] = src[lane];
        }
    }
}

static inline uint32_t true_lanes(const Warp* w, const Operand* predicate) {
    const uint64_t* p = w->registers[predicate->reg];
    uint64_t mask = 0;
    for (uint64_t i = 0; i < 32; i++) {
        mask |= (p[i] & 1) << i;
    }
    return predicate->negated ? ~(uint32_t)mask : (uint32_t)mask;
}

// The low bits of x as a value of an integer type.
static inline int64_t extend(uint64_t x, const Type* type) {
    const uint64_t top = 1ULL << ((type->bits - 1) & 63);
    const uint64_t sign = type->kind == 's' ? top : 0;
    return (int64_t)(((x & (2 * top - 1)) ^ sign) - sign);
}

// execute.c
void kernel_fault(const Warp* w, const Instruction* in, uint32_t lane, const char* format, ...)
    PRINTF_LIKE(4) __attribute__((noreturn));
const char* place_in_source(const Instruction* in);

// access.c. Checks each lane's access, and finds the simulator's copy of those bytes.
typedef enum { READ, WRITE, ATOMIC, ASYNC_START, ASYNC_END } Access;
void locate(Warp* w, Instruction* in, uint32_t mask, const Operand* address, bool shared, int bytes,
            Access access, char* where[32]);

uint64_t combine_values(const Instruction* in, uint64_t old, uint64_t x);  // as atom and redux do

// races.c
void races_begin_block(void);
void races_synchronize(uint32_t arrived, uint32_t released);  // masks of warps
void races_check(const Warp* w, const Instruction* in, uint32_t lane, uint32_t at, int bytes,
                 Access access);

// counters.c
void counters_add_kernel(const Kernel* kernel);
void count_shared(Instruction* in, uint32_t mask, const uint64_t* addresses, int bytes);
void count_global(Instruction* in, uint32_t mask, const uint64_t* addresses, int bytes);

// NOLINTBEGIN(clang-analyzer-optin.performance.Padding): the fields are in the tables' order
// An opcode, for the tables that each file of handlers keeps. `modifiers` lists all that it takes,
// and `kinds` those of the first type that this entry is for.
typedef struct {
    const char *name, *kinds;
    Handler* run;
    Unit unit;
    const char* modifiers;
    Company company;
} Opcode;
// NOLINTEND(clang-analyzer-optin.performance.Padding)

extern const Opcode arithmetic_opcodes[], access_opcodes[], warp_opcodes[], tensor_opcodes[],
    control_opcodes[];
