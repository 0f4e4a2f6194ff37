// Turns a kernel's PTX into decoded instructions. Calls are inlined, so there is no call stack:
// a callee's parameters are the caller's variables, in local memory.
#include <ctype.h>
#include <dlfcn.h>
#include <stdio.h>

#include "running.h"

enum { MAX_CALL_DEPTH = 32, MAX_VECTOR = 128 };

// A register, the registers name0 ... name<count - 1>, a variable's address or a label's place.
typedef struct {
    Token name;
    enum { REGISTER, ADDRESS, LABEL, BRANCH_TABLE } kind;
    int count;
    uint64_t value;
    bool is_predicate;
} Symbol;

typedef struct {
    Token label;
    int branch;
} Reference;

typedef struct {
    Module* module;
    Kernel* kernel;
    Symbol* symbols;  // a stack of scopes
    int symbol_count;
    Symbol* shared;  // the module's shared variables that this kernel names
    int shared_count;
    Reference* unresolved;
    int unresolved_count;
    int call_depth, dynamic_alignment;
    const SourceLine* source;
    struct Location {
        uint64_t file, line, column;
        const SourceLine* source;
    } * locations;  // every .loc so far
    int location_count;
} Parser;

static const Token end_of_function = {"<return>", 8};

static void parse_scope(Parser* p, const char** cursor, bool is_function);

// ---------------------------------------------------------------------------------------------
// Names

static void define(Parser* p, Symbol symbol) {
    *APPEND(p->symbols, p->symbol_count) = symbol;
}

static int constant(Parser* p, uint64_t value) {
    Kernel* k = p->kernel;
    for (int i = 0; i < k->constant_count; i++) {
        if (k->constants[i].value == value) {
            return k->constants[i].reg;
        }
    }
    *APPEND(k->constants, k->constant_count) = (Constant){k->registers, value};
    return k->registers++;
}

static uint64_t place(int* used, int bytes, int alignment) {
    *used = ROUND_UP(*used, alignment) + bytes;
    return *used - bytes;
}

static Symbol read_variable(Parser* p, const char** cursor, const Declaration* d) {
    Kernel* k = p->kernel;
    Symbol s = {next_token(cursor), ADDRESS};
    if (token_is(d->space, ".reg")) {
        s.kind = REGISTER;
        s.is_predicate = d->type->kind == 'p';
        if (accept_token(cursor, "<")) {
            s.count = (int)read_number(cursor, NULL);
            expect_token(cursor, ">");
        }
        s.value = place(&k->registers, MAX(s.count, 1), 1);
    } else if (!token_is(d->space, ".shared")) {
        s.value = LOCAL_WINDOW + place(&k->local_bytes, read_size(cursor, d), d->alignment);
    } else if (d->external) {
        p->dynamic_alignment = MAX(p->dynamic_alignment, d->alignment);
        s = (Symbol){s.name, REGISTER, 0, DYNAMIC_SHARED};
    } else {
        s.value = SHARED_BASE + place(&k->static_shared, read_size(cursor, d), d->alignment);
    }
    return s;
}

static Symbol find_in_module(Parser* p, Token name) {
    for (int i = 0; i < p->shared_count; i++) {
        if (same_token(p->shared[i].name, name)) {
            return p->shared[i];
        }
    }
    if (token_is(name, "%reserved_smem_offset_1")) {  // where cooperative_groups keeps its data
        p->kernel->uses_reserved_shared = true;
        return (Symbol){name, ADDRESS, 0, SHARED_BASE / 4};
    }
    Global* global = module_find(p->module, name);
    if (!global) {
        unreadable(name.text, "there is a name or special register that is not simulated");
    }
    const char* cursor = global->start;
    const Declaration d = read_declaration(&cursor);
    if (token_is(d.space, ".shared")) {
        const Symbol s = read_variable(p, &cursor, &d);
        return *APPEND(p->shared, p->shared_count) = s;
    }
    return (Symbol){name, ADDRESS, 0, module_variable(global)};
}

static Symbol find(Parser* p, Token name) {
    for (int i = p->symbol_count - 1; i >= 0; i--) {
        Symbol s = p->symbols[i];
        if (s.count == 0 && same_token(s.name, name)) {
            return s;
        }
        if (s.count > 0 && name.length > s.name.length &&
            memcmp(name.text, s.name.text, s.name.length) == 0) {
            char* end;
            const long number = strtol(name.text + s.name.length, &end, 10);
            if (end == name.text + name.length && number < s.count) {
                s.value += number;
                return s;
            }
        }
    }
    return find_in_module(p, name);
}

static void define_special_registers(Parser* p) {
    // The names of a row are consecutive registers.
    static const struct {
        int first;
        const char* names;
    } rows[] = {
        {SINK, "_"},
        {TID, "%tid.x %tid.y %tid.z %ntid.x %ntid.y %ntid.z"},
        {CTAID, "%ctaid.x %ctaid.y %ctaid.z %nctaid.x %nctaid.y %nctaid.z"},
        {LANEID, "%laneid %warpid"},
        {LANEMASK, "%lanemask_eq %lanemask_lt %lanemask_le %lanemask_gt %lanemask_ge"},
        {CLUSTERID, "%clusterid.x %clusterid.y %clusterid.z"},
        {NCLUSTERID, "%nclusterid.x %nclusterid.y %nclusterid.z"},
        {CLUSTER_CTAID, "%cluster_ctaid.x %cluster_ctaid.y %cluster_ctaid.z"},
        {CLUSTER_NCTAID, "%cluster_nctaid.x %cluster_nctaid.y %cluster_nctaid.z"},
        {CLUSTER_CTARANK, "%cluster_ctarank %cluster_nctarank %is_explicit_cluster"},
        {SMID, "%smid %nsmid %gridid"},
        {CLOCK, "%clock %clock_hi"},
        {CLOCK, "%clock64"},
        {CLOCK, "%globaltimer"},
        {CLOCK, "%globaltimer_lo %globaltimer_hi"},
        {GRID_WORKSPACE, "%envreg1 %envreg2"},
        {DYNAMIC_SHARED_SIZE, "%dynamic_smem_size %total_smem_size"},
    };
    for (int i = 0; i < COUNT(rows); i++) {
        const char* cursor = rows[i].names;
        for (int reg = rows[i].first; *cursor; reg++) {
            define(p, (Symbol){next_token(&cursor), REGISTER, 0, reg});
        }
    }
    define(p, (Symbol){{"WARP_SZ", 7}, ADDRESS, 0, 32});
    p->kernel->registers = SPECIAL_REGISTERS;
}

// ---------------------------------------------------------------------------------------------
// Instructions

static int read_register(Parser* p, const char** cursor, const Type* type, Operand* operand) {
    const Token t = peek_token(*cursor);
    if (t.text[0] == '-' || isdigit((unsigned char)t.text[0])) {
        return constant(p, read_number(cursor, type));
    }
    const Symbol s = find(p, next_token(cursor));
    operand->is_predicate = s.is_predicate;
    return s.kind == REGISTER ? (int)s.value : constant(p, s.value);
}

static Operand read_operand(Parser* p, const char** cursor, const Type* type) {
    Operand o = {.negated = accept_token(cursor, "!")};
    const bool is_address = o.is_address = accept_token(cursor, "[");
    const bool is_vector = accept_token(cursor, "{");
    int all[MAX_VECTOR];
    do {
        all[o.count] = read_register(p, cursor, type, &o);
    } while (++o.count < MAX_VECTOR && accept_token(cursor, is_vector ? "," : "|"));
    if (is_address && (accept_token(cursor, "+") || token_is(peek_token(*cursor), "-"))) {
        o.offset = (int64_t)read_number(cursor, NULL);
    }
    // [map, {coordinates}] is read as two operands.
    if (is_vector || (is_address && !token_is(peek_token(*cursor), ","))) {
        expect_token(cursor, is_address ? "]" : "}");
    }
    o.reg = all[0];
    o.all = o.count > 1 ? duplicate(all, o.count * sizeof(int)) : NULL;
    return o;
}

static Instruction* emit(Parser* p, const char* text, Operand guard, Token opcode) {
    Instruction* in = APPEND(p->kernel->code, p->kernel->length);
    *in = (Instruction){.guard = guard, .text = text, .source = p->source};
    char name[256];
    snprintf(name, sizeof name, "%.*s", opcode.length, opcode.text);
    const char* unknown = decode(in, name);
    if (unknown) {
        fault("'%s' is not simulated, in %s at %s", unknown, p->kernel->name, place_in_source(in));
    }
    return in;
}

static void emit_branch(Parser* p, const char* text, Operand guard, Token label) {
    emit(p, text, guard, (Token){"bra", 3});
    *APPEND(p->unresolved, p->unresolved_count) = (Reference){label, p->kernel->length - 1};
}

// Gives the callee's names for a list of results or arguments to the caller's variables.
static void bind(Parser* p, const char** caller, const char** callee, int first_bound) {
    const bool has_list = accept_token(caller, "(");
    if (accept_token(callee, "(")) {
        while (!accept_token(callee, ")")) {
            read_declaration(callee);
            const int bound = p->symbol_count;
            p->symbol_count = first_bound;  // the callee's names must not hide the caller's
            Symbol s = find(p, next_token(caller));
            p->symbol_count = bound;
            s.name = next_token(callee);
            s.count = 0;
            define(p, s);
            *callee += strcspn(*callee, ",)");
            accept_token(callee, ",");
            accept_token(caller, ",");
        }
    }
    if (has_list) {
        expect_token(caller, ")");
    }
    accept_token(caller, ",");
}

// NOLINTNEXTLINE(misc-no-recursion)
static void inline_call(Parser* p, const char** cursor, const char* text, Operand guard) {
    const char* name = token_is(peek_token(*cursor), "(") ? strchr(*cursor, ')') + 1 : *cursor;
    accept_token(&name, ",");
    const Global* function = module_find(p->module, peek_token(name));
    if (!function || guard.count || p->call_depth == MAX_CALL_DEPTH) {
        unreadable(text, "an indirect, predicated or recursive call is not simulated");
    }
    const char* callee = function->start;
    if (token_is(peek_token(callee), ".extern")) {  // such as a failed assert: a fault if reached
        Instruction* in = emit(p, function->name.text, guard, (Token){"call", 4});
        while (token_is(function->name, "vprintf") && in->operands < 3) {
            *cursor += strcspn(*cursor, in->operands < 2 ? "(" : ",") + 1;
            in->operand[in->operands++] = read_operand(p, cursor, NULL);
        }
        *cursor = strchr(*cursor, ';');
        return;
    }
    while (peek_token(callee).text[0] == '.') {
        next_token(&callee);
    }
    const int outer = p->symbol_count;
    bind(p, cursor, &callee, outer);
    next_token(cursor);
    accept_token(cursor, ",");
    next_token(&callee);
    bind(p, cursor, &callee, outer);
    callee = strchr(callee, '{') + 1;
    p->call_depth++;
    parse_scope(p, &callee, true);
    p->call_depth--;
    p->symbol_count = outer;
}

static void emit_indexed_branch(Parser* p, const char** cursor, const char* text, Operand guard) {
    Instruction* in = emit(p, text, guard, (Token){"brx", 3});
    in->operand[in->operands++] = read_operand(p, cursor, NULL);
    expect_token(cursor, ",");
    const int index = p->kernel->length - 1;
    const char* table = (const char*)find(p, next_token(cursor)).value;
    do {
        emit_branch(p, text, (Operand){0}, next_token(&table));
    } while (accept_token(&table, ","));
    p->kernel->code[index].target = p->kernel->length;
}

// NOLINTNEXTLINE(misc-no-recursion)
static void parse_instruction(Parser* p, const char** cursor) {
    const char* text = peek_token(*cursor).text;
    const Operand guard = accept_token(cursor, "@") ? read_operand(p, cursor, NULL) : (Operand){0};
    const Token opcode = next_token(cursor);
    const Token base = {opcode.text, MIN((int)strcspn(opcode.text, "."), opcode.length)};
    if (token_is(base, "bra")) {
        emit_branch(p, text, guard, next_token(cursor));
    } else if (token_is(base, "brx")) {
        emit_indexed_branch(p, cursor, text, guard);
    } else if (token_is(base, "ret")) {
        emit_branch(p, text, guard, end_of_function);
    } else if (token_is(base, "call")) {
        inline_call(p, cursor, text, guard);
    } else {
        Instruction* in = emit(p, text, guard, opcode);
        const Type* type = in->type[in->type[1] != NULL];
        while (in->operands < MAX_OPERANDS && !token_is(peek_token(*cursor), ";")) {
            in->operand[in->operands++] = read_operand(p, cursor, type);
            accept_token(cursor, "]");
            accept_token(cursor, ",");
        }
    }
    expect_token(cursor, ";");
}

// ---------------------------------------------------------------------------------------------
// Scopes and kernels

static struct Location read_position(const char** cursor) {
    struct Location position = {0};
    position.file = read_number(cursor, NULL);
    position.line = read_number(cursor, NULL);
    position.column = read_number(cursor, NULL);
    return position;
}

// inlined_at names the position of an earlier .loc, which in turn may have been inlined.
static const SourceLine* find_caller(const Parser* p, const char* cursor) {
    static const char KEYWORD[] = "inlined_at";
    cursor = memmem(cursor, strcspn(cursor, "\n"), KEYWORD, strlen(KEYWORD));
    if (!cursor) {
        return NULL;
    }
    cursor += strlen(KEYWORD);
    const struct Location at = read_position(&cursor);
    for (int i = p->location_count - 1; i >= 0; i--) {
        const struct Location* l = &p->locations[i];
        if (l->file == at.file && l->line == at.line && l->column == at.column) {
            return l->source;
        }
    }
    return NULL;
}

// Lines inside the toolkit's headers are put down to the line that called them.
static void read_location(Parser* p, const char** cursor) {
    struct Location l = read_position(cursor);
    const char* path = l.file < (uint64_t)p->module->file_count ? p->module->files[l.file] : NULL;
    l.source = find_caller(p, *cursor);
    if (path && l.line > 0 && !strstr(path, "/bin/../")) {
        l.source = duplicate(&(SourceLine){path, (int)l.line, l.source}, sizeof(SourceLine));
    }
    p->source = l.source ? l.source : p->source;
    *APPEND(p->locations, p->location_count) = l;
    *cursor += strcspn(*cursor, "\n");
}

static void resolve_labels(Parser* p, int first_symbol, int first_reference) {
    int kept = first_reference;
    for (int r = first_reference; r < p->unresolved_count; r++) {
        const Reference reference = p->unresolved[r];
        int s = first_symbol;
        while (s < p->symbol_count && !same_token(p->symbols[s].name, reference.label)) {
            s++;
        }
        if (s < p->symbol_count) {
            p->kernel->code[reference.branch].target = (int)p->symbols[s].value;
        } else {
            p->unresolved[kept++] = reference;
        }
    }
    p->unresolved_count = kept;
}

// NOLINTNEXTLINE(misc-no-recursion)
static void parse_scope(Parser* p, const char** cursor, bool is_function) {
    const int first_symbol = p->symbol_count;
    const int first_reference = p->unresolved_count;
    while (!accept_token(cursor, "}")) {
        const char* after = *cursor;
        const Token t = next_token(&after);
        if (accept_token(cursor, "{")) {
            parse_scope(p, cursor, false);
        } else if (accept_token(cursor, ".loc")) {
            read_location(p, cursor);
        } else if (token_is(t, ".pragma") || token_is(t, ";")) {
            *cursor = strchr(t.text, ';') + 1;
        } else if (t.text[0] == '.') {
            const Declaration d = read_declaration(cursor);
            do {
                define(p, read_variable(p, cursor, &d));
            } while (accept_token(cursor, ","));
        } else if (accept_token(&after, ":")) {
            const bool is_table = accept_token(&after, ".branchtargets");
            define(p, is_table ? (Symbol){t, BRANCH_TABLE, 0, (uint64_t)after}
                               : (Symbol){t, LABEL, 0, p->kernel->length});
            *cursor = is_table ? strchr(after, ';') : after;
        } else {
            parse_instruction(p, cursor);
        }
    }
    if (is_function) {
        define(p, (Symbol){end_of_function, LABEL, 0, p->kernel->length});
    }
    resolve_labels(p, first_symbol, first_reference);
    p->symbol_count = first_symbol;
}

static void parse_directive(Kernel* k, const char** cursor) {
    const Token t = next_token(cursor);
    if (token_is(t, ".pragma")) {
        *cursor = strchr(*cursor, ';') + 1;
        return;
    }
    int numbers[3] = {1, 1, 1};
    for (int i = 0; i < 3 && isdigit((unsigned char)peek_token(*cursor).text[0]); i++) {
        numbers[i] = (int)read_number(cursor, NULL);
        accept_token(cursor, ",");
    }
    if (token_is(t, ".maxntid") || token_is(t, ".reqntid")) {
        k->max_threads = MIN(k->max_threads, numbers[0] * numbers[1] * numbers[2]);
        k->has_thread_bound = true;
        if (token_is(t, ".reqntid")) {
            memcpy(k->required_block, numbers, sizeof numbers);
        }
    } else if (token_is(t, ".reqnctapercluster")) {
        memcpy(k->required_cluster, numbers, sizeof numbers);
    } else if (token_is(t, ".minnctapersm")) {
        k->min_blocks = numbers[0];
    } else if (token_is(t, ".maxnreg")) {
        k->max_registers = numbers[0];
    } else if (!token_is(t, ".explicitcluster") && !token_is(t, ".maxclusterrank")) {
        unreadable(t.text, "there is a directive that is not simulated");
    }
}

static void parse_signature(Parser* p, const char** cursor) {
    Kernel* k = p->kernel;
    for (bool more = accept_token(cursor, "("); more && !accept_token(cursor, ")");) {
        const Declaration d = read_declaration(cursor);
        const Token name = next_token(cursor);
        const int bytes = read_size(cursor, &d);
        const uint64_t offset = place(&k->parameter_bytes, bytes, d.alignment);
        *APPEND(k->parameters, k->parameter_count) = (Parameter){(int)offset, bytes};
        define(p, (Symbol){name, ADDRESS, 0, PARAMETER_WINDOW + offset});
        accept_token(cursor, ",");
    }
    while (!accept_token(cursor, "{")) {
        parse_directive(k, cursor);
    }
}

// Without its return type and its parameters.
static const char* readable_name(const char* symbol) {
    char* (*demangle)(const char*, char*, size_t*, int*) =
        dlsym(dlopen("libstdc++.so.6", RTLD_LAZY), "__cxa_demangle");
    char* name = demangle ? demangle(symbol, NULL, NULL, NULL) : NULL;
    if (!name) {
        return strndup(symbol, 100);
    }
    int end = (int)strlen(name);
    for (int depth = 0; end > 0;) {
        end--;
        depth += (name[end] == ')') - (name[end] == '(');
        if (depth == 0) {
            break;
        }
    }
    name[MIN(end, 100)] = 0;
    return strncmp(name, "void ", 5) == 0 ? name + 5 : name;
}

static void analyse(Kernel* k) {
    for (Instruction* in = k->code; in < k->code + k->length; in++) {
        if (in->unit == CONTROL && in + 1 < k->code + k->length) {
            in[1].is_join = k->code[in->target].is_join = true;
        }
        in->is_join |= in->company != ALONE;
        if (in->is_move && (in->operand[1].reg == CLOCK || in->operand[1].reg == CLOCK_HIGH)) {
            in->run = read_clock;
        }
        const bool is_strong = in->strength != WEAK;
        k->has_fences |= in->run == memory_fence;
        k->has_bulk_copies |= HAS(in, bulk);
        k->orders_memory |= k->has_fences || (is_strong && (HAS(in, release) || HAS(in, acq_rel)));
        k->can_signal |= (is_strong && !HAS(in, shared)) || HAS(in, reduce);
        k->can_wait |= is_strong || HAS(in, bulk) || HAS(in, arrive);
    }
    wgmma_analyse(k);
}

Kernel* kernel_load(Module* module, const char* symbol) {
    Kernel* k = zeroed(sizeof(Kernel));
    k->name = readable_name(symbol);
    k->architecture = module->architecture;
    k->max_threads = 1024;
    k->hardware_registers =
        module->machine_code ? machine_code_registers(module->machine_code, symbol) : 0;
    const Global* entry = module_find(module, (Token){symbol, (int)strlen(symbol)});
    if (!entry) {
        fault("the PTX has no kernel %s", k->name);
    }

    Parser p = {.module = module, .kernel = k, .dynamic_alignment = 16};
    const char* cursor = entry->name.text + entry->name.length;
    define_special_registers(&p);
    parse_signature(&p, &cursor);
    parse_scope(&p, &cursor, true);
    emit(&p, "ret;", (Operand){0}, (Token){"exit", 4});
    if (p.unresolved_count > 0) {
        unreadable(p.unresolved[0].label.text, "there is a branch to no label");
    }
    k->dynamic_shared_at = SHARED_BASE + ROUND_UP(k->static_shared, p.dynamic_alignment);
    k->local_bytes = ROUND_UP(k->local_bytes, 16);
    analyse(k);
    counters_add_kernel(k);
    free(p.symbols);
    free(p.shared);
    free(p.unresolved);
    return k;
}
