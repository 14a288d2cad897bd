# Rewrites ridge.json:  cd tests/reference && Rscript ridge.R
# The tables come from the R packages datasets and MASS, where their help pages credit their sources.

suppressMessages({
  library(jsonlite)
  library(MASS)
})

record_case <- function(data, response, weights = NULL) {
  data <- data.frame(y = data[[response]], data[names(data) != response], row.names = NULL)
  w <- if (is.null(weights)) rep(1, nrow(data)) else weights
  robust <- rlm(y ~ ., data, weights = w, k = 1.5, acc = 1e-11, maxit = 5000, scale.est = "MAD")
  stopifnot(robust$converged)
  ols <- lm(y ~ ., data, weights = w)
  ks <- c(0.001, 0.05, 2)
  list(
    data = as.list(data), weights = weights,
    rlm = list(
      coef = unname(coef(robust)), se = unname(coef(summary(robust))[, 2]), scale = robust$s,
      weights = unname(robust$w)
    ),
    lm = list(
      coef = unname(coef(ols)), se = unname(coef(summary(ols))[, 2]), sigma = sigma(ols),
      confint = unname(confint(ols)),
      prediction = unname(predict(ols, data[1:3, ], interval = "prediction", weights = 1))
    ),
    ridge = if (is.null(weights)) {
      path <- lm.ridge(y ~ ., data, lambda = nrow(data) * ks)
      list(k = ks, coef = unname(coef(path)), hkb = path$kHKB, lawless_wang = path$kLW)
    }
  )
}

cases <- list(
  stackloss = record_case(stackloss, "stack.loss"),
  weighted = record_case(stackloss, "stack.loss", 1 + seq_len(21) %% 4),
  trees = record_case(cbind(trees, Area = trees$Girth^2), "Volume"),
  hills = record_case(cbind(hills, both = hills$dist * hills$climb), "time"),
  rock = record_case(rock, "perm"),
  air = record_case(na.omit(airquality)[1:4], "Ozone"),
  longley = record_case(longley, "Employed")
)
lines <- vapply(cases, function(x) {
  toJSON(Filter(Negate(is.null), x), auto_unbox = TRUE, digits = I(12))
}, "")
writeLines(c("{", paste0('"', names(cases), '":', lines, collapse = ",\n"), "}"), "ridge.json")
