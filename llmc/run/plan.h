// --plan: every way to spread a run over its ranks, best first. Memory and bytes sent come from
// the code that a run uses, and are exact. Time comes from a rough model, in plan.c.
#pragma once

#include "llmc/cp.h"
#include "llmc/mesh.h"
#include "report.h"

// What the model needs on one rank of a mesh that is not connected. Nothing may be allocated.
typedef ModelSize MeasureModel(const Options* o, Mesh* mesh);

void plan_print(const Options* o, MeasureModel* measure);

// Ends the job, which needs `bytes` on a rank, with the best layout that would fit.
void plan_refuse(const Options* o, MeasureModel* measure, int64_t bytes) __attribute__((noreturn));
