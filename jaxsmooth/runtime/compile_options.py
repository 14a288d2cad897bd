"""XLA's options for the programs that `js.*` compiles. `core` is compiled by its caller."""

import jax

OPTIMIZED_COMPILE_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
# These passes only optimize, and take a third of an otherwise unoptimized compilation.
_SLOW_PASSES = (
    "constant_folding",
    "cpu-parallel-task-assigner",
    "reshape-mover",
    "simplify-conditional",
    "simplify-while-loops",
    "while-loop-constant-sinking",
    "while-loop-invariant-code-motion",
    "while-loop-trip-count-annotator",
)
# On small inputs, optimizing the machine code takes longer than it saves in a thousand calls.
FAST_COMPILE_OPTIONS: dict[str, int | str] = {
    "xla_backend_optimization_level": 0,
    "xla_disable_hlo_passes": ",".join(_SLOW_PASSES),
}
if jax.__version_info__ < (0, 11):  # the legacy emitters compile three times faster
    FAST_COMPILE_OPTIONS["xla_cpu_use_fusion_emitters"] = False
