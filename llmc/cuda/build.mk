# Finds the CUDA Toolkit, NCCL and MPI's flags, and builds the CUDA back end. The Makefile always
# includes this file, because the simulator and the linters also need the toolkit.
# You can set NVCC, CUDA_HOME and NCCL_HOME.

NVCC ?= $(call first_of,$(addsuffix /bin/nvcc,$(CUDA_HOME) $(CUDA_PATH)) \
    $(shell command -v nvcc) /usr/local/cuda/bin/nvcc /opt/cuda/bin/nvcc)
NVCC := $(NVCC)

# nvcc may be a wrapper or a link, so we ask it where its toolkit is.
CUDA_TOP := $(if $(NVCC),$(shell $(NVCC) --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^.. TOP=//p'))
CUDA_ROOTS := $(abspath $(CUDA_TOP) $(wildcard $(CUDA_TOP)/targets/*))
LIBRARY_DIRS := lib64 lib lib/$(shell uname -m)-linux-gnu
find_header = $(call first_of,$(addsuffix /include/$(1),$(2)))
find_library = $(call first_of,$(foreach root,$(2),$(foreach d,$(LIBRARY_DIRS),$(root)/$(d)/$(1))))

CUDA_HEADER := $(call find_header,cuda_runtime_api.h,$(CUDA_ROOTS) /usr)
CUDA_LIB := $(patsubst %/,%,$(dir $(call find_library,libcudart.so,$(CUDA_ROOTS) /usr)))
CUDA_MAJOR := $(if $(CUDA_TOP),$(shell $(NVCC) --version | sed -n 's/.*release \([0-9]*\).*/\1/p'))

# PyTorch brings cuBLASLt and NCCL along as wheels, which have only the libraries' versioned names.
WHEELS := $(if $(CUDA_TOP),$(shell $(PYTHON) -c 'import nvidia; print(*nvidia.__path__)' 2>/dev/null))

# A library and its header come from the same prefix.
CUBLAS_ROOTS := $(CUDA_ROOTS) /usr $(addsuffix /cu$(CUDA_MAJOR),$(WHEELS)) $(addsuffix /cublas,$(WHEELS))
CUBLAS_HEADER := $(call find_header,cublasLt.h,$(CUBLAS_ROOTS))
CUBLAS_LIBRARY := $(call find_library,libcublasLt.so.$(CUDA_MAJOR),$(CUBLAS_HEADER:/include/cublasLt.h=))
NCCL_ROOTS := $(or $(NCCL_HOME),$(NCCL_ROOT) $(NCCL_DIR) $(CUDA_HOME) $(CUDA_ROOTS) $(CONDA_PREFIX) \
    /usr/local /usr $(addsuffix /nccl,$(WHEELS)))
NCCL_HEADER := $(call find_header,nccl.h,$(NCCL_ROOTS))
NCCL_LIBRARY := $(if $(NCCL_HEADER),$(call find_library,libnccl.so.2,$(NCCL_HEADER:/include/nccl.h=)))

NVCC_WARNINGS := -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers \
    $(if $(WERROR),-Werror all-warnings -Xcompiler=-Werror)

# These flags suit both nvcc and the C compiler. Naming /usr/include would change the search order.
system_includes = $(addprefix -isystem ,$(filter-out /usr/include/ /usr/include,$(1)))
link_from = $(foreach d,$(1),-L$(d) -Xlinker -rpath -Xlinker $(d))
# NCCL's prefix may have the headers of another toolkit, so it comes last unless NCCL_HOME is set.
CUDA_INCLUDES := $(call system_includes,$(dir $(if $(NCCL_HOME),$(NCCL_HEADER)) $(CUDA_HEADER) \
    $(CUBLAS_HEADER) $(NCCL_HEADER)))
CUDA_LIBS := $(call link_from,$(CUDA_LIB) $(dir $(CUBLAS_LIBRARY))) -l:$(notdir $(CUBLAS_LIBRARY)) \
    $(if $(NO_MULTI_GPU),,$(call link_from,$(dir $(NCCL_LIBRARY))) -l:libnccl.so.2)
MPI_INCLUDES = $(call system_includes,$(shell $(MPICC) --showme:incdirs))
MPI_LIBS = $(call link_from,$(shell $(MPICC) --showme:libdirs)) -lmpi

.PHONY: cuda-toolkit clang-cuda-flags

# The flags for clang-tidy. Clang includes texture headers that CUDA 12 removed and we do not use.
clang-cuda-flags:
	@mkdir -p build/clang-cuda && touch build/clang-cuda/texture_fetch_functions.h
	@echo $(CUDA_INCLUDES) --cuda-path=$(CUDA_TOP) -isystem $(dir $(CUDA_HEADER))cccl \
	    -isystem build/clang-cuda -D__CLANG_CUDA_TEXTURE_INTRINSICS_H__ \
	    -Wno-unknown-cuda-version -Wno-unused-command-line-argument

cuda-toolkit:
	@test -n "$(CUDA_TOP)" || { echo "error: nvcc was not found$(if $(NVCC), at $(NVCC)). Install" \
	    "the CUDA Toolkit 12 or 13, name it (CUDA_HOME=/path/to/cuda), or build with DEVICE=cpu" >&2; exit 1; }
	@test -n "$(CUBLAS_LIBRARY)" || { echo "error: neither the toolkit of $(NVCC) nor $(PYTHON) has" \
	    "cuBLASLt $(CUDA_MAJOR). Install libcublas-dev, or name another toolkit: CUDA_HOME=..." >&2; exit 1; }
	@test -n "$(NO_MULTI_GPU)$(NCCL_LIBRARY)" || { echo "error: nccl.h and libnccl.so.2 are not under" \
	    "$(strip $(NCCL_ROOTS)). Install libnccl-dev, name it (NCCL_HOME=/path/to/nccl), or" \
	    "build for one GPU: NO_MULTI_GPU=1" >&2; exit 1; }

ifeq ($(DEVICE),cuda)

# If no GPU is visible, as on a login node, the build is for the A100 and the H100. It also contains
# PTX, which the driver can compile for any later GPU.
ARCHITECTURES := $(subst .,,$(or $(GPU_COMPUTE_CAPABILITY),$(VISIBLE_GPUS),80 90))
WITHOUT_BF16 := $(filter 5% 6% 7%,$(ARCHITECTURES))
PRECISION ?= $(if $(WITHOUT_BF16),fp32,bf16)

SOURCES := $(filter-out $(if $(filter fp32,$(PRECISION)),llmc/cuda/attention_sm%),\
    $(wildcard llmc/cuda/*.c llmc/cuda/*.cu))

comma := ,
CODE := $(foreach a,$(ARCHITECTURES),-gencode arch=compute_$(a)$(comma)code=sm_$(a) \
    -gencode arch=compute_$(a)$(comma)code=compute_$(a))
PREPROCESS := $(DEFINES) $(CUDA_INCLUDES) $(if $(NO_MULTI_GPU),-DNO_MULTI_GPU,$(MPI_INCLUDES)) \
    $(PREFIX_CFLAGS)
COMPILE_C := $(CC) -std=gnu11 $(CFLAGS) -fopenmp $(WARNINGS) $(PREPROCESS)
COMPILE_CU = $(NVCC) -std=c++17 -O3 -lineinfo $(CODE) $(NVCC_WARNINGS) $(PREPROCESS) $(NVCC_FLAGS)
LINK := $(NVCC) $(CODE) -cudart shared -Xcompiler=-fopenmp $(NVCC_FLAGS)
LIBS := $(CUDA_LIBS) $(if $(NO_MULTI_GPU),,$(MPI_LIBS)) $(PREFIX_LIBS) $(COMMON_LIBS) -ldl
FINGERPRINT := $(NVCC) --version

# The Hopper kernels use instructions that only sm_90a has. Other GPUs never load them.
$(BUILD)/llmc/cuda/attention_sm90.o: private CODE := -gencode arch=compute_90a,code=sm_90a \
    -gencode arch=compute_90a,code=compute_90a

toolchain: cuda-toolkit libraries
	@test "$(PRECISION)" = fp32 -o -z "$(WITHOUT_BF16)" || { echo "error: bf16 needs compute" \
	    "capability 80 (A100, RTX 30) or later, not $(WITHOUT_BF16); use PRECISION=fp32" >&2; exit 1; }
	@for a in $(ARCHITECTURES); do $(NVCC) --list-gpu-code | grep -qx sm_$$a || { echo "error:" \
	    "$(NVCC) cannot build for compute capability $$a. GPU_COMPUTE_CAPABILITY takes" \
	    $$($(NVCC) --list-gpu-code | sed 's/sm_//' | sort -n)"; others need another toolkit" >&2; \
	    exit 1; }; done

endif
