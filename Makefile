# make [DEVICE=cpu] [PRECISION=bf16|fp32]   build train_gpt_cp and test_gpt_cp; installs nothing
# make demo [DATA=file]                     train up to 128K context under mpirun
# make test                                 the tests (test-long: the slow ones at 128K)
# make lint, make format, make bench, make clean
#
# CPU_FLAGS=...   the instruction set, by default this machine's
# ONEDNN=0        the built-in matrix products, even where oneDNN is installed
# ONEDNN_DIR=...  the prefix that holds oneDNN, by default that of MPICC (mpicc)

DEVICE ?= cpu
CPU_NATIVE := $(if $(filter arm64 aarch64,$(shell uname -m)),-mcpu=native,-march=native)
CPU_FLAGS ?= $(CPU_NATIVE)
MPICC ?= mpicc
CFLAGS ?= -O3 -g
PYTHON ?= python3

# $(call compiles,header,flags) is "yes" if a program with that header builds.
compiles = $(shell echo 'int main(void) { return 0; }' | \
    $(MPICC) -include $(1) -x c - -o /dev/null $(2) >/dev/null 2>&1 && echo yes)

CPU_MACROS := $(shell $(MPICC) $(CPU_FLAGS) -dM -E -x c /dev/null 2>/dev/null | grep __AVX512)
PRECISION ?= $(if $(findstring __AVX512BF16__,$(CPU_MACROS)),bf16,fp32)

ifneq ($(DEVICE),cpu)
$(error DEVICE=$(DEVICE) is not available: this release has only the CPU back end, DEVICE=cpu)
endif
ifeq ($(filter bf16 fp32,$(PRECISION)),)
$(error PRECISION must be bf16 or fp32, not '$(PRECISION)')
endif

# Beside mpicc, as in a conda environment: libraries from two toolchains do not mix.
ONEDNN_DIR ?= $(patsubst %/bin/mpicc,%,$(shell command -v $(MPICC)))
ifneq ($(filter-out /usr/include/%,$(wildcard $(ONEDNN_DIR)/include/dnnl.h)),)
PREFIX_CFLAGS := -isystem $(ONEDNN_DIR)/include
PREFIX_LIBS := -L$(ONEDNN_DIR)/lib -Wl,-rpath,$(ONEDNN_DIR)/lib
endif
ifndef ONEDNN
ONEDNN := $(if $(call compiles,dnnl.h,$(PREFIX_CFLAGS) $(PREFIX_LIBS) -ldnnl),1,0)
endif

BUILD ?= build/$(DEVICE)-$(PRECISION)
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wno-missing-field-initializers
DEFINES := -I. -D_GNU_SOURCE $(if $(filter bf16,$(PRECISION)),-DPRECISION_BF16) \
    $(if $(filter 1,$(ONEDNN)),-DHAVE_ONEDNN)
COMPILE := $(MPICC) -std=gnu11 $(CFLAGS) $(CPU_FLAGS) -fopenmp -fno-math-errno -ffp-contract=fast \
    $(WARNINGS) $(DEFINES) $(PREFIX_CFLAGS)
LIBS := $(PREFIX_LIBS) $(LDFLAGS) $(if $(filter 1,$(ONEDNN)),-ldnnl) -lm

LIBRARY := $(patsubst %.c,$(BUILD)/%.o,$(wildcard llmc/*.c llmc/cp/*.c llmc/$(DEVICE)/*.c))
PROGRAMS := train_gpt_cp test_gpt_cp
DEV_PROGRAMS := $(patsubst %.c,$(BUILD)/%,$(wildcard dev/tests/*.c dev/bench/*.c))

.PHONY: all programs dev-programs demo test test-long test-gpusim bench lint format clean FORCE
.SECONDARY:

all: programs
	@for program in $(PROGRAMS); do ln -sf $(BUILD)/$$program $$program; done
	@echo "built ./train_gpt_cp and ./test_gpt_cp ($(DEVICE), $(PRECISION))"

programs: $(addprefix $(BUILD)/,$(PROGRAMS))
dev-programs: $(DEV_PROGRAMS)

$(BUILD)/train_gpt_cp: $(BUILD)/train_gpt_cp.o $(LIBRARY)
	@$(COMPILE) $^ $(LIBS) -o $@

$(BUILD)/test_gpt_cp $(DEV_PROGRAMS): %: %.o $(BUILD)/dev/reference/gpt64.o $(LIBRARY)
	@$(COMPILE) $^ $(LIBS) -o $@

define compile
@mkdir -p $(@D)
@echo "cc $<"
@$(COMPILE) -MMD -MP -x c -c $< -o $@
endef

$(BUILD)/%.o: %.c $(BUILD)/flags
	$(compile)

$(BUILD)/%.o: %.cu $(BUILD)/flags
	$(compile)

# Changes when the compiler, the flags or the processor do, and so rebuilds everything.
$(BUILD)/flags: FORCE
	@test -n "$(call compiles,mpi.h,-fopenmp)" || { \
	    echo "error: '$(MPICC) -fopenmp' cannot build a program: Open MPI or a C compiler with" \
	        "OpenMP is missing. 'scripts/setup.sh' installs them, or lists the packages." >&2; \
	    exit 1; }
	@mkdir -p $(@D)
	@{ echo "$(COMPILE) $(LIBS)"; command -v $(MPICC); \
	    $(MPICC) $(CPU_FLAGS) -dM -E -x c /dev/null | sort; } >$@.new
	@if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; test $(ONEDNN) = 1 || \
	    echo "note: building without oneDNN (libdnnl-dev); the built-in matrix products serve"; fi

include llmc/cuda/toolkit.mk dev/gpusim/gpusim.mk

demo:
	@scripts/setup.sh run scripts/demo.sh "$(DATA)"

test:
	@scripts/setup.sh test $(PYTHON) dev/tests/run.py test $(ONLY)

test-long test-gpusim: test-%:
	@scripts/setup.sh test $(PYTHON) dev/tests/run.py $* $(ONLY)

bench:
	@scripts/setup.sh test $(PYTHON) dev/bench/step.py $(ARGS)

lint:
	@scripts/setup.sh lint dev/lint.sh

format:
	@scripts/setup.sh lint dev/lint.sh --fix

clean:
	rm -rf build $(PROGRAMS)

-include $(wildcard $(BUILD)/*.d $(BUILD)/*/*.d $(BUILD)/*/*/*.d $(GPUSIM)/*.d $(GPUSIM)/*/*.d)
