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
gpusim: $(GPUSIM)/libgpusim.so $(GPUSIM)/libgpusim-driver.so $(GPUSIM)/hollow.so

# Empty, but with cuBLASLt's name, so that no process spends a second loading the real one.
$(GPUSIM)/hollow.so: $(GPUSIM)/calls.h
	@$(CC) -shared -x c /dev/null -Wl,--default-symver -o $@ \
	    -Wl,-soname,$(notdir $(CUBLAS_LIBRARY))

# The usual library hides the driver API, which a CUDA-aware MPI would otherwise find and call.
$(GPUSIM)/libgpusim.so: $(GPUSIM_OBJECTS)
	@echo '{ local: cu[A-Z]*; };' >$@.symbols
	@$(CC) -shared $^ -Wl,--version-script=$@.symbols -lm -ldl -lpthread -o $@

# This one also takes the driver's name, for programs that link or load libcuda themselves.
$(GPUSIM)/libgpusim-driver.so: $(GPUSIM_OBJECTS)
	@$(CC) -shared $^ -Wl,-soname,libcuda.so.1 -lm -ldl -lpthread -o $@

$(GPUSIM)/%.o: dev/gpusim/%.c | $(GPUSIM)/calls.h
	@mkdir -p $(@D)
	@$(CC) $(GPUSIM_FLAGS) -MMD -MP -c $< -o $@

$(GPUSIM)/calls.h: dev/gpusim/gpusim.mk | cuda-toolkit
	@echo "building the simulator"
	@mkdir -p $(@D)
	@{ nm -D --defined-only $(CUDA_LIB)/libcudart.so $(CUBLAS_LIBRARY) $(NCCL_LIBRARY) | \
	    sed -nE 's/.* [TW] ((__cuda|cuda|cublas|nccl)[A-Za-z0-9_]*).*/CALL(\1)/p'; \
	    $(CC) -E $(CUDA_INCLUDES) -include cuda.h -x c /dev/null | \
	    sed -nE 's/.*\b(cu[A-Z][A-Za-z0-9_]*) *\(.*/DRIVER_CALL(\1)/p'; } | sort -u >$@

TEST_CODE = -arch=sm_80
$(GPUSIM)/tests/%: dev/gpusim/tests/%.cu dev/gpusim/tests/common.cuh | cuda-toolkit
	@mkdir -p $(@D)
	@$(NVCC) -std=c++17 -O1 -lineinfo $(TEST_CODE) -cudart shared $(CUDA_INCLUDES) $(EXTRA) \
	    $(NVCC_WARNINGS) $< \
	    $(CUDA_LIBS) -o $@

$(GPUSIM)/tests/instructions $(GPUSIM)/tests/hopper_intrinsics: dev/gpusim/tests/results.cuh
$(GPUSIM)/tests/hopper_launch: EXTRA = -L$(CUDA_LIB)/stubs -lcuda
$(GPUSIM)/tests/nccl: EXTRA = $(MPI_INCLUDES) $(MPI_LIBS)

# The Hopper programs hold only PTX, uncompressed, so that a test can remove a wait from a copy.
$(GPUSIM)/tests/hopper_%: TEST_CODE = -gencode arch=compute_90a,code=compute_90a -Xfatbin -compress=false

CUTLASS_SOURCE := $(GPUSIM)/cutlass/cutlass_library/source
CUTLASS_TESTS := $(addprefix $(GPUSIM)/tests/,cutlass hopper_gemm hopper_fmha hopper_mma)
$(CUTLASS_TESTS): EXTRA = --expt-relaxed-constexpr -DNDEBUG $(addprefix -isystem $(CUTLASS_SOURCE)/,\
    include tools/util/include examples/88_hopper_fmha)
$(CUTLASS_TESTS): | $(GPUSIM)/cutlass

$(GPUSIM)/cutlass:
	@echo "installing into $@: $(CUTLASS)"
	@$(PYTHON) -m pip install -q --root-user-action=ignore --no-deps --disable-pip-version-check --target $@ $(CUTLASS)
