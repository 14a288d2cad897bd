# Generalized mixed models by glmer:  Rscript glmer.R  (needs mlmRev, HSAUR3 and geepack too)
#
# `default_loglik` is at glmer's default settings. The other results are from a second run that
# starts there with tolPwrss = 1e-13, since the default 1e-7 takes the log-determinant at the weights
# of the last iteration but one.

suppressMessages(library(lme4))

write_table <- function(name, data, columns) {
  data <- data[columns]
  for (column in columns) {
    values <- data[[column]]
    if (is.factor(values) && nlevels(values) > 6) data[[column]] <- as.integer(values)
    if (is.factor(values) && nlevels(values) == 2) data[[column]] <- as.integer(values) - 1
  }
  write.csv(data, sprintf("data/%s.csv", name), row.names = FALSE, quote = FALSE)
}
data(toenail, package = "HSAUR3")
data(ohio, package = "geepack")
write_table("cbpp_counts", cbpp, c("incidence", "size", "period", "herd"))
write_table("guimmun", mlmRev::guImmun, c("immun", "kid2p", "rural", "pcInd81", "mom", "comm"))
write_table("grouseticks", transform(grouseticks, HEIGHT = (HEIGHT - 460) / 100),
            c("TICKS", "YEAR", "HEIGHT", "BROOD", "INDEX", "LOCATION"))
write_table("verbagg", VerbAgg, c("r2", "Gender", "situ", "mode", "id", "item"))
write_table("contraception", transform(mlmRev::Contraception, age = round(age / 10, 3)),
            c("use", "age", "urban", "district"))
write_table("toenail", transform(toenail, time = round(time, 2)),
            c("outcome", "treatment", "time", "patientID"))
write_table("epil", transform(MASS::epil, lbase = round(lbase, 4)),
            c("y", "lbase", "trt", "period", "subject"))
write_table("ohio", ohio, c("resp", "age", "smoke", "id"))
write_table("mmmec", mlmRev::Mmmec, c("deaths", "expected", "uvb", "region"))

record_glmer <- function(table, formula, family, points = 1, link = NULL) {
  data <- read.csv(sprintf("data/%s.csv", table))
  is_negbin <- family == "negbin"
  model <- as.formula(gsub("C(", "factor(", formula, fixed = TRUE))
  run_fit <- function(family, ...) suppressWarnings(glmer(model, data, family, nAGQ = points, ...))
  default <- if (is_negbin) glmer.nb(model, data) else run_fit(do.call(family, as.list(link)))
  control <- glmerControl("bobyqa", tolPwrss = 1e-13, optCtrl = list(rhobeg = 0.02, rhoend = 1e-7))
  refine_fit <- function(family) {
    run_fit(family, control = control, start = getME(default, c("theta", "fixef")))
  }
  dispersion <- 1
  if (is_negbin) {
    compute_loglik <- function(shape) c(logLik(refine_fit(MASS::negative.binomial(shape))))
    range <- getME(default, "glmer.nb.theta") * c(0.9, 1.1)
    dispersion <- optimize(compute_loglik, range, maximum = TRUE)$maximum
  }
  fit <- refine_fit(if (is_negbin) MASS::negative.binomial(dispersion) else family(default))
  # With quadrature, lme4 omits the saturated log-likelihood.
  response <- fit@resp
  saturated <- if (points == 1) 0 else {
    with(response, -family$aic(y, n, y, weights, 0) / 2)
  }
  effects <- ranef(fit)[[1]]
  list(
    data = table, formula = formula,
    options = c(list(family = family, quadrature_points = points), link = link),
    loglik = c(logLik(fit)) + saturated, default_loglik = c(logLik(default)) + saturated,
    aic = AIC(fit) - 2 * saturated, coef = unname(fixef(fit)),
    se = unname(sqrt(diag(as.matrix(vcov(fit))))),
    sd = lapply(VarCorr(fit), function(block) I(unname(attr(block, "stddev")))),
    dispersion = dispersion,
    group = names(ranef(fit))[1], blup = head(effects[, 1], 5),
    blup_se = sqrt(attr(effects, "postVar")[1, 1, 1:5]),
    linear_predictor = unname(head(predict(fit), 5))
  )
}

herds <- "cbind(incidence, size - incidence) ~ C(period) + (1 | herd)"
nails <- "outcome ~ treatment * time + (1 | patientID)"
seizures <- "y ~ lbase + trt + period + "
cases <- list(
  "cbpp" = record_glmer("cbpp_counts", herds, "binomial"),
  "cbpp-9" = record_glmer("cbpp_counts", herds, "binomial", 9),
  "cbpp-cloglog" = record_glmer("cbpp_counts", herds, "binomial", link = "cloglog"),
  "guimmun" = record_glmer(
    "guimmun", "immun ~ kid2p + rural + pcInd81 + (1 | mom) + (1 | comm)", "binomial"
  ),
  "grouseticks" = record_glmer(
    "grouseticks", "TICKS ~ C(YEAR) + HEIGHT + (1 | BROOD) + (1 | INDEX) + (1 | LOCATION)", "poisson"
  ),
  "verbagg" = record_glmer("verbagg", "r2 ~ Gender + situ + mode + (1 | id) + (1 | item)", "binomial"),
  "contraception" = record_glmer(
    "contraception", "use ~ age + I(age^2) + urban + (urban | district)", "binomial"
  ),
  "toenail" = record_glmer("toenail", nails, "binomial"),
  "toenail-25" = record_glmer("toenail", nails, "binomial", 25),
  "ohio-probit" = record_glmer("ohio", "resp ~ age + smoke + (1 | id)", "binomial", link = "probit"),
  "epil" = record_glmer("epil", paste(seizures, "(period | subject)"), "poisson"),
  "epil-sqrt" = record_glmer("epil", paste(seizures, "(1 | subject)"), "poisson", link = "sqrt"),
  "epil-negbin" = record_glmer("epil", paste(seizures, "(1 | subject)"), "negbin"),
  "mmmec" = record_glmer("mmmec", "deaths ~ uvb + offset(log(expected)) + (1 | region)", "poisson")
)
writeLines(jsonlite::toJSON(cases, auto_unbox = TRUE, digits = 10, pretty = TRUE), "glmer.json")
