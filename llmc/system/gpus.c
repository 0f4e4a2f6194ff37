#include "gpus.h"

#include <ctype.h>
#include <stdio.h>

// The first match wins.
static const GpuModel MODELS[] = {
    {"A100", 80, 312, 19.5, 300},   {"A800", 80, 312, 19.5, 200},    {"H100 PCIe", 80, 756, 51, 64},
    {"H100 NVL", 94, 835, 60, 64},  {"H100", 80, 989, 67, 450},      {"H200 NVL", 141, 835, 60, 64},
    {"H200", 141, 989, 67, 450},    {"GH200", 96, 989, 67, 450},     {"B200", 180, 2250, 75, 900},
    {"L40S", 48, 362, 91.6, 32},    {"L4", 24, 121, 30.3, 32},       {"A10", 24, 125, 31.2, 32},
    {"RTX 3090", 24, 71, 35.6, 32}, {"RTX 4090", 24, 165, 82.6, 32},
};

// Whether `text` starts with these words, whole: an A10 is no A100.
static bool starts_with(const char* text, const char* words) {
    for (; *words; words++) {
        if (*words == ' ') {
            text += *text && strchr(" -", *text);
        } else if (tolower((unsigned char)*text++) != tolower(*words)) {
            return false;
        }
    }
    return strchr(" -", *text);
}

// A laptop's chip and a MIG slice have only the name in common.
const GpuModel* gpu_model(const char* name) {
    for (int i = 0; i < COUNT(MODELS) && !strstr(name, "Laptop") && !strstr(name, "MIG"); i++) {
        for (const char* at = name; *at; at++) {
            if ((at == name || at[-1] == ' ') && starts_with(at, MODELS[i].name)) {
                return &MODELS[i];
            }
        }
    }
    return NULL;
}

const char* gpu_model_names(void) {
    static char names[256];
    for (int i = 0, at = 0; i < COUNT(MODELS); i++) {
        at += snprintf(names + at, sizeof names - at, "%s%s", i ? ", " : "", MODELS[i].name);
    }
    return names;
}
