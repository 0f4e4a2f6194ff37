// Every function that the real libraries export and that has no stand-in stops the run by name.
// The build lists them in calls.h, and a stand-in overrides its weak symbol.
#include "../sim.h"

#define CALL(name)                                                \
    __attribute__((weak, visibility("default"))) void name(void); \
    void name(void) {                                             \
        sim_lock();                                               \
        fault("%s is not simulated", #name);                      \
    }

#include "calls.h"
