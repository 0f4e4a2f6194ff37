# The simulator, and the programs that test it. The Makefile includes this, and finds the toolkit.

GPUSIM := build/gpusim
GPUSIM_OBJECTS := $(patsubst dev/gpusim/%.c,$(GPUSIM)/%.o,\
    $(wildcard dev/gpusim/*.c dev/gpusim/*/*.c))
# Floats must round as PTX says: in the mode that is set, and never fused.
GPUSIM_FLAGS := -std=gnu11 -O3 -g $(CPU_NATIVE) -fPIC -fvisibility=hidden -fopenmp-simd -D_GNU_SOURCE \
    -frounding-math -ffp-contract=off -fno-math-errno -fno-strict-aliasing -I$(GPUSIM) \
    $(CUDA_INCLUDES) $(WARNINGS)
CUTLASS := nvidia-cutlass==4.2.0.0

.PHONY: gpusim
gpusim: $(GPUSIM)/libgpusim.so $(GPUSIM)/hollow.so

# Empty, but with cuBLASLt's name, so that no process spends a second loading the real one.
$(GPUSIM)/hollow.so: $(GPUSIM)/calls.h
	@$(CC) -shared -x c /dev/null -Wl,--default-symver -o $@ \
	    -Wl,-soname,$$(objdump -p $(CUDA_LIB)/libcublasLt.so | sed -n 's/ *SONAME *//p')

$(GPUSIM)/libgpusim.so: $(GPUSIM_OBJECTS)
	@$(CC) -shared $^ -lm -ldl -lpthread -o $@

$(GPUSIM)/%.o: dev/gpusim/%.c $(GPUSIM)/calls.h
	@mkdir -p $(@D)
	@$(CC) $(GPUSIM_FLAGS) -MMD -MP -c $< -o $@

$(GPUSIM)/calls.h: | cuda-toolkit
	@echo "building the simulator"
	@mkdir -p $(@D)
	@nm -D --defined-only $(CUDA_LIB)/libcudart.so $(CUDA_LIB)/libcublasLt.so $(NCCL_LIBRARY) | \
	    sed -nE 's/.* [TW] ((__cuda|cuda|cublas|nccl)[A-Za-z0-9_]*).*/CALL(\1)/p' | sort -u >$@

$(GPUSIM)/tests/%: dev/gpusim/tests/%.cu dev/gpusim/tests/common.cuh | cuda-toolkit
	@mkdir -p $(@D)
	@$(NVCC) -std=c++17 -O1 -lineinfo -arch=sm_80 -cudart shared $(CUDA_INCLUDES) $(EXTRA) \
	    $(NVCC_WARNINGS) $< \
	    $(CUDA_LIBS) -o $@

$(GPUSIM)/tests/nccl: EXTRA = $(MPI_INCLUDES) $(MPI_LIBS)
$(GPUSIM)/tests/cutlass: EXTRA = --expt-relaxed-constexpr \
    -isystem $(GPUSIM)/cutlass/cutlass_library/source/include
$(GPUSIM)/tests/cutlass: | $(GPUSIM)/cutlass

$(GPUSIM)/cutlass:
	@echo "installing into $@: $(CUTLASS)"
	@$(PYTHON) -m pip install -q --root-user-action=ignore --no-deps --disable-pip-version-check --target $@ $(CUTLASS)
