# Finds the CUDA Toolkit, NCCL and MPI's flags. Each of NVCC, CUDA_HOME and NCCL_HOME can be given.

NVCC ?= $(call first_of,$(addsuffix /bin/nvcc,$(CUDA_HOME) $(CUDA_PATH)) \
    $(shell command -v nvcc) /usr/local/cuda/bin/nvcc /opt/cuda/bin/nvcc)
NVCC := $(NVCC)

# nvcc knows its own toolkit, whatever wrappers and links lead to it.
CUDA_TOP := $(if $(NVCC),$(shell $(NVCC) --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^.. TOP=//p'))
CUDA_ROOTS := $(abspath $(CUDA_TOP) $(wildcard $(CUDA_TOP)/targets/*))
LIBRARY_DIRS := lib64 lib lib/$(shell uname -m)-linux-gnu
find_header = $(call first_of,$(addsuffix /include/$(1),$(2)))
find_library = $(call first_of,$(foreach root,$(2),$(foreach d,$(LIBRARY_DIRS),$(root)/$(d)/$(1))))

CUDA_HEADER := $(call find_header,cublasLt.h,$(CUDA_ROOTS) /usr)
CUDA_LIB := $(patsubst %/,%,$(dir $(call find_library,libcublasLt.so,$(CUDA_ROOTS) /usr)))

# The header and the library come from the same prefix. PyPI's NCCL has only libnccl.so.2.
NCCL_ROOTS := $(or $(NCCL_HOME),$(NCCL_ROOT) $(NCCL_DIR) $(CUDA_HOME) $(CUDA_ROOTS) $(CONDA_PREFIX) \
    /usr/local /usr $(wildcard $(addsuffix /lib/python3*/site-packages/nvidia/nccl,$(VIRTUAL_ENV) $(CONDA_PREFIX))))
NCCL_HEADER := $(call find_header,nccl.h,$(NCCL_ROOTS))
NCCL_LIBRARY := $(if $(NCCL_HEADER),$(call find_library,libnccl.so.2,$(NCCL_HEADER:/include/nccl.h=)))

NVCC_WARNINGS := -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers \
    $(if $(WERROR),-Werror all-warnings -Xcompiler=-Werror)

# For nvcc and the C compiler alike. /usr/include must keep its place in the search.
system_includes = $(addprefix -isystem ,$(filter-out /usr/include/ /usr/include,$(1)))
link_from = $(foreach d,$(1),-L$(d) -Xlinker -rpath -Xlinker $(d))
# The toolkit comes first, as NCCL's prefix may hold another one's headers, unless NCCL was named.
CUDA_INCLUDES := $(call system_includes,$(dir $(if $(NCCL_HOME),$(NCCL_HEADER)) $(CUDA_HEADER) \
    $(NCCL_HEADER)))
CUDA_LIBS := $(call link_from,$(CUDA_LIB)) -lcublasLt \
    $(if $(NO_MULTI_GPU),,$(call link_from,$(dir $(NCCL_LIBRARY))) -l:libnccl.so.2)
MPI_INCLUDES = $(call system_includes,$(shell $(MPICC) --showme:incdirs))
MPI_LIBS = $(call link_from,$(shell $(MPICC) --showme:libdirs)) -lmpi

.PHONY: cuda-toolkit clang-cuda-flags

# For clang-tidy. Clang asks for texture headers that CUDA 12 dropped, and that we do not use.
clang-cuda-flags:
	@mkdir -p build/clang-cuda && touch build/clang-cuda/texture_fetch_functions.h
	@echo $(CUDA_INCLUDES) --cuda-path=$(CUDA_TOP) -isystem $(dir $(CUDA_HEADER))cccl \
	    -isystem build/clang-cuda -D__CLANG_CUDA_TEXTURE_INTRINSICS_H__ \
	    -Wno-unknown-cuda-version -Wno-unused-command-line-argument

cuda-toolkit:
	@test -n "$(CUDA_TOP)" || { echo "error: nvcc was not found$(if $(NVCC), at $(NVCC)). Install" \
	    "the CUDA Toolkit 12 or 13, name it (CUDA_HOME=/path/to/cuda), or build with DEVICE=cpu" >&2; exit 1; }
	@test -n "$(CUDA_HEADER)" -a -n "$(CUDA_LIB)" || { echo "error: the toolkit of $(NVCC) has no" \
	    "cuBLASLt. Install its libcublas-dev package, or name another: CUDA_HOME=..." >&2; exit 1; }
	@test -n "$(NO_MULTI_GPU)$(NCCL_LIBRARY)" || { echo "error: nccl.h and libnccl.so.2 are not under" \
	    "$(strip $(NCCL_ROOTS)). Install libnccl-dev, name it (NCCL_HOME=/path/to/nccl), or" \
	    "build for one GPU: NO_MULTI_GPU=1" >&2; exit 1; }
