# Writes distributions.json: mgcv's scat, betar, tw, quasi families and Gaussian log link.
library(mgcv)
library(jsonlite)

read_table <- function(name) read.csv(file.path("data", paste0(name, ".csv")))
smooth <- function(x, k = 10) sprintf("s(%s, bs='cr', k=%d)", x, k)
families <- list(
  student = scat, beta = betar, tweedie = tw, quasipoisson = quasipoisson,
  quasibinomial = quasibinomial, gaussian = function() gaussian(link = "log")
)

fit_case <- function(family, data, response, terms, group = NULL, weights = NULL) {
  frame <- na.omit(data)
  frame$y <- eval(parse(text = response), frame)
  frame$w <- if (is.null(weights)) 1 else frame[[weights]]
  formula <- reference_formula <- paste("y ~", paste(terms, collapse = " + "))
  if (!is.null(group)) {
    frame[[group]] <- factor(frame[[group]])
    formula <- sprintf("%s + (1 | %s)", formula, group)
    reference_formula <- sprintf("%s + s(%s, bs='re')", reference_formula, group)
  }
  fit <- gam(as.formula(reference_formula), families[[family]](), frame, weights = w, method = "REML")
  list(
    family = family, formula = formula, data = frame[c(all.vars(fit$pred.formula), "y", "w")],
    fitted = as.numeric(fitted(fit)), se = as.numeric(predict(fit, se.fit = TRUE)$se.fit),
    edf = sum(fit$edf), scale = fit$sig2, criterion = as.numeric(fit$gcv.ubre),
    theta = if (is.null(fit$family$getTheta)) NA else I(fit$family$getTheta(TRUE))
  )
}

discoveries <- data.frame(year = 1860:1959, count = as.numeric(discoveries))
ozone <- airquality[c("Ozone", "Temp", "Wind")]
cbpp <- transform(lme4::cbpp, period = as.numeric(period))
cases <- list(
  student_mcycle = fit_case("student", MASS::mcycle, "accel", smooth("times")),
  student_ozone = fit_case("student", ozone, "Ozone", smooth("Temp")),
  student_sleepstudy = fit_case("student", lme4::sleepstudy, "Reaction", "Days", "Subject"),
  beta_swiss = fit_case("beta", swiss, "Agriculture / 100", smooth("Examination")),
  beta_crime = fit_case("beta", MASS::UScrime, "U1 / 1000", smooth("U2")),
  beta_orchard = fit_case("beta", OrchardSprays, "decrease / 200", "rowpos", "treatment"),
  tweedie_ozone = fit_case("tweedie", ozone, "Ozone", smooth("Temp")),
  tweedie_quine = fit_case("tweedie", transform(MASS::quine, Age = as.numeric(Age)), "Days", smooth("Age", 4)),
  tweedie_orchard = fit_case("tweedie", OrchardSprays, "decrease", "rowpos", "treatment"),
  quasipoisson_discoveries = fit_case("quasipoisson", discoveries, "count", smooth("year")),
  quasipoisson_ozone = fit_case("quasipoisson", ozone, "Ozone", smooth("Temp")),
  quasibinomial_menarche = fit_case("quasibinomial", MASS::menarche, "Menarche / Total", smooth("Age"), weights = "Total"),
  quasibinomial_swiss = fit_case("quasibinomial", swiss, "Agriculture / 100", smooth("Examination")),
  quasibinomial_cbpp = fit_case("quasibinomial", cbpp, "incidence / size", "period", "herd", "size"),
  gaussian_ozone = fit_case("gaussian", ozone, "Ozone", smooth("Temp")),
  gaussian_trees = fit_case("gaussian", trees, "Volume", smooth("Girth"))
)
write_json(cases, "distributions.json", dataframe = "columns", auto_unbox = TRUE, digits = I(8))
