# Rewrites type3.json, the type 3 tests of lmerTest and drop1:  cd tests/reference && Rscript type3.R
suppressMessages(library(lmerTest))
data <- read.csv("../../jaxsmooth/datasets/sleepstudy.csv")
row <- seq_len(nrow(data)) - 1
data$arm <- factor(data$Subject %% 3)
data$phase <- factor(pmin(data$Days %/% 3, 2))
data$is_odd <- row %% 2 == 1
data <- data[row %% 7 != 0 & row %% 11 != 3, ]

control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))
mixed <- anova(lmer(Reaction ~ arm * phase + arm * Days + (Days | Subject), data, control = control))
sum_contrasts <- list(arm = contr.sum, phase = contr.sum, is_odd = contr.sum)
linear <- lm(Reaction ~ arm * phase * is_odd + phase * Days, data, contrasts = sum_contrasts)
linear <- drop1(linear, . ~ ., test = "F")[-1, ]

to_rows <- function(table) lapply(split(table, rownames(table)), function(row) unname(unlist(row)))
jsonlite::write_json(
  list(
    mixed = to_rows(as.data.frame(mixed)[c("NumDF", "DenDF", "F value", "Pr(>F)")]),
    linear = to_rows(as.data.frame(linear)[c("Df", "F value", "Pr(>F)")])
  ),
  "type3.json", digits = 10, pretty = TRUE
)
