"""Every key of the saved state, in formats 1 and 2.

A `Record` maps each saved key to the attribute that holds it, so renaming an attribute changes one
value here and no file. Adding, removing or reinterpreting a key needs a new `FORMAT` and a step in
`migrations`. Shapes use p working columns, c coefficients, J penalties and M unpenalized columns.

| kind        | keys of its state                                                                 |
|-------------|-----------------------------------------------------------------------------------|
| "fit"       | "encoder" (`ENCODER`), "frame" (the columns and rows used), "layout"              |
|             | (`DESIGN_SPEC`), "settings" (`FIT_SETTINGS`), "answer" (`WORKING_SOLUTION`)       |
| "ridge"     | "encoder", "frame", "options" (`RIDGE_OPTIONS`), "record" (`RIDGE_RECORD_KEYS`)   |
| "bootstrap" | "fit" (a saved result), "records" (`REPLICATE_KEYS`), "plan" (`PLAN`), "seed"     |
| "jackknife" | "fit", "records", "codes" (the replicate that omits each row)                     |
| "study"     | "frame", "settings" (the grid's names), "replicates", "seed"                      |
"""

from typing import Any, Self

FORMAT = 2

State = dict[str, Any]


class Record:
    """The saved keys of one class, each with the name of its attribute."""

    def __init__(self, **attributes: str) -> None:
        self.attributes = attributes
        self.defaults: State = {}

    def with_defaults(self, **defaults: Any) -> Self:
        """Give values, by key, for the keys that older files lack."""
        self.defaults = defaults
        return self

    def dump(self, instance: Any, **overrides: Any) -> State:
        """The state of `instance`. `overrides`, by key, replace values that are not plain data."""
        return {
            key: overrides[key] if key in overrides else getattr(instance, attribute)
            for key, attribute in self.attributes.items()
        }

    def load(self, state: State, **overrides: Any) -> dict[str, Any]:
        """The constructor's keyword arguments for `state`, with `overrides` by key."""
        values = self.defaults | state | overrides
        return {attribute: values[key] for key, attribute in self.attributes.items()}


# Format 1 has only "text" and "dot".
FORMULA = Record(
    text="text",
    response="response",
    fixed="fixed",  # each term is a tuple of labels
    smooths="smooths",  # a list of `SMOOTH_TERM`
    randoms="randoms",  # a list of `RANDOM_TERM`
    offsets="offsets",
    variables="variables",  # whether each label is a column's name, and not an expression
    dot="dot",  # the columns that `.` stands for
    correlation="correlation",  # None or `CORRELATION_TERM`; since format 2
).with_defaults(correlation=None)
CORRELATION_TERM = Record(time="time", factors="factors")
SMOOTH_TERM = Record(
    label="label",
    variables="variables",
    k="k",
    bs="bs",
    degree="degree",
    n_knots="n_knots",
    knots="knots",
    by="by",
    # Since format 2:
    constraint="constraint",
    is_interaction="is_interaction",
    is_unpenalized="is_unpenalized",
    penalizes_null_space="penalizes_null_space",
).with_defaults(
    constraint=None,
    is_interaction=False,
    is_unpenalized=False,
    penalizes_null_space=False,
)
RANDOM_TERM = Record(
    label="label",
    group="group",
    terms="terms",
    factors="factors",
    uncorrelated_terms="uncorrelated_terms",
    column_index="column_index",
    curve="curve",  # None or `SMOOTH_TERM`; since format 2
).with_defaults(curve=None)
ENCODER_STATE = Record(
    clocks="time_dtypes",  # by column: an empty index of its time dtype, or None
    levels="levels",  # by variable; None if it is numeric
    transforms="transforms",  # by call; format 1 has formulaic's state
    ordered_factors="ordered_factors",  # since format 2
)
ENCODER = Record(
    formula="formula",  # `FORMULA`
    is_binary="is_binary",
    memory="state",  # `ENCODER_STATE`
    weights_name="weights_name",
    fixed_coding="fixed_coding",  # since format 2
    random_codings="random_codings",  # since format 2
    fixed_names="fixed_names",
    fixed_terms="fixed_terms",
    random_names="random_names",
    random_levels="random_levels",
    covariances="covariances",  # since format 2: a `LEVEL_COVARIANCE` by grouping factor
    dispersion_columns="dispersion_columns",  # since format 2
).with_defaults(dispersion_columns=())
LEVEL_COVARIANCE = Record(levels="levels", matrix="matrix", weights="weights", root="root")
DESIGN_SPEC = Record(
    centre="center",  # of the parametric columns
    whitening="whitening",
    margins="margins",  # for each smooth and margin: `Basis.to_state`
    bases="bases",
    pieces="components",  # for each curve: (label, term index, level index, start, stop)
    diagonals="diagonals",  # (J, p)
    span="log_lam_range",  # (J, 2)
    fixed="fixed_effect_functionals",  # (p, M)
    to_coef="to_coef",  # (c, p)
    log_volume="log_volume",
    coef_names="coef_names",
    lam_names="lam_names",
)
# "family" and "link" are names; in a pickle they may be a custom `Family` and `Link`.
FIT_SETTINGS = Record(
    method="method",
    family="family",
    link="link",
    lam="lam",
    t="t",
    quadrature_points="quadrature_points",  # the argument, which may be None; since format 2
    quantile="quantile",  # None in other families; since format 2
).with_defaults(quantile=None, quadrature_points=0)
COEFFICIENTS = Record(dense="dense", groups="groups")
SELECTED_PARAMETERS = Record(
    params="params", free="is_free", infinite="is_infinite", on_bound="is_on_boundary"
)
WORKING_SOLUTION = Record(
    coefs="coefs",  # `COEFFICIENTS`
    chosen="selected",  # `SELECTED_PARAMETERS`
    edf="edf",
    scale="scale",
    dispersion="dispersion",
    loglik="loglik",
    status="status",
    quadrature_points="quadrature_points",  # those used; None at the joint mode; since format 2
    residual="residual",  # atanh ρ at a lag of one step, or None; since format 2
    shape="shape",  # Student's ν, Tweedie's p, a quantile's calibration, or None; since format 2
    pilot_coefs="pilot_coefs",  # `COEFFICIENTS` or None; since format 2
    edf_reductions="edf_reductions",  # None without shape constraints; since format 2
).with_defaults(
    edf_reductions=None, shape=None, pilot_coefs=None, quadrature_points=None, residual=None
)
# The key "log_sigma" of a fit, or None; since format 2. With a formula for log σ, its "encoder" and
# "layout" are those of that formula, and otherwise None.
DISPERSION_SOLUTION = Record(
    coefs="coefs",  # the dense ones
    chosen="selected",  # `SELECTED_PARAMETERS`
    center="center",
    log_unit="log_unit",
    edf="edf",
    is_active="is_active",
    covariance="covariance",
)
RIDGE_OPTIONS = Record(k="k", estimator="estimator", t="t")
PLAN = Record(name="name", clusters="clusters", strata="strata", block_length="block_length")

# Dictionaries of arrays that are saved as they are. A model has only the keys that apply to it.
REPLICATE_KEYS = frozenset(
    {"parameters", "lam", "edf", "sigma", "status", "effects", "components", "unshrunk"}
)
RIDGE_RECORD_KEYS = (REPLICATE_KEYS - {"effects", "components"}) | {
    "se",
    "robust_weights",
    "pseudo_response",
    "error_scale",
    "effective_k",
    "unshrunk_sigma",
    "unshrunk_error_scale",
    "k_steps",
}
