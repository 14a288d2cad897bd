"""The rows of the benchmark: each workload, its peers and its target."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bench import (
    curves,
    data,
    dispersion,
    families,
    generalized_mixed,
    mm,
    smooth_types,
    structured,
)
from bench.row_types import Peer, Row

GAMRS = Peer("gamrs", "peers:time_gamrs")
# For GCV, which gamrs lacks, and pairs resamples, where it recomputes knots. `gam` verifies those.
GAMRS_TIME = replace(GAMRS, same_model=False)
GAM = Peer("gam", "R:gam")
GAM_CONVERGED = Peer("gam, conv.tol=1e-9", "R:gam_converged")
BAM_DISCRETE = Peer("bam(discrete=TRUE)", "R:bam_discrete")
LMER = Peer("lmer", "R:lmer")
MIXEDLM = Peer("mixedlm-rs", "peers:time_mixedlm_rs")
GLMM = Peer("glmm", "structured:time_glmm")
GLIMIX = Peer("glimix-core", "structured:time_glimix")
MACHINE_LIMIT = Peer(
    "machine limit", "plain_numpy:time_machine_limit", same_model=False, is_baseline=False
)


def _make_fixed_design_row(scheme: str, method: str, speedup: float) -> Row:
    numpy = Peer("plain NumPy", "plain_numpy:time_diagonalized", is_baseline=False)
    return Row(
        f"A-{scheme}-{method}",
        f"100,000 {scheme} resamples by {method.upper()}; one smooth, n = 1,000, k = 40",
        "ours:time_bootstrap",
        data.ONE_SMOOTH,
        data.generate_sine,
        (GAMRS if method == "reml" else GAMRS_TIME, GAM, numpy, MACHINE_LIMIT),
        {"scheme": scheme, "method": method, "replicates": 100_000},
        speedup,
    )


def _make_family_row(family: str) -> Row:
    return Row(
        f"F-{family}",
        f"2,000 pairs resamples; {family}, two smooths, n = 2,000, k = 10",
        "ours:time_bootstrap",
        data.TWO_SMOOTHS,
        partial(data.generate_counts, family),
        (GAMRS_TIME, GAM),
        {"scheme": "pairs", "family": family, "replicates": 2000},
        speedup=12,
    )


def _make_gpu_row(row: Row, replicates: int, fits_per_second: float) -> Row:
    scheme = row.options["scheme"]
    return replace(
        row,
        name=f"L-{scheme}",
        workload=f"{replicates:,} {scheme} resamples of A's model on one GPU",
        peers=(Peer("plain NumPy", row.peers[2].entry_point, is_baseline=False),),
        options=row.options | {"replicates": replicates},
        speedup=None,
        seconds=1 / fits_per_second,
        gpu=True,
    )


def _make_script_rows(
    name: str, description: str, script: tuple, priming_script: tuple, row_count: int
) -> tuple[Row, Row]:
    row = Row(
        f"{name}-empty",
        f"{description} with summaries, imports included; empty cache",
        "cold:run_script",
        "",
        partial(data.generate_script_data, seed=0, n=row_count),
        (Peer("mgcv and lmerTest", "R:script"),),
        {"models": script},
        speedup=0.36,
        timing_scope="process",
        uses_cache=True,
    )
    priming_row = replace(
        row,
        data=partial(data.generate_script_data, seed=1, n=row_count, group_size=8),
        options={"models": priming_script},
    )
    workload = "the same; cache filled by other formulas and data"
    return row, replace(
        row, name=f"{name}-used", workload=workload, speedup=0.8, priming_row=priming_row
    )


def _make_first_bootstrap_rows(
    suffix: str, warm_row: Row, peers: tuple[Peer, ...], empty_speedup: float, repeat_speedup: float
) -> tuple[Row, Row]:
    scheme, letter = warm_row.options["scheme"], warm_row.name[0]
    row = replace(
        warm_row,
        name=f"O-{suffix}-empty",
        workload=f"fit {letter}'s model, 2,000 {scheme} resamples and an interval; empty cache",
        ours="cold:time_first_bootstrap",
        peers=peers,
        options=warm_row.options | {"replicates": 2000},
        speedup=empty_speedup,
        timing_scope="job",
        uses_cache=True,
    )
    repeat_row = replace(
        row,
        name=f"O-{suffix}-repeat",
        workload="the same; cache filled by an identical run",
        speedup=repeat_speedup,
        priming_row=row,
    )
    return row, repeat_row


def _make_compilation_rows() -> list[Row]:
    def make_row(suffix: str, description: str, terms: str, generate_data: Callable) -> Row:
        workload = f"CPU time of the first fit beyond a warm one; {description}"
        entry_point, formula = "cold:time_compilation", f"y ~ {terms}"
        return Row(
            f"P-{suffix}", workload, entry_point, formula, generate_data, (), uses_cache=True
        )

    reference_row, *rows = [
        make_row(
            suffix,
            f"{count} smooths, n = 2,000, k = 10",
            " + ".join(f"s(x{j}, k=10)" for j in range(count)),
            partial(data.generate_additive, count),
        )
        for suffix, count in [("three", 3), ("ten", 10), ("thirty", 30)]
    ]
    description, terms = "50 `by` levels, n = 2,000, k = 8", "f + s(x, k=8, by=f)"
    rows.append(make_row("by", description, terms, partial(data.generate_by_level, 50)))
    return [reference_row, *(replace(row, relative_target=(2, reference_row)) for row in rows)]


def _make_structured_rows() -> list[Row]:
    designs = [
        (
            "Q-crossed",
            "two crossed intercepts; n = 50,000, 3,000 × 1,000 levels",
            structured.TWO_FACTORS,
            structured.generate_crossed,
        ),
        (
            "Q-InstEval",
            "InstEval: three crossed intercepts",
            structured.THREE_FACTORS,
            structured.load_insteval,
        ),
        (
            "Q-Chem97",
            "Chem97: two nested intercepts",
            structured.TWO_FACTORS,
            structured.load_chem97,
        ),
    ]
    kinship = "structured:time_kinship", data.RANDOM_INTERCEPT, structured.generate_lines, (GLIMIX,)
    return [
        *(
            Row(name, workload, "ours:time_fit", *model, (GLMM,), speedup=2)
            for name, workload, *model in designs
        ),
        Row("T-one", "kinship BLUP, n = 1,500", *kinship, speedup=1),
        Row("T-many", "1,000 traits on that matrix", *kinship, {"replicates": 1000}, speedup=20),
    ]


WILD = _make_fixed_design_row("wild", "reml", 200)
PAIRS = Row(
    "B",
    "20,000 pairs resamples of A's model",
    "ours:time_bootstrap",
    data.ONE_SMOOTH,
    data.generate_sine,
    (
        GAMRS_TIME,
        GAM,
        Peer("plain NumPy", "plain_numpy:time_banded", is_baseline=False),
        MACHINE_LIMIT,
    ),
    {"scheme": "pairs", "replicates": 20_000},
    speedup=40,
)
ADDITIVE_PAIRS = Row(
    "C",
    "2,000 pairs resamples; four smooths, n = 5,000, k = 20",
    "ours:time_bootstrap",
    data.FOUR_SMOOTHS,
    data.generate_gu_wahba,
    (GAMRS_TIME, GAM, GAM_CONVERGED),
    {"scheme": "pairs", "replicates": 2000},
    speedup=15,
)
ROWS = (
    WILD,
    _make_fixed_design_row("wild", "gcv", 200),
    _make_fixed_design_row("residual", "reml", 130),
    _make_fixed_design_row("residual", "gcv", 130),
    PAIRS,
    ADDITIVE_PAIRS,
    Row(
        "D",
        "20,000 pairs resamples of robust ridge; n = 500, p = 10, 10% outliers",
        "ours:time_robust_ridge",
        data.TEN_PREDICTORS,
        data.generate_collinear,
        (Peer("MASS::rlm", "R:rlm"),),
        {"scheme": "pairs", "replicates": 20_000},
        speedup=20,
    ),
    Row(
        "E",
        "20,000 parametric resamples of sleepstudy with a random slope",
        "ours:time_bootstrap",
        data.RANDOM_SLOPE,
        data.load_sleepstudy,
        (
            MIXEDLM,
            LMER,
            Peer("bootMer", "R:bootMer", same_model=False),
            Peer(
                "statsmodels", "peers:time_statsmodels_mixed", same_model=False, is_baseline=False
            ),
        ),
        {"scheme": "parametric", "replicates": 20_000},
        speedup=50,
    ),
    _make_family_row("poisson"),
    _make_family_row("binomial"),
    Row(
        "G-core",
        "one fit of A's model through `core.smooth`",
        "ours:time_core_smooth",
        data.ONE_SMOOTH,
        data.generate_sine,
        (GAMRS,),
        speedup=3,
    ),
    Row(
        "G-formula",
        "one fit of A's model through `js.fit`",
        "ours:time_fit",
        data.ONE_SMOOTH,
        data.generate_sine,
        (
            Peer("bam", "R:bam"),
            GAM,
            Peer("pyGAM", "peers:time_pygam", same_model=False, is_baseline=False),
            Peer("statsmodels", "peers:time_statsmodels_gam", same_model=False, is_baseline=False),
        ),
        speedup=4,
    ),
    Row(
        "H",
        "G's fit with its gradient in y, λ reselected",
        "ours:time_core_gradient",
        data.ONE_SMOOTH,
        data.generate_sine,
        (Peer("gamfit", "peers:time_gamfit_gradient"),),
        speedup=4,
    ),
    # bam rounds the predictors and we do not, so these two rows agree less closely.
    Row(
        "I-one",
        "one fit, n = 1,000,000; one smooth, k = 40",
        "ours:time_fit",
        data.ONE_SMOOTH,
        partial(data.generate_sine, 1_000_000),
        (BAM_DISCRETE,),
        speedup=10,
        tolerance=0.01,
    ),
    Row(
        "I-four",
        "one fit, n = 1,000,000; four smooths, k = 20",
        "ours:time_fit",
        data.FOUR_SMOOTHS,
        partial(data.generate_gu_wahba, 1_000_000),
        (BAM_DISCRETE,),
        speedup=10,
        tolerance=0.01,
    ),
    Row(
        "J",
        "one fit of a random intercept; n = 100,000, 10,000 groups",
        "ours:time_fit",
        data.RANDOM_INTERCEPT,
        data.generate_grouped,
        (MIXEDLM, LMER),
        speedup=2,
    ),
    Row(
        "U",
        "10,000 responses on A's design, with p-values",
        "studies:time_many_responses",
        data.ONE_SMOOTH,
        data.generate_sine,
        (GAMRS,),
        {"replicates": 10_000},
        speedup=50,
    ),
    Row(
        "X",
        "a power study of 10,000 data sets on sleepstudy's design, with Satterthwaite's test; "
        "empty cache",
        "studies:time_power_study",
        data.RANDOM_SLOPE,
        data.load_sleepstudy,
        (Peer("lmerTest", "R:lmerTest"),),
        {"replicates": 10_000},
        speedup=20,
        timing_scope="job",
        uses_cache=True,
    ),
    _make_gpu_row(WILD, 2_000_000, 10e6),
    _make_gpu_row(PAIRS, 500_000, 2.5e6),
    *_make_script_rows("N", "a script of ten small fits", data.SCRIPT, data.PRIMING_SCRIPT, 600),
    *_make_script_rows(
        "N-second", "ten other fits", data.SECOND_SCRIPT, data.SECOND_PRIMING_SCRIPT, 3000
    ),
    *_make_first_bootstrap_rows("one", WILD, (GAMRS,), empty_speedup=1, repeat_speedup=3),
    *_make_first_bootstrap_rows(
        "four", ADDITIVE_PAIRS, (GAMRS_TIME, GAM_CONVERGED), empty_speedup=2.5, repeat_speedup=8
    ),
    *_make_compilation_rows(),
    *_make_structured_rows(),
    *generalized_mixed.ROWS,
    *families.ROWS,
    *dispersion.ROWS,
    *mm.ROWS,
    *smooth_types.ROWS,
    *curves.ROWS,
)
