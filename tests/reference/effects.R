# Rewrites effects.json and its tables:  cd tests/reference && Rscript effects.R
# It records the term tests of lmerTest, car and anova.gam, emmeans' tables, and model comparisons.
suppressMessages({library(lmerTest); library(emmeans); library(mgcv)})
emm_options(lmer.df = "satterthwaite", msg.interaction = FALSE)

to_text <- function(data) data.frame(lapply(data, function(x) if (is.factor(x)) as.character(x) else x))
tables <- list(
  genotype = MASS::genotype,
  quine = MASS::quine,
  chickweight = transform(ChickWeight, Diet = paste0("d", Diet), Chick = paste0("c", Chick)),
  insurance = with(MASS::Insurance, data.frame(
    District = paste0("d", District), Age = paste0("a", as.integer(Age)), Holders, Claims)),
  mtcars = mtcars[c("mpg", "cyl", "am", "wt", "gear")]
)
for (name in names(tables)) {
  write.csv(to_text(tables[[name]]), sprintf("data/%s.csv", name), row.names = FALSE, quote = FALSE)
}
read_table <- function(name) {
  directory <- if (startsWith(name, "oats")) "../../jaxsmooth/datasets" else "data"
  data <- read.csv(file.path(directory, paste0(sub("_unbalanced", "", name), ".csv")), stringsAsFactors = TRUE)
  if (endsWith(name, "_unbalanced")) data[seq_len(nrow(data)) %% 7 != 1, ] else data
}
control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))
fit_model <- function(text, data, family, ...) {
  formula <- as.formula(gsub("C(", "factor(", gsub("k=", 'bs="cr", k=', text), fixed = TRUE))
  if (grepl("|", text, fixed = TRUE)) return(do.call(lmer, list(formula, data, control = control)))
  if (grepl("s(", text, fixed = TRUE)) return(gam(formula, family, data, method = "REML"))
  if (family == "gaussian") return(do.call(lm, list(formula, data)))
  do.call(glm, list(formula, family, data, control = list(epsilon = 1e-12)))
}

# A row of num_df, den_df, statistic and p_value for each term; null where R has no such value.
record_tests <- function(text, data, family, type) {
  previous <- options(contrasts = c(if (grepl("|", text, fixed = TRUE)) "contr.treatment" else "contr.sum", "contr.poly"))
  on.exit(options(previous))
  model <- fit_model(text, data, family)
  if (inherits(model, "gam")) {
    table <- anova(model)$pTerms.table
    return(unname(cbind(table[, 1], NA, table[, 2], table[, 3])))
  }
  if (inherits(model, "merMod") && type == 3) return(unname(as.matrix(anova(model)[3:6])))
  is_linear <- identical(class(model), "lm")
  table <- if (inherits(model, "glm")) car::Anova(model, type = type, test.statistic = "Wald") else car::Anova(model, type = type)
  table <- table[!rownames(table) %in% c("(Intercept)", "Residuals"), ]
  if (is_linear) return(cbind(table$Df, df.residual(model), table$F, table$Pr))
  if (inherits(model, "merMod")) cbind(table$Df, NA, table$Chisq / table$Df, NA) else cbind(table$Df, NA, table$Chisq, table$Pr)
}
record_case <- function(table, text, factor, by = NULL, family = "gaussian") {
  data <- read_table(table)
  model <- fit_model(text, data, family)
  means <- emmeans(model, factor, by = by, data = data, df = if (family != "gaussian") Inf)
  get_values <- function(x) {
    x <- as.data.frame(x)
    start <- which(names(x) == "SE") - 1
    unname(as.matrix(x[setdiff(names(x)[start:ncol(x)], "null")]))
  }
  list(
    table = table, formula = text, family = family, factor = factor, by = by,
    type3 = record_tests(text, data, family, 3), type2 = record_tests(text, data, family, 2),
    means = get_values(summary(means, type = "response")),
    pairs = get_values(summary(pairs(means), infer = TRUE)),
    response_pairs = if (family != "gaussian") get_values(summary(pairs(regrid(means)), infer = TRUE)),
    goodness = if (!inherits(model, "merMod")) {
      reference <- if (inherits(model, "gam")) model else gam(formula(model), family, data)
      c(reference$null.deviance, summary(reference)$dev.expl, summary(reference)$r.sq, df.residual(reference))
    },
    concurvity = if (inherits(model, "gam")) unname(t(concurvity(model)[1:2, -1, drop = FALSE]))
  )
}
split_plot <- "yield ~ variety * C(nitrogen) + (1 | block/variety)"
cases <- list(
  record_case("oats", split_plot, "variety"),
  record_case("oats_unbalanced", split_plot, "nitrogen", "variety"),
  record_case("orthodont", "distance ~ age * Sex + (age | Subject)", "Sex"),
  record_case("chickweight", "weight ~ Time * Diet + (Time | Chick)", "Diet"),
  record_case("genotype", "Wt ~ Litter * Mother", "Mother"),
  record_case("whiteside", "Gas ~ Insul * Temp", "Insul"),
  record_case("mtcars", "mpg ~ C(cyl) * am + C(gear) + log(wt)", "cyl"),
  record_case("quine", "Days ~ Eth * Sex * Age + Lrn", "Age", "Eth", family = "poisson"),
  record_case("insurance", "Claims ~ District + Age + offset(log(Holders))", "Age", family = "poisson"),
  record_case("airquality", "Ozone ~ Month + s(Temp, k=8) + s(Wind, k=8)", "Month")
)

chicks <- read_table("chickweight")
fit_chicks <- function(text) fit_model(text, chicks, "gaussian")
comparisons <- list(
  fixed = anova(fit_chicks("weight ~ Time + (Time | Chick)"), fit_chicks("weight ~ Time * Diet + (Time | Chick)"))[2, c("Df", "Chisq", "Pr(>Chisq)")],
  variance = ranova(fit_model("distance ~ age * Sex + (age | Subject)", read_table("orthodont"), "gaussian"))[2, c("Df", "LRT")],
  linear = with(list(data = read_table("genotype")), anova(lm(Wt ~ Mother, data), lm(Wt ~ Litter * Mother, data)))[2, c("Df", "Pr(>F)")]
)
orthodont <- nlme::lme(distance ~ age * Sex, read_table("orthodont"), ~ age | Subject)
jsonlite::write_json(
  list(
    cases = cases, comparisons = lapply(comparisons, function(row) unname(unlist(row))),
    autocorrelation = nlme::ACF(orthodont)$ACF[-1]
  ),
  "effects.json", digits = I(8), auto_unbox = TRUE, null = "null", na = "null"
)
