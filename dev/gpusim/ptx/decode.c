// Splits an opcode such as ld.shared.v4.f32 into its handler, types and modifiers. Every part must
// be one that the handler's table lists, so that nothing is ever silently misread.
#include "ptx.h"

static const Type types[] = {
    {"b8", 'b', 8},   {"b16", 'b', 16},         {"b32", 'b', 32},
    {"b64", 'b', 64}, {"u8", 'u', 8},           {"u16", 'u', 16},
    {"u32", 'u', 32}, {"u64", 'u', 64},         {"s8", 's', 8},
    {"s16", 's', 16}, {"s32", 's', 32},         {"s64", 's', 64},
    {"f16", 'f', 16}, {"f16x2", 'f', 16, true}, {"bf16", 'f', 16, false, true},
    {"f32", 'f', 32}, {"tf32", 'f', 32},        {"bf16x2", 'f', 16, true, true},
    {"f64", 'f', 64}, {"pred", 'p', 1},
};

#define X(name) #name,
static const char* const modifier_names[] = {MODIFIERS(X)};
#undef X
_Static_assert(MODIFIER_COUNT <= 128, "the modifiers are the bits of one word");

const Type* type_named(const char* name) {
    for (int i = 0; i < COUNT(types); i++) {
        if (strcmp(types[i].name, name) == 0) {
            return &types[i];
        }
    }
    return NULL;
}

static bool is_listed(const char* list, const char* word) {
    const size_t length = strlen(word);
    for (const char* at = list; at && (at = strstr(at, word)); at += length) {
        if ((at == list || at[-1] == ' ') && (at[length] == ' ' || at[length] == 0)) {
            return true;
        }
    }
    return false;
}

static const char* apply(Instruction* in, const Opcode* opcode, char* const* parts, int count) {
    in->run = opcode->run;
    in->unit = opcode->unit;
    in->company = opcode->company;
    in->modifiers = 0;
    for (int i = 0; i < count; i++) {
        if (!is_listed(opcode->modifiers, parts[i])) {
            return parts[i];
        }
        for (int m = 0; m < MODIFIER_COUNT; m++) {
            const size_t length = strcspn(parts[i], ":");  // shared::cta is shared
            if (strncmp(modifier_names[m], parts[i], length) == 0 && !modifier_names[m][length]) {
                in->modifiers |= (unsigned __int128)1 << m;
            }
        }
    }
    return NULL;
}

const char* decode(Instruction* in, char* opcode) {
    static const Opcode* const tables[] = {arithmetic_opcodes, access_opcodes, warp_opcodes,
                                           tensor_opcodes, control_opcodes};
    const char* name = strsep(&opcode, ".");
    char* parts[32];
    int part_count = 0;
    int type_count = 0;
    for (char* part; part_count < COUNT(parts) && (part = strsep(&opcode, "."));) {
        if (type_named(part) && type_count < COUNT(in->type)) {
            in->type[type_count++] = type_named(part);
        } else {
            parts[part_count++] = part;
        }
    }

    const char* unknown = name;
    for (int t = 0; t < COUNT(tables); t++) {
        for (const Opcode* o = tables[t]; o->name; o++) {
            const bool fits = !o->kinds || (in->type[0] && strchr(o->kinds, in->type[0]->kind));
            if (is_listed(o->name, name) && fits && !(unknown = apply(in, o, parts, part_count))) {
                return NULL;
            }
        }
    }
    return unknown;
}
