# Writes dispersion.json: the fits of mgcv's gaulss and of nlme's variance functions.
# Run from this directory, after data.R and correlation.R:  Rscript dispersion.R
library(mgcv)

read_data <- function(name) read.csv(sprintf("data/%s.csv", name), stringsAsFactors = TRUE)

record_gaulss <- function(data, mean, dispersion) {
  with_basis <- function(text) as.formula(gsub("(s\\([^)]*)\\)", "\\1, bs='cr')", text))
  model <- gam(list(with_basis(mean), with_basis(dispersion)), family = gaulss(), data = read_data(data))
  list(
    data = data, formula = mean, dispersion = dispersion, method = "reml",
    fitted = fitted(model)[, 1], sigma = 1 / fitted(model)[, 2],
    fitted_se = unname(predict(model, se.fit = TRUE)$se.fit[, 1])
  )
}

record_nlme <- function(data, formula, dispersion, model) {
  list(
    data = data, formula = formula, dispersion = dispersion, method = tolower(model$method),
    fitted = unname(c(fitted(model))),
    sigma = unname(c(residuals(model) / residuals(model, type = "pearson"))),
    loglik = c(logLik(model)), se = unname(sqrt(diag(vcov(model))))
  )
}

cars <- read_data("cars")
whiteside <- read_data("whiteside")
orthodont <- read_data("orthodont")
bodyweight <- read_data("ar1_bodyweight")
airquality <- read_data("airquality")
cases <- list(
  gaulss_mcycle = record_gaulss("mcycle", "accel ~ s(times, k=20)", "~ s(times, k=10)"),
  gaulss_airquality = record_gaulss("airquality", "Ozone ~ s(Temp, k=10) + s(Wind, k=10)", "~ s(Temp, k=10)"),
  gaulss_cars = record_gaulss("cars", "dist ~ s(speed, k=10)", "~ speed"),
  ident_whiteside = record_nlme("whiteside", "Gas ~ Temp", "~ Insul",
    gls(Gas ~ Temp, whiteside, weights = varIdent(form = ~ 1 | Insul))),
  ident_orthodont = record_nlme("orthodont", "distance ~ age + (1 | Subject)", "~ Sex",
    lme(distance ~ age, orthodont, ~ 1 | Subject, weights = varIdent(form = ~ 1 | Sex))),
  ident_orthodont_ml = record_nlme("orthodont", "distance ~ age + (1 | Subject)", "~ Sex",
    lme(distance ~ age, orthodont, ~ 1 | Subject, weights = varIdent(form = ~ 1 | Sex), method = "ML")),
  exp_cars = record_nlme("cars", "dist ~ speed", "~ speed",
    gls(dist ~ speed, cars, weights = varExp(form = ~speed))),
  exp_bodyweight = record_nlme("ar1_bodyweight", "weight ~ Time + (1 + Time | Rat)", "~ Time",
    lme(weight ~ Time, bodyweight, ~ Time | Rat, weights = varExp(form = ~Time))),
  power_cars = record_nlme("cars", "dist ~ speed", "~ log(speed)",
    gls(dist ~ speed, cars, weights = varPower(form = ~speed))),
  power_airquality = record_nlme("airquality", "Ozone ~ Temp", "~ log(Wind)",
    gls(Ozone ~ Temp, airquality, weights = varPower(form = ~Wind)))
)
jsonlite::write_json(cases, "dispersion.json", digits = 8, auto_unbox = TRUE)
