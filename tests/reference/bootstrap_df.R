# Rewrites bootstrap_df.json:  cd tests/reference && Rscript bootstrap_df.R

suppressMessages({
  library(jsonlite)
  library(lmerTest)
})

set.seed(1)
g <- rep(0:5, c(4, 9, 6, 12, 5, 8))
data <- data.frame(g = g, x = round(rnorm(length(g)), 3), treated = g %% 2)
data$y <- round(data$x + 1.5 * rnorm(6)[g + 1] + rnorm(length(g)), 3)
model <- lmer(y ~ x + treated + (1 | g), data)

writeLines(toJSON(list(
  data = as.list(data), df = unname(coef(summary(model))[, "df"]),
  curve_df = contest1D(model, c(1, 6, 1))$df
), auto_unbox = TRUE, digits = I(10)), "bootstrap_df.json")
