// The models that -e names.
#include <jansson.h>

#include "config.h"

// clang-format off
// A preset is a name and its flags. Those from qwen3-0.6b on have the shapes of published models.
#define LLAMA_3 "arch=llama kv-heads=8 vocab=128256 rope-theta=500000 "
#define LLAMA_3_2 LLAMA_3 "rope-scaling=llama3 rope-factor=32 rope-length=8192 "
#define QWEN_3 "arch=qwen3 kv-heads=8 head-size=128 vocab=151936 rope-theta=1e6 norm-eps=1e-6 "
static const struct {
    const char *name, *flags;
} PRESETS[] = {
    {"tiny",        "layers=2 channels=128 heads=2 vocab=256"},
    {"d6",          "layers=6 channels=384 heads=6 vocab=50257"},
    {"d12",         "layers=12 channels=768 heads=12 vocab=50257"},
    {"d24",         "layers=24 channels=1024 heads=16 vocab=50257"},
    {"d36",         "layers=36 channels=1280 heads=20 vocab=50257"},
    {"d48",         "layers=48 channels=1600 heads=25 vocab=50257"},
    {"qwen3-0.6b",  QWEN_3 "layers=28 channels=1024 heads=16 hidden=3072"},
    {"qwen3-8b",    QWEN_3 "layers=36 channels=4096 heads=32 hidden=12288 untied=1"},
    {"llama3.2-1b", LLAMA_3_2 "layers=16 channels=2048 heads=32 hidden=8192"},
    {"llama3.2-3b", LLAMA_3_2 "layers=28 channels=3072 heads=24 hidden=8192"},
    {"llama3-8b",   LLAMA_3 "layers=32 channels=4096 heads=32 hidden=14336 untied=1"},
};
// clang-format on

json_t* options_preset(const char* name) {
    for (int i = 0; i < COUNT(PRESETS); i++) {
        if (strcmp(name, PRESETS[i].name) != 0) {
            continue;
        }
        json_t* preset = json_object();
        char* flags = text_format("%s", PRESETS[i].flags);
        for (char* rest = flags; rest;) {
            const char* flag = strsep(&rest, "=");
            metadata_set(preset, flag, "%s", strsep(&rest, " "));
        }
        free(flags);
        return preset;
    }
    return NULL;
}

bool options_apply_preset(Config* config) {
    json_t* preset = options_preset(config->source);
    const bool is_preset = preset;
    const char* flag;
    json_t* value;
    json_object_foreach(preset, flag, value) {
        fail_on(options_set(config, flag, json_string_value(value)));
    }
    json_decref(preset);
    return is_preset;
}

char* options_preset_names(void) {
    char* names;
    size_t length;
    FILE* out = open_memstream(&names, &length);
    for (int i = 0; i < COUNT(PRESETS); i++) {
        fprintf(out, "%s%s", i > 0 ? ", " : "", PRESETS[i].name);
    }
    fclose(out);
    return names;
}
