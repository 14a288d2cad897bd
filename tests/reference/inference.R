# Rewrites inference.json:  cd tests/reference && Rscript inference.R

suppressMessages({
  library(jsonlite)
  library(lme4)
  library(mgcv)
})

compute_profile_interval <- function(model, order) {
  unname(confint(model, "theta_", method = "profile", quiet = TRUE, devtol = 1e-6)[order, , drop = FALSE])
}
slopes <- lmer(Reaction ~ Days + (Days | Subject), sleepstudy, REML = FALSE)
herds <- glmer(cbind(incidence, size - incidence) ~ period + (1 | herd), cbpp, binomial)
smooth <- gam(accel ~ s(times, k = 20, bs = "cr"), data = MASS::mcycle, method = "REML")
report <- summary(smooth)

writeLines(toJSON(list(
  sleepstudy_profile = compute_profile_interval(slopes, c(1, 3, 2, 4)), cbpp_profile = compute_profile_interval(herds, 1),
  mcycle_terms = unname(report$s.table[1, ]), mcycle_parametric = unname(report$p.table[1, ]),
  mcycle_aic = smooth$aic
), auto_unbox = TRUE, digits = I(10)), "inference.json")
