# Writes curves.json: gam on subject curves and on an adaptive smooth.
library(mgcv)

record_fit <- function(formula, data, ...) {
  fit <- gam(formula, data = data, method = "REML", ...)
  list(
    fitted = unname(fitted(fit)),
    se = as.vector(predict(fit, se.fit = TRUE)$se.fit),
    edf = sum(fit$edf),
    criterion = fit$gcv.ubre[[1]]
  )
}

results <- list(
  subject_curves = record_fit(
    Reaction ~ s(Days, bs = "cr", k = 5) + s(Days, Subject, bs = "fs", xt = "cr", k = 5),
    lme4::sleepstudy
  ),
  adaptive = record_fit(accel ~ s(times, bs = "ad", k = 30), MASS::mcycle)
)
jsonlite::write_json(results, "curves.json", auto_unbox = TRUE, digits = I(9))
