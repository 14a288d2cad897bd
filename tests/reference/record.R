# One function per R fitter. Each returns the record of a case: our call, and R's results.

read_table <- function(name) {
  read.csv(file.path("data", paste0(name, ".csv")), stringsAsFactors = TRUE)
}
get_weights <- function(data, name) if (is.null(name)) rep(1, nrow(data)) else data[[name]]
as_json_array <- function(values) I(as.numeric(values))
as_named_list <- function(values) {
  as.list(setNames(values, sub("(Intercept)", "Intercept", names(values), fixed = TRUE)))
}

# Five rows whose predictors in `predictors` go from below their range to above it.
make_new_rows <- function(data, predictors) {
  new <- data[round(seq(1, nrow(data), length.out = 5)), ]
  for (j in seq_along(predictors)) {
    x <- data[[predictors[j]]]
    fractions <- c(-0.1, 0.21, 0.53, 0.87, 1.15)[(0:4 + 2 * (j - 1)) %% 5 + 1]
    new[[predictors[j]]] <- signif(min(x) + fractions * diff(range(x)), 7)
  }
  new
}

# mgcv's formula in jaxsmooth's syntax: cr is the default, and vectors are lists.
to_jaxsmooth_formula <- function(text) {
  text <- gsub(', bs="cr"', "", text, fixed = TRUE)
  text <- gsub('s\\((\\w+), bs="re"\\)', "(1 | \\1)", text)
  gsub("=c\\(([^)]*)\\)", "=[\\1]", text)
}

record_gam <- function(table, formula, method = "reml", family = "gaussian", link = NULL,
                     weights = NULL, lam = NULL) {
  data <- read_table(table)
  r_family <- switch(family,
    gaussian = gaussian(), poisson = poisson(), gamma = Gamma("log"), negbin = nb(),
    binomial = binomial(if (is.null(link)) "logit" else link)
  )
  arguments <- list(
    as.formula(formula), family = r_family, data = data, weights = get_weights(data, weights),
    method = c(reml = "REML", ml = "ML", gcv = "GCV.Cp")[[method]],
    control = gam.control(
      epsilon = 1e-12, mgcv.tol = 1e-13, newton = list(conv.tol = 1e-10, maxHalf = 60)
    )
  )
  smooths <- do.call(gam, c(arguments, fit = FALSE))$smooth
  penalty_scale <- unlist(lapply(smooths, `[[`, "S.scale"))
  # At this tolerance Newton's method may end on a step lost in rounding, so check the gradient.
  model <- suppressWarnings(
    do.call(gam, c(arguments, list(sp = if (!is.null(lam)) lam * penalty_scale)))
  )
  stopifnot(model$converged, abs(c(0, model$outer.info$grad)) < 1e-4)
  # A family keeps theta in an environment, which a later fit overwrites.
  dispersion <- if (family == "negbin") model$family$getTheta(TRUE)
  # Where side constraints leave a tensor product no null space, summary.gam switches to its test
  # for random effects, which rejects too often there. Keep its Wald test.
  tested <- model
  for (j in which(vapply(smooths, inherits, TRUE, "tensor.smooth"))) {
    tested$smooth[[j]]$null.space.dim <- 1
  }
  model_summary <- summary(tested)
  random <- vapply(smooths, inherits, TRUE, "random.effect")
  new <- make_new_rows(data, unique(unlist(lapply(smooths[!random], `[[`, "term"))))
  predicted <- predict(model, new, se.fit = TRUE)
  terms <- model_summary$s.table[!random, , drop = FALSE]
  parametric <- seq_len(model$nsdf)
  profiled <- model$scale.estimated && method != "gcv"
  list(
    data = table, formula = to_jaxsmooth_formula(formula), r_formula = formula,
    options = list(method = method, family = family, link = link, weights = weights, lam = lam),
    criterion = unname(model$gcv.ubre), linear_predictor = as_json_array(model$linear.predictors),
    edf = sum(model$edf), deviance = model$deviance,
    aic = model$aic + 2 * length(dispersion), # AIC() counts an estimated theta, and $aic does not
    lam = as_json_array(if (is.null(lam)) model$sp / penalty_scale else lam),
    lam_determined = I(if (is.null(lam)) is_lam_determined(model, arguments) else lam > 0),
    # gam's standard errors use a Pearson estimate of the scale; its likelihood is taken at another.
    scale = if (profiled) model$reml.scale else model$sig2, error_scale = model$sig2,
    dispersion = dispersion,
    coef = as_named_list(coef(model)[parametric]), se = as_named_list(model_summary$se[parametric]),
    terms = list(
      label = I(rownames(terms)), edf = as_json_array(terms[, "edf"]),
      ref_df = as_json_array(terms[, "Ref.df"]), p_value = as_json_array(terms[, "p-value"])
    ),
    new = new[intersect(names(new), all.vars(as.formula(formula)[[3]]))],
    new_link = as_json_array(predicted$fit), new_se = as_json_array(predicted$se.fit),
    new_response = as_json_array(model$family$linkinv(predicted$fit)),
    new_population = if (any(random)) as_json_array(predict(
      model, new, exclude = vapply(smooths[random], `[[`, "", "label")
    ))
  )
}

# A λ is determined if doubling it changes edf by more than 0.05.
is_lam_determined <- function(model, arguments) {
  vapply(seq_along(model$sp), function(j) {
    sp <- replace(model$sp, j, 2 * model$sp[j])
    doubled <- suppressWarnings(do.call(gam, c(arguments, list(sp = sp))))
    abs(sum(doubled$edf) - sum(model$edf)) > 0.05
  }, TRUE)
}

# Columns 1, x, ..., x^degree, (x - knot)+^degree, extrapolated linearly beyond `ends`.
build_truncated_basis <- function(x, knots, degree, ends) {
  inside <- pmin(pmax(x, ends[1]), ends[2])
  offsets <- outer(inside, knots, "-")
  value <- cbind(outer(inside, 0:degree, "^"), (offsets > 0) * offsets^degree)
  derivative <- cbind(
    0, outer(inside, 1:degree, function(x, d) d * x^(d - 1)),
    (offsets > 0) * degree * offsets^(degree - 1)
  )
  value + (x - inside) * derivative
}

record_lme <- function(table, response, predictor, method, degree, n_knots = NULL) {
  data <- read_table(table)
  x <- data[[predictor]]
  count <- if (is.null(n_knots)) min(length(unique(x)) %/% 4, 35) else n_knots
  knots <- quantile(unique(x), (seq_len(count) + 1) / (count + 2), names = FALSE)
  design <- build_truncated_basis(x, knots, degree, range(x))
  fixed <- 0:degree + 1
  frame <- data.frame(y = data[[response]], all = factor(1))
  frame$X <- design[, fixed]
  frame$Z <- design[, -fixed]
  # lme finds a local maximum, so start it from several variances and keep the best.
  models <- lapply(10^seq(-2, 6, 2) / sum(frame$Z^2), function(start) {
    effects <- pdIdent(start * diag(count), ~ Z - 1, nam = paste0("Z", seq_len(count)))
    control <- lmeControl(niterEM = 200, msMaxIter = 500, rel.tol = 1e-13, returnObject = TRUE)
    suppressWarnings(
      lme(y ~ X - 1, frame, list(all = effects), method = toupper(method), control = control)
    )
  })
  model <- models[[which.max(vapply(models, `[[`, 0, "logLik"))]]
  lam <- 1 / as.matrix(model$modelStruct$reStruct$all)[1, 1]
  penalty_root <- sqrt(lam) * diag(ncol(design))[-fixed, ]
  root <- qr.R(qr(rbind(design, penalty_root), tol = 0))
  compute_variance <- function(rows) colSums(backsolve(root, t(rows), transpose = TRUE)^2)
  coef <- c(fixef(model), unlist(ranef(model)))
  new <- make_new_rows(data, predictor)[predictor]
  new_design <- build_truncated_basis(new[[1]], knots, degree, range(x))
  edf <- sum(compute_variance(design))
  list(
    data = table, options = list(method = method, family = "gaussian"),
    formula = sprintf(
      '%s ~ s(%s, bs="trunc", degree=%d%s)', response, predictor, degree,
      if (is.null(n_knots)) "" else paste0(", n_knots=", n_knots)
    ),
    criterion = -model$logLik, linear_predictor = as_json_array(fitted(model)), edf = edf,
    deviance = sum(resid(model)^2), lam = as_json_array(lam),
    lam_determined = I(edf > degree + 1.1),
    scale = model$sigma^2, error_scale = model$sigma^2, spline_coef = as_json_array(coef),
    spline_se = as_json_array(model$sigma * sqrt(compute_variance(diag(ncol(design))))),
    new = new, new_link = as_json_array(new_design %*% coef),
    new_response = as_json_array(new_design %*% coef),
    new_se = as_json_array(model$sigma * sqrt(compute_variance(new_design)))
  )
}

# lme4 calls the inner factor of `a/b` "b:a". We call it "a:b".
reorder_nested_labels <- function(labels) sub("(.*):(.*)", "\\2:\\1", labels)

record_lmer <- function(table, formula, method = "reml", weights = NULL, family = "gaussian") {
  data <- read_table(table)
  arguments <- list(as.formula(formula), data, weights = get_weights(data, weights))
  tight_control <- list(
    optimizer = "bobyqa", optCtrl = list(rhobeg = 0.02, rhoend = 1e-11, maxfun = 1e5)
  )
  model <- if (family == "gaussian") {
    control <- do.call(lmerControl, tight_control)
    do.call(lmer, c(arguments, REML = method == "reml", control = list(control)))
  } else {
    control <- do.call(glmerControl, c(tight_control, tolPwrss = 1e-13))
    do.call(glmer, c(arguments, family = family, nAGQ = 0, control = list(control)))
  }
  variables <- intersect(names(data), all.vars(as.formula(formula)[[3]]))
  new <- make_new_rows(data, Filter(function(name) is.numeric(data[[name]]), variables))[variables]
  parts <- as.data.frame(VarCorr(model))
  parts$grp <- sub("\\.\\d+$", "", parts$grp)
  effects <- as.data.frame(ranef(model, condVar = TRUE))
  groups <- lapply(split(effects, effects$grpvar), function(rows) {
    group_components <- parts[parts$grp == rows$grpvar[1], ]
    levels <- unique(as.character(rows$grp))
    list(
      sd = as_json_array(group_components$sdcor[is.na(group_components$var2)]),
      corr = as_json_array(group_components$sdcor[!is.na(group_components$var2)]),
      levels = reorder_nested_labels(levels), blup = matrix(rows$condval, length(levels)),
      blup_se = matrix(rows$condsd, length(levels))
    )
  })
  names(groups) <- reorder_nested_labels(names(groups))
  sizes <- lengths(getME(model, "cnms"))
  theta <- getME(model, "theta")
  list(
    data = table, formula = formula,
    options = list(method = method, family = family, weights = weights),
    criterion = -as.numeric(logLik(model)), aic = AIC(model),
    linear_predictor = as_json_array(predict(model)), scale = sigma(model)^2,
    edf = if (family == "gaussian") sum(hatvalues(model)), singular = isSingular(model),
    coef = as_named_list(fixef(model)), se = as_named_list(sqrt(diag(as.matrix(vcov(model))))),
    groups = groups,
    theta = as_json_array(theta),
    scalar_theta = as_json_array(theta[rep(sizes == 1, sizes * (sizes + 1) / 2)]),
    new = new, new_link = as_json_array(predict(model, new)),
    new_population = as_json_array(predict(model, new, re.form = NA))
  )
}

# One case per line. Fitted values dominate the file size, so they are rounded to eight digits.
write_cases <- function(name, cases) {
  lines <- vapply(cases, function(case) {
    case$linear_predictor <- signif(case$linear_predictor, 8)
    case$options <- Filter(Negate(is.null), case$options)
    case$new <- lapply(case$new, identity)
    toJSON(Filter(Negate(is.null), case), auto_unbox = TRUE, digits = I(10))
  }, "")
  entries <- paste0('"', names(cases), '":', lines, collapse = ",\n")
  writeLines(c("{", entries, "}"), paste0(name, ".json"))
}
