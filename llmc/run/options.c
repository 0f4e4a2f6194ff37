// The command line, and --help.
#include <ctype.h>

#include "flags.h"

static const char TRAIN_USAGE[] =
    "Trains a GPT at long context. Under mpirun, the ranks share the work.\n\n"
    "  ./train_gpt_cp -i book.txt -t 256 -b 16 -o runs/short\n"
    "  mpirun -np 2 ./train_gpt_cp -i book.txt -e runs/short -t 128K --cp 2 -x 2 -o runs/long\n"
    "  mpirun -np 4 ./train_gpt_cp -o runs/long --resume -x 10\n"
    "  mpirun -np 8 ./train_gpt_cp -e d12 -i shards -t 32K --cp 4 --ulysses 2 --tp 2 --sp";

static const char TEST_USAGE[] =
    "Checks the gradients of a layout against a reference run. It takes the trainer's flags, but\n"
    "starts from sharp weights, generates tokens if there is no -i, and runs one step unless -x\n"
    "asks for more. The exit status is 0 for a pass, 2 for a mismatch and 1 for an error.\n\n"
    "  mpirun -np 4 ./test_gpt_cp --cp 4 --cp-layout striped --window 100\n"
    "  mpirun -np 8 ./test_gpt_cp --heads 4 --cp 2 --cp-scheme ulysses --tp 2 --sp -x 10\n"
    "  ./train_gpt_cp -i book.txt -t 128K -x 1 --init sharp --dump-grads one.safetensors\n"
    "  mpirun -np 2 ./test_gpt_cp -i book.txt -t 128K --cp 2 --reference one.safetensors";

// A default that depends on other settings is shown without its parentheses. The caller frees it.
static char* shown_default(const Flag* f) {
    if (!flag_has_fixed_default(f)) {
        return text_format("%.*s", (int)strlen(f->default_value) - 2, f->default_value + 1);
    }
    return text_format("%s", f->kind == SWITCH ? "off" : f->default_value);
}

static void print_flag(const Flag* f) {
    enum { USAGE_WIDTH = 26, HELP_WIDTH = 68 };
    const char* next_line = "\n                            ";
    char letter[3] = "  ";
    if (f->letter && f->kind != SWITCH) {
        snprintf(letter, sizeof letter, "-%c", f->letter);
    }
    char* usage = text_format("%s --%s %s", letter, f->name, flag_argument(f));
    char* value = shown_default(f);
    const char* after_usage = strlen(usage) > USAGE_WIDTH ? next_line : "";
    const char* after_help = strlen(f->help) + strlen(value) > HELP_WIDTH ? next_line : "";
    say("  %-*s%s %s%s [%s]", USAGE_WIDTH, usage, after_usage, f->help, after_help, value);
    free(usage);
    free(value);
}

static void print_help(bool is_test) {
    say("%s", is_test ? TEST_USAGE : TRAIN_USAGE);
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        if (f->kind == HEADING) {
            say("\n%s", f->help);
        } else {
            print_flag(f);
        }
    }
    char* presets = options_preset_names();
    say("\nPresets\n  %s", presets);
    free(presets);
}

// The Levenshtein distance between the first `length` characters of `typed` and a flag's name.
static int edit_distance(const char* typed, int length, const char* name) {
    const int columns = (int)strlen(name);
    int row[columns + 1];
    for (int j = 0; j <= columns; j++) {
        row[j] = j;
    }
    for (int i = 0; i < length; i++) {
        int diagonal = row[0];
        row[0]++;
        for (int j = 1; j <= columns; j++) {
            const bool is_same = tolower((unsigned char)typed[i]) == name[j - 1];
            const int substituted = is_same ? diagonal : diagonal + 1;
            diagonal = row[j];
            row[j] = (int)min64(substituted, 1 + min64(row[j], row[j - 1]));
        }
    }
    return row[columns];
}

static const Flag* flag_of_word(const char* word) {
    if (word[0] != '-') {
        fail("'%s' is neither a flag nor the value of one; see --help", word);
    }
    const char* name = word + strspn(word, "-");
    const int length = (int)strcspn(name, "=");
    const Flag* nearest = NULL;
    int least = length / 3 + 1;
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        const bool is_short = f->letter && word[1] == f->letter && !word[2];
        if (is_short || (name == word + 2 && f == flag_find(name, length))) {
            return f;
        }
        if (f->name && edit_distance(name, length, f->name) < least) {
            least = edit_distance(name, length, f->name);
            nearest = f;
        }
    }
    if (nearest) {
        fail("unknown flag %s; did you mean --%s?", word, nearest->name);
    }
    fail("unknown flag %s; --help lists the flags", word);
}

// Sets one flag from the start of `words`, and returns the number of words that it used.
static int parse_flag(Config* config, const Flag* f, char** words) {
    const char* value = strchr(words[0], '=');
    int used = 1;
    if (value) {
        value++;
    } else if (f->kind == SWITCH && strcmp(words[0], "-y") != 0) {  // llm.c's -y takes 0 or 1
        value = "1";
    } else if (!words[1] || strncmp(words[1], "--", 2) == 0) {
        fail("%s needs a value: %s", words[0], f->kind == SWITCH ? "0|1" : flag_argument(f));
    } else {
        value = words[used++];
    }
    if (f->kind == PATHS && flag_is_given(config, f)) {
        fail("%s is given twice; list all its files after one %s", words[0], words[0]);
    }
    char* text;
    size_t length;
    FILE* joined = open_memstream(&text, &length);
    fputs(value, joined);
    while (f->kind == PATHS && words[used] && words[used][0] != '-') {  // a shell expanded a glob
        fprintf(joined, "\n%s", words[used++]);
    }
    fclose(joined);
    fail_on(flag_set(config, f, text));
    free(text);
    config->origins[f - FLAGS] = ORIGIN_GIVEN;
    return used;
}

static void write_shell_word(FILE* out, const char* word) {
    char* quoted = text_for_shell(word);
    fprintf(out, "%s%s", ftell(out) > 0 ? " " : "", quoted);
    free(quoted);
}

bool options_parse(Config* config, char** argv, bool is_test) {
    *config = (Config){.is_test = is_test, .x_bytes = sizeof(floatX)};
    config->origins = HOST_ALLOC(Origin, FLAGS_END - FLAGS);
    for (const Flag* f = FLAGS; f < FLAGS_END; f++) {
        if (flag_has_fixed_default(f)) {
            fail_on(flag_set(config, f, f->default_value));
        } else if (f->kind == INTEGER || f->kind == TOKENS) {
            *(int64_t*)((char*)config + f->offset) = UNSET;
        }
    }
    static size_t command_length;
    FILE* command = open_memstream(&config->command, &command_length);
    write_shell_word(command, argv[0]);
    for (char** words = argv + 1; *words;) {
        const Flag* f = flag_of_word(*words);
        const int used = parse_flag(config, f, words);
        if (f->role != PLANNED && f->letter != 'd') {
            for (int i = 0; i < used; i++) {
                write_shell_word(command, words[i]);
            }
        }
        words += used;
    }
    fclose(command);

    if (config->help) {
        print_help(is_test);
    } else if (config->version) {
        say("%s " VERSION " (" PRECISION_NAME ")", is_test ? "test_gpt_cp" : "train_gpt_cp");
    }
    return !config->help && !config->version;
}
