# The CUDA build. Without a GPU in sight, as on a login node, it is for A100 and H100; the PTX that
# goes with each lets the driver compile for any later GPU.

ARCHITECTURES := $(subst .,,$(or $(GPU_COMPUTE_CAPABILITY),$(VISIBLE_GPUS),80 90))
WITHOUT_BF16 := $(filter 5% 6% 7%,$(ARCHITECTURES))
PRECISION ?= $(if $(WITHOUT_BF16),fp32,bf16)

OTHER_RANKS := $(wildcard llmc/mpi/*.c) llmc/cuda/comm.c
SOURCES := $(filter-out $(if $(NO_MULTI_GPU),$(OTHER_RANKS),llmc/cuda/alone.c) \
    $(if $(filter fp32,$(PRECISION)),llmc/cuda/flash/%),\
    $(wildcard llmc/mpi/*.c llmc/cuda/*.c llmc/cuda/*.cu llmc/cuda/flash/*.cu))

comma := ,
CODE := $(foreach a,$(ARCHITECTURES),-gencode arch=compute_$(a)$(comma)code=sm_$(a) \
    -gencode arch=compute_$(a)$(comma)code=compute_$(a))
COMPILE_C := $(CC) -std=gnu11 $(CFLAGS) -fopenmp $(WARNINGS) $(DEFINES) $(CUDA_INCLUDES) \
    $(if $(NO_MULTI_GPU),,$(MPI_INCLUDES))
COMPILE_CU := $(NVCC) -std=c++17 -O3 -lineinfo $(CODE) $(NVCC_WARNINGS) $(DEFINES) \
    $(CUDA_INCLUDES) $(NVCC_FLAGS)
LINK := $(NVCC) $(CODE) -cudart shared -Xcompiler=-fopenmp $(NVCC_FLAGS)
LIBS := $(CUDA_LIBS) $(if $(NO_MULTI_GPU),,$(MPI_LIBS)) -ldl -lm
FINGERPRINT := $(NVCC) --version

toolchain: cuda-toolkit $(if $(NO_MULTI_GPU),,mpi)
	@test "$(PRECISION)" = fp32 -o -z "$(WITHOUT_BF16)" || { echo "error: bf16 needs compute" \
	    "capability 80 (A100, RTX 30) or later, not $(WITHOUT_BF16); use PRECISION=fp32" >&2; exit 1; }
	@for a in $(ARCHITECTURES); do $(NVCC) --list-gpu-code | grep -qx sm_$$a || { echo "error:" \
	    "$(NVCC) cannot build for compute capability $$a. GPU_COMPUTE_CAPABILITY takes" \
	    $$($(NVCC) --list-gpu-code | sed 's/sm_//' | sort -n)"; others need another toolkit" >&2; \
	    exit 1; }; done
