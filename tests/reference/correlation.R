# Writes correlation.json and its data: nlme's and gamm's fits with AR(1) errors.
# Run from this directory:  Rscript correlation.R
library(nlme)

ovary <- transform(as.data.frame(Ovary), visit = ave(Time, Mare, FUN = rank))
ovary <- ovary[order(ovary$Mare, ovary$Time), ]  # nlme normalizes residuals in row order
ovary$w <- 1 + seq_len(nrow(ovary)) %% 3
datasets <- list(
  ovary = ovary,
  bodyweight = transform(as.data.frame(BodyWeight), Diet = paste0("d", Diet)),
  lakehuron = data.frame(level = c(LakeHuron), year = c(time(LakeHuron))),
  # Annual changes are negatively correlated. Some years are removed to leave gaps.
  nile = subset(data.frame(change = diff(c(Nile)), year = 1872:1970), year %% 7 != 0)
)
for (name in names(datasets)) {
  write.csv(datasets[[name]], sprintf("data/ar1_%s.csv", name), row.names = FALSE)
}

record <- function(data, formula, correlation, model, fitted = stats::fitted(model), ...) {
  list(
    data = data, formula = formula, correlation = correlation,
    options = list(method = tolower(model$method), ...),
    rho = unname(coef(model$modelStruct$corStruct, unconstrained = FALSE)),
    loglik = c(logLik(model)), sigma = model$sigma, fitted = unname(c(fitted)),
    se = I(unname(sqrt(diag(vcov(model))))),
    normalized = unname(c(residuals(model, type = "normalized")))
  )
}

wave <- follicles ~ sin(6.283185 * Time) + cos(6.283185 * Time)
wave_text <- "follicles ~ sin(6.283185 * Time) + cos(6.283185 * Time)"
smooth <- mgcv::gamm(
  follicles ~ s(Time, bs = "cr", k = 10), data = ovary, random = list(Mare = ~1),
  correlation = corAR1(form = ~visit | Mare), method = "REML"
)
cases <- with(datasets, list(
  lake_reml = record("lakehuron", "level ~ year", "ar1(year)",
    gls(level ~ year, lakehuron, corAR1(form = ~year))),
  lake_ml = record("lakehuron", "level ~ year", "ar1(year)",
    gls(level ~ year, lakehuron, corAR1(form = ~year), method = "ML")),
  negative_with_gaps = record("nile", "change ~ year", "ar1(year)",
    gls(change ~ year, nile, corAR1(form = ~year))),
  weighted = record("ovary", wave_text, "ar1(visit | Mare)",
    gls(wave, ovary, corAR1(form = ~visit | Mare), weights = varFixed(~I(1 / w))), weights = "w"),
  continuous = record("ovary", paste(wave_text, "+ (1 | Mare)"), "ar1(Time | Mare)",
    lme(wave, ovary, ~1 | Mare, corCAR1(form = ~Time | Mare))),
  random_slope = record("bodyweight", "weight ~ Time * Diet + (Time | Rat)", "ar1(Time | Rat)",
    lme(weight ~ Time * Diet, bodyweight, ~Time | Rat, corCAR1(form = ~Time | Rat))),
  smooth = record("ovary", "follicles ~ s(Time, k=10) + (1 | Mare)", "ar1(visit | Mare)", smooth$lme)
))
jsonlite::write_json(cases, "correlation.json", auto_unbox = TRUE, digits = 10)
