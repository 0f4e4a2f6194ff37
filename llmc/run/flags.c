#include "flags.h"

#include "llmc/cp.h"
#include "llmc/options.h"

#define AT(field) offsetof(Options, field)
#define MANY 1e15

// clang-format off
const Flag FLAGS[] = {
    {.help = "Data"},
    {"train", 'i', PATHS, AT(train), KEPT, "GLOB", 0, 0, "(required)",
        "token shards (*.bin), or text read as bytes"},
    {"val", 'j', PATHS, AT(val), KEPT, "GLOB", 0, 0, "(none)", "validation data"},
    {"shuffle", 0, CHOICE, AT(shuffle), FIXED, "0|1", 0, 0, "1",
        "a new order of rows in each epoch"},
    {"doc-mask", 0, SWITCH, AT(doc_mask), FIXED, "", 0, 1, "0",
        "attention stays inside each document"},
    {"eot", 0, INTEGER, AT(eot), FIXED, "ID", 0, 1 << 24, "(the tokenizer's, else 50256 or 0)",
        "starts a document"},
    {"tokenizer", 0, TEXT, AT(tokenizer), KEPT, "FILE", 0, 0, "(the one beside the shards)",
        "llm.c's kind, to decode samples"},

    {.help = "Model"},
    {"model", 'e', TEXT, AT(model), UNSAVED, "PRESET|FILE", 0, 0, "tiny",
        "tiny, d6, d12, d24, d36, d48, or weights to start from"},
    {"arch", 0, CHOICE, AT(arch), SHAPE, "gpt|gpt2|llama", 0, 0, "gpt",
        "gpt2 learns its positions; llama has RMSNorm, SwiGLU"},
    {"layers", 0, INTEGER, AT(layers), SHAPE, "N", 1, 1024, "(the preset's; tiny 2)", "blocks"},
    {"channels", 0, INTEGER, AT(channels), SHAPE, "N", 8, 1 << 16, "(the preset's; tiny 128)",
        "heads x head size"},
    {"heads", 0, INTEGER, AT(heads), SHAPE, "N", 1, MAX_HEADS, "(the preset's; tiny 2)",
        "query heads"},
    {"kv-heads", 0, INTEGER, AT(kv_heads), SHAPE, "N", 1, MAX_HEADS, "(--heads)",
        "fewer is grouped-query attention"},
    {"hidden", 0, INTEGER, AT(hidden), SHAPE, "N", 1, 1 << 18, "(4 x channels; llama 8/3 x)",
        "the MLP's width"},
    {"vocab", 0, INTEGER, AT(vocab), SHAPE, "N", 2, 1 << 24, "(50257; tiny 256)", "token ids"},
    {"max-positions", 0, TOKENS, AT(max_positions), SHAPE, "N", 0, MAX_TOKENS, "(-t)",
        "rows of gpt2's position table"},
    {"untied", 0, SWITCH, AT(untied), SHAPE, "", 0, 1, "0",
        "the output layer has weights of its own"},
    {"norm-eps", 0, REAL, AT(norm_eps), SHAPE, "X", 1e-30, 1, "1e-5", "added to the variance"},
    {"rope-theta", 0, REAL, AT(rope_theta), CONTEXT, "X", 1, MANY, "10000", "RoPE's base"},
    {"rope-scaling", 0, CHOICE, AT(rope_scaling), CONTEXT, "none|linear|llama3", 0, 0, "none",
        "slows RoPE down, to extend the context"},
    {"rope-factor", 0, REAL, AT(rope_factor), CONTEXT, "X", 1, 1e9, "1", "by this much"},
    {"rope-length", 0, TOKENS, AT(rope_length), CONTEXT, "N", 0, MAX_TOKENS,
        "(that of -e FILE, else 8K)", "llama3: the length before extension"},
    {"window", 0, TOKENS, AT(window), CONTEXT, "N", 0, MAX_TOKENS, "0",
        "a token sees itself and N-1 before it; 0 is all"},
    {"init", 0, CHOICE, AT(init), FIXED, "normal|sharp", 0, 0, "normal",
        "sharp weights are for gradient checks"},

    {.help = "Batch"},
    {"batch", 'b', INTEGER, AT(batch), KEPT, "N", 1, MAX_TOKENS, "1",
        "rows per micro-batch and DP group"},
    {"seq-len", 't', TOKENS, AT(seq_len), CONTEXT, "N", 1, MAX_TOKENS, "1024",
        "tokens in a row, such as 4096, 128K or 1M"},
    {"tokens-per-step", 'd', TOKENS, AT(tokens_per_step), FIXED, "N", 1, 1e12, "(-b x -t x DP)",
        "a multiple of -t"},
    {"steps", 'x', INTEGER, AT(steps), TUNABLE, "N", -1, 1e9, "-1",
        "optimizer steps; -1 is one epoch"},

    {.help = "Optimizer (AdamW)"},
    {"lr", 'l', REAL, AT(lr), TUNABLE, "X", 0, 1e3, "3e-4", "peak learning rate"},
    {"warmup", 'u', INTEGER, AT(warmup), TUNABLE, "N", 0, 1e9, "0", "steps of linear warm-up"},
    {"final-lr-frac", 'q', REAL, AT(final_lr_frac), TUNABLE, "X", 0, 1, "1",
        "the schedule ends at this share of -l"},
    {"schedule", 'k', CHOICE, AT(schedule), TUNABLE, "cosine|linear|constant|wsd", 0, 0, "cosine",
        "wsd decays over the last fifth"},
    {"weight-decay", 'c', REAL, AT(weight_decay), TUNABLE, "X", 0, 1e3, "0", "on matrices only"},
    {"beta1", 0, REAL, AT(beta1), TUNABLE, "X", 0, 0.999999, "0.9", "decay of the first moment"},
    {"beta2", 0, REAL, AT(beta2), TUNABLE, "X", 0, 0.999999, "0.95", "decay of the second moment"},
    {"clip", 0, REAL, AT(clip), TUNABLE, "X", 0, MANY, "1", "largest gradient norm; 0 is any"},
    {"seed", 0, INTEGER, AT(seed), FIXED, "N", 0, MANY, "42", "for weights and the order of rows"},

    {.help = "Parallel (ranks = DP x CP x TP, and DP takes those that remain)"},
    {"cp", 0, INTEGER, AT(cp), PLANNED, "N", 1, 1 << 16, "1", "ranks that share each row"},
    {"cp-scheme", 0, CHOICE, AT(cp_scheme), PLANNED, "ring|ulysses|megatron", 0, 0, "ring",
        "how attention spans them"},
    {"cp-layout", 0, CHOICE, AT(cp_layout), PLANNED, "contiguous|zigzag|striped", 0, 0, "zigzag",
        "ring: which tokens a rank holds"},
    {"cp-comm", 0, CHOICE, AT(cp_comm), PLANNED, "allgather|p2p", 0, 0, "allgather",
        "megatron: how keys and values travel"},
    {"ulysses", 0, INTEGER, AT(ulysses), PLANNED, "N", 1, 1 << 16, "1",
        "this factor of --cp is Ulysses, inside ring or megatron"},
    {"tp", 0, INTEGER, AT(tp), PLANNED, "N", 1, MAX_HEADS, "1", "ranks that share each matrix"},
    {"sp", 0, SWITCH, AT(sp), PLANNED, "", 0, 1, "0",
        "TP ranks also split norms and residuals by token"},
    {"threads", 0, INTEGER, AT(threads), UNSAVED, "N", 1, 4096,
        "(OMP_NUM_THREADS, or cores / ranks)", "CPU threads a rank"},
    {"comm-timeout", 0, INTEGER, AT(comm_timeout), UNSAVED, "SECONDS", 0, 1e9,
        "(600 + a slow micro-batch)", "to wait for another rank; 0 is for ever"},
    {"atomic-dq", 0, SWITCH, AT(atomic_dq), UNSAVED, "", 0, 1, "0",
        "GPUs: a faster backward pass, but runs differ in rounding"},

    {.help = "Memory"},
    {"zero", 'z', CHOICE, AT(zero), PLANNED, "0|1", 0, 0, "0",
        "1 shards the optimizer over DP x CP"},
    {"recompute", 'r', CHOICE, AT(recompute), PLANNED, "0|1|2", 0, 0, "0",
        "1 recomputes norms and GELU; 2 all but attention"},
    {"loss-chunk", 0, TOKENS, AT(loss_chunk), UNSAVED, "N", 1, MAX_TOKENS,
        "(4K, or 64M / vocabulary)", "tokens that have logits at once"},

    {.help = "Output"},
    {"out", 'o', TEXT, AT(out), UNSAVED, "DIR", 0, 0, "(none)", "for log.jsonl and checkpoints"},
    {"checkpoint-every", 'n', INTEGER, AT(checkpoint_every), KEPT, "N", 0, 1e9, "0",
        "steps between checkpoints; 0 is only at the end"},
    {"checkpoint-minutes", 0, REAL, AT(checkpoint_minutes), KEPT, "X", 0, 1e9, "0",
        "also save when the last checkpoint is this old"},
    {"max-minutes", 0, REAL, AT(max_minutes), UNSAVED, "X", 0, 1e9, "0",
        "save and stop before this time is up; 0 is never"},
    {"keep", 0, INTEGER, AT(keep), KEPT, "N", 0, 1e9, "0", "newest checkpoints to keep; 0 is all"},
    {"resume", 'y', SWITCH, AT(resume), UNSAVED, "", 0, 1, "0",
        "continue from the newest checkpoint in -o (or -y 1)"},
    {"val-every", 'v', INTEGER, AT(val_every), KEPT, "N", 0, 1e9, "20",
        "steps between validations; 0 is only at the end"},
    {"val-batches", 'm', INTEGER, AT(val_batches), KEPT, "N", 0, 1e6, "(20; --eval 0)",
        "validate on the first N x -d tokens; 0 is all"},
    {"sample-every", 's', INTEGER, AT(sample_every), KEPT, "N", 0, 1e9, "0",
        "steps between samples; a prompt gives one at the end"},
    {"sample-length", 'g', TOKENS, AT(sample_length), KEPT, "N", 1, 1 << 24, "64", "new tokens"},
    {"prompt", 0, TEXT, AT(prompt), KEPT, "TEXT", 0, 0, "(none)", "for a model of bytes"},
    {"prompt-file", 0, TEXT, AT(prompt_file), KEPT, "SHARD", 0, 0, "(none)", "for any model"},
    {"temperature", 0, REAL, AT(temperature), KEPT, "X", 0, 1e3, "1", "0 takes the likeliest"},

    {.help = "Inspection"},
    {"eval", 0, SWITCH, AT(eval), UNSAVED, "", 0, 1, "0",
        "no training: the loss by position on -j, and a sample"},
    {"dump-grads", 0, TEXT, AT(dump_grads), UNSAVED, "FILE", 0, 0, "(none)",
        "write the first step's gradients"},
    {"trace", 0, TEXT, AT(trace), UNSAVED, "FILE", 0, 0, "(none)",
        "write every rank's timeline, for ui.perfetto.dev"},
    {"reference", 0, TEXT, AT(reference), UNSAVED, "FILE", 0, 0, "(float64)",
        "test_gpt_cp: compare with such a file"},
    {"help", 'h', SWITCH, AT(help), UNSAVED, "", 0, 1, "0", "print this"},
    {"version", 0, SWITCH, AT(version), UNSAVED, "", 0, 1, "0", "print the version"},

    {.help = "Planning (needs no GPU, data or mpirun; the Parallel and Memory flags narrow it)"},
    {"plan", 0, INTEGER, AT(plan), PLANNED, "RANKS", 0, 1 << 16, "0",
        "list every layout of so many ranks, best first"},
    {"gpu", 0, TEXT, AT(gpu), PLANNED, "NAME", 0, 0, "(this CPU, or in a CUDA build h100)",
        "such as a100 or rtx4090"},
    {"gpu-memory", 0, REAL, AT(gpu_memory), PLANNED, "GIB", 0, 1e6, "(the GPU's)",
        "that a rank can have"},
    {"gpu-tflops", 0, REAL, AT(gpu_tflops), PLANNED, "X", 0, 1e6, "(the GPU's)", "its peak"},
    {"link-gbs", 0, REAL, AT(link_gbs), PLANNED, "X", 0, 1e6, "(the GPU's)",
        "GB/s one way, within a node"},
    {"network-gbs", 0, REAL, AT(network_gbs), PLANNED, "X", 0, 1e6, "(50)",
        "GB/s one way for a GPU, between nodes"},
    {"gpus-per-node", 0, INTEGER, AT(gpus_per_node), PLANNED, "N", 1, 1 << 16, "(8)",
        "ranks that the links join"},
    {"doc-length", 0, TOKENS, AT(doc_length), PLANNED, "N", 0, MAX_TOKENS, "0",
        "the average under --doc-mask; 0 is a whole row"},
};
// clang-format on

const int FLAG_COUNT = COUNT(FLAGS);
static_assert(COUNT(FLAGS) <= MAX_FLAGS, "Options.given is too short");

const char TRAIN_USAGE[] =
    "Trains a GPT at long context. Under mpirun, the ranks share the work.\n\n"
    "  ./train_gpt_cp -i book.txt -t 256 -b 16 -x 500 -l 3e-3 -o runs/short\n"
    "  mpirun -np 2 ./train_gpt_cp -i book.txt -t 128K --cp 2 -x 2 -o runs/long \\\n"
    "      -e runs/short/step_00000500.safetensors\n"
    "  mpirun -np 8 ./train_gpt_cp -e d12 -i 'shards/train_*.bin' -t 32K --cp 4 --ulysses 2 "
    "--tp 2 --sp\n"
    "  mpirun -np 4 ./train_gpt_cp -o runs/long --resume -x 10 --cp 4 --cp-scheme megatron";

const char TEST_USAGE[] =
    "Checks the gradients of a layout against a reference run. It takes the trainer's flags, but\n"
    "starts from sharp weights, makes up tokens if there is no -i, and runs one step unless -x\n"
    "asks for more. The exit status is 0 for a pass, 2 for a mismatch and 1 for an error.\n\n"
    "  mpirun -np 4 ./test_gpt_cp --cp 4 --cp-layout striped --window 100\n"
    "  mpirun -np 8 ./test_gpt_cp --heads 4 --cp 2 --cp-scheme ulysses --tp 2 --sp -x 10\n"
    "  ./train_gpt_cp -i book.txt -t 128K -x 1 --init sharp --dump-grads one.safetensors\n"
    "  mpirun -np 2 ./test_gpt_cp -i book.txt -t 128K --cp 2 --reference one.safetensors";
