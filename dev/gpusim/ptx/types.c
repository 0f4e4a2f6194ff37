// The types that an opcode or a declaration can name.
#include "ptx.h"

static const Type types[] = {
    {"b8", 'b', 8},
    {"b16", 'b', 16},
    {"b32", 'b', 32},
    {"b64", 'b', 64},
    {"u8", 'u', 8},
    {"u16", 'u', 16},
    {"u32", 'u', 32},
    {"u64", 'u', 64},
    {"s8", 's', 8},
    {"s16", 's', 16},
    {"s32", 's', 32},
    {"s64", 's', 64},
    {"f16", 'f', 16},
    {"f16x2", 'f', 16, true},
    {"bf16", 'f', 16, false, true},
    {"f32", 'f', 32},
    {"tf32", 'f', 32},
    {"bf16x2", 'f', 16, true, true},
    {"f64", 'f', 64},
    {"pred", 'p', 1},
    // Kinds of their own, so that only the handlers that know these types get them.
    {"u16x2", 'U', 16, true},
    {"s16x2", 'S', 16, true},
    {"e4m3x2", 'e', 8, true},
    {"e5m2x2", 'e', 8, true},
    {"e4m3", 'e', 8},
    {"e5m2", 'e', 8},
};

const Type* type_named(const char* name) {
    for (int i = 0; i < COUNT(types); i++) {
        if (strcmp(types[i].name, name) == 0) {
            return &types[i];
        }
    }
    return NULL;
}
