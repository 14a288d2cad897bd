# Inputs on which a solver can converge to a wrong solution, with R's fits:  Rscript solvers.R

set.seed(20)

fit_ratings <- function(row_count, slope, noise) {
  data <- data.frame(x = round(runif(row_count), 3), f = sample(c("a", "b"), row_count, TRUE))
  data$y <- pmin(pmax(round(3.6 + slope * data$x + rnorm(row_count, 0, noise)), 1), 5)
  fit <- MASS::rlm(y ~ x + f, data, k = 1.5, acc = 1e-12, maxit = 1000)
  list(data = data, coef = coef(fit), se = coef(summary(fit))[, 2], scale = fit$s)
}

fit_link <- function(family, link, mean, start) {
  data <- data.frame(x = round(runif(120), 3))
  data$y <- switch(family,
    poisson = rpois(120, mean(data$x)),
    binomial = rbinom(120, 1, mean(data$x)),
    Gamma = round(rgamma(120, 2, 2 / mean(data$x)), 4)
  )
  control <- glm.control(epsilon = 1e-14, maxit = 1000)
  fit <- suppressWarnings(glm(y ~ x, get(family)(link), data, start = start, control = control))
  stopifnot(fit$converged, !fit$boundary)
  list(data = data, family = tolower(family), link = link, coef = coef(fit))
}

fit_slopes <- function(data) {
  formula <- sprintf("y ~ %s + (%s | g)", data$slopes[1], data$slopes[1])
  list(formula = formula, loglik = c(logLik(suppressMessages(lme4::lmer(formula, data)))))
}
skewed <- read.csv("data/skewed_slopes.csv")

overlapping <- mgcv::gam(
  log(Ozone) ~ s(Wind, bs = "cr") + s(Temp, bs = "cr") + te(Wind, Temp),
  data = read.csv("data/airquality.csv"), method = "ML"
)

results <- list(
  overlapping_loglik = -unname(overlapping$gcv.ubre),
  slopes = unname(lapply(split(skewed, skewed$data_set), fit_slopes)),
  ratings = Map(fit_ratings, c(120, 120, 90, 100), c(0.9, 1.2, -0.8, 0.7), c(0.4, 0.35, 0.5, 0.55)),
  links = list(
    fit_link("poisson", "identity", function(x) 0.6 + 6 * x, c(1, 1)),
    fit_link("binomial", "log", function(x) exp(-0.3 - 2 * x), c(-1, 0)),
    fit_link("Gamma", "identity", function(x) 0.1 + 5 * x, c(1, 1))
  )
)
jsonlite::write_json(results, "solvers.json", digits = NA, auto_unbox = TRUE, dataframe = "columns")
