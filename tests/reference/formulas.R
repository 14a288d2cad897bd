# Writes formulas.json:  cd tests/reference && Rscript formulas.R
suppressMessages({library(mgcv); library(lme4); library(jsonlite)})
set.seed(1)

# A full factorial with six rows in each cell, so that any rank deficiency is structural.
cells <- expand.grid(f = 0:2, g = 0:1, o = 0:2, flag = 0:1, sign = c(-1, 1), replicate = 1:6)
i <- seq_len(nrow(cells))
data <- data.frame(
  y = sin(i^2), x = cos(2 * i^2), f = factor(cells$f), flag = cells$flag == 1,
  z = cells$sign * (1.5 + sin(3 * i^2)), g = factor(cells$g), o = ordered(cells$o)
)

# R drops the right operand of `*` and `/` if the left has no terms, so operands always have some.
generate_operand <- function(depth, min_terms = 1) repeat {
  text <- generate_terms(depth)
  labels <- attr(terms(as.formula(paste("y ~", text)), data = data), "term.labels")
  if (length(labels) >= min_terms) return(text)
}

generate_terms <- function(depth) {
  if (depth == 0 || runif(1) < 0.15) {
    return(sample(c("x", "z", "f", "g", "o", "flag", "I(z > 0)", "."), 1, prob = c(rep(4, 6), 2, 1)))
  }
  left <- generate_operand(depth - 1)
  operator <- sample(c("+", "-", ":", "*", "/"), 1, prob = c(4, 1, 4, 2, 1))
  if (operator != "+" && grepl("-", left)) left <- sprintf("(%s)", left)
  text <- paste(left, operator, generate_operand(depth - 1))
  if (runif(1) < 0.08) return(sprintf("(%s)^%d", generate_operand(depth, 2), sample(2:3, 1)))
  patterns <- c("%s", "(%s)", "(%s - 1)", "(0 + %s)", "(1 + %s)")
  sprintf(sample(patterns, 1, prob = c(8, 6, 1, 1, 2)), text)
}

generate_formula <- function() {
  parts <- replicate(sample(1:3, 1), generate_operand(sample(1:2, 1)))
  paste0(
    sample(c("", "0 + ", "-1 + "), 1, prob = c(6, 1, 1)), paste(parts, collapse = " + "),
    sample(c("", " - 1", " + 1", " - (f - 1)", " + offset(z)", " + offset(exp(x)) + offset(z)"),
           1, prob = c(8, 1, 1, 1, 2, 1))
  )
}

# The rank, and the squared norm of y's projection, which almost surely identifies the column space.
describe_design <- function(text) {
  frame <- model.frame(as.formula(paste("y ~", text)), data)
  decomposition <- qr(model.matrix(terms(frame), frame))
  list(text, decomposition$rank, sum(qr.fitted(decomposition, data$y)^2),
       sum(model.offset(frame) * data$y))
}

texts <- c(
  "(x - 1)", ". + offset(z)", "x:flag", "0 + flag", "(1 + x):f", "(. + x)^2", "x:z + x:f",
  "x:z + x:o", "x:f + f:o", "0 + x:f + x:g", "f:g:o", replicate(600, generate_formula())
)
designs <- lapply(unique(texts), describe_design)

data$response <- with(data, y / 2 + sin(3 * x) + (o == 1) * x^2 + (o == 2) * cos(4 * x))
rows <- seq(1, nrow(data), by = 31)
difference <- gam(
  response ~ o + s(x, bs = "cr", k = 6) + s(x, by = o, bs = "cr", k = 6), data = data, method = "REML"
)
predicted <- predict(difference, data[rows, ], se.fit = TRUE)

data$group <- (i - 1) %/% 18
data$grouped <- with(data, y + sin(5 * group) + (f == 1) * cos(7 * group) + (f == 2) * 2 * sin(group^2))
uncorrelated <- lmer(
  grouped ~ f + (1 | group) + (0 + dummy(f, "1") | group) + (0 + dummy(f, "2") | group), data
)

counts <- glm(cbind(incidence, size - incidence) ~ period, binomial, cbpp)

reference <- list(
  difference_smooth = list(
    edf = sum(difference$edf), predict = as.vector(predicted$fit), se = as.vector(predicted$se.fit)
  ),
  uncorrelated = list(loglik = as.numeric(logLik(uncorrelated)), sd = as.data.frame(VarCorr(uncorrelated))$sdcor),
  counts = list(coef = unname(coef(counts)), se = unname(sqrt(diag(vcov(counts)))), aic = AIC(counts)),
  designs = designs
)
writeLines(gsub("],[", "],\n[", toJSON(reference, auto_unbox = TRUE, digits = I(12)), fixed = TRUE), "formulas.json")
