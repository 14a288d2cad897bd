# Rewrites model_checks.json:  cd tests/reference && Rscript model_checks.R

suppressMessages({
  library(jsonlite)
  library(mgcv)
  library(lme4)
})
source("record.R")

sleep <- read_table("sleepstudy")
mixed <- lapply(
  c("Reaction ~ 1 + (1 | Subject)", "Reaction ~ Days + (1 | Subject)"), lmer, data = sleep
)
linear <- lm(Reaction ~ Days, sleep)
table <- suppressMessages(anova(mixed[[1]], mixed[[2]]))

air <- read_table("airquality")
additive <- lapply(
  c(Ozone ~ s(Wind, k = 10, bs = "cr"), Ozone ~ s(Wind, k = 10, bs = "cr") + Temp),
  gam, data = air, method = "ML"
)
counts <- MASS::glm.nb(value ~ year, read_table("discoveries"))

write_json(
  list(
    mixed_aic = c(table$AIC, AIC(linear)), mixed_loglik = c(table$logLik, logLik(linear)),
    additive_loglik = -vapply(additive, `[[`, 0, "gcv.ubre"), negbin_aic = AIC(counts)
  ),
  "model_checks.json", digits = I(10), auto_unbox = TRUE
)
