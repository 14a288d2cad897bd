# Rewrites mm.json:  cd tests/reference && Rscript mm.R
# The tables come from the R packages robustbase and datasets, whose help pages credit their sources.

library(robustbase)

record_case <- function(data, response, weights = NULL) {
  data <- data.frame(y = data[[response]], data[names(data) != response], row.names = NULL)
  set.seed(1)
  # Precision weights multiply the rows, which is how lmrob defines them.
  root <- if (is.null(weights)) 1 else sqrt(weights)
  model <- lmrob(I(root * data$y) ~ 0 + I(root * model.matrix(y ~ ., data)))
  stopifnot(model$converged)
  list(
    data = as.list(data), weights = weights, fitted = unname(fitted(model)) / root,
    scale = model$scale,
    robust_weights = unname(model$rweights), se = unname(sqrt(diag(vcov(model, cov = ".vcov.w"))))
  )
}

education <- transform(education[-1], Region = letters[Region])
cases <- list(
  hbk = record_case(hbk, "Y"),
  stackloss = record_case(stackloss, "stack.loss"),
  salinity = record_case(salinity, "Y"),
  weighted_salinity = record_case(salinity, "Y", rep(c(1, 2, 0.5, 4), 7)),
  stars = record_case(starsCYG, "log.light"),
  education = record_case(education, "Y")
)
jsonlite::write_json(cases, "mm.json", auto_unbox = TRUE, digits = 9, null = "null")
