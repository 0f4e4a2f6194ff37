# The CPU build. The two top-level .cu files are compiled as C.

CPU_FLAGS ?= $(CPU_NATIVE)
CPU_MACROS := $(shell $(MPICC) $(CPU_FLAGS) -dM -E -x c /dev/null 2>/dev/null | grep __AVX512)
PRECISION ?= $(if $(findstring __AVX512BF16__,$(CPU_MACROS)),bf16,fp32)

# Beside mpicc, as in a conda environment: libraries from two toolchains do not mix.
ONEDNN_DIR ?= $(patsubst %/bin/mpicc,%,$(shell command -v $(MPICC)))
ifneq ($(filter-out /usr/include/%,$(wildcard $(ONEDNN_DIR)/include/dnnl.h)),)
PREFIX_CFLAGS := -isystem $(ONEDNN_DIR)/include
PREFIX_LIBS := -L$(ONEDNN_DIR)/lib -Wl,-rpath,$(ONEDNN_DIR)/lib
endif
ifndef ONEDNN
ONEDNN := $(if $(call compiles,dnnl.h,$(PREFIX_CFLAGS) $(PREFIX_LIBS) -ldnnl),1,0)
endif

SOURCES := $(wildcard llmc/mpi/*.c llmc/cpu/*.c)
COMPILE_C := $(MPICC) -std=gnu11 $(CFLAGS) $(CPU_FLAGS) -fopenmp -fno-math-errno -ffp-contract=fast \
    $(WARNINGS) $(DEFINES) $(if $(filter 1,$(ONEDNN)),-DHAVE_ONEDNN) $(PREFIX_CFLAGS)
COMPILE_CU := $(COMPILE_C) -x c
LINK := $(COMPILE_C)
LIBS := $(PREFIX_LIBS) $(LDFLAGS) $(if $(filter 1,$(ONEDNN)),-ldnnl) -lm
FINGERPRINT := command -v $(MPICC); $(MPICC) $(CPU_FLAGS) -dM -E -x c /dev/null | sort

toolchain: mpi
	@test $(ONEDNN) = 1 -o -e $(BUILD)/flags || \
	    echo "note: building without oneDNN (libdnnl-dev); the built-in matrix products serve"
