# REML log-likelihoods from mgcv and lme4, at their defaults:  Rscript random_models.R MODELS RESULTS

arguments <- commandArgs(trailingOnly = TRUE)

fit_model <- function(model) {
  formula <- as.formula(model$formula)
  data <- as.data.frame(model$data, stringsAsFactors = TRUE)
  if (grepl("|", model$formula, fixed = TRUE)) {
    return(list(loglik = as.numeric(logLik(lme4::lmer(formula, data)))))
  }
  setup <- mgcv::gam(formula, data = data, fit = FALSE)
  fit <- mgcv::gam(G = setup, method = "REML")
  # On very skewed x, mgcv rounds a penalty's smallest eigenvalues to 0, and so fits another model.
  unpenalized <- mgcv:::totalPenaltySpace(setup$S, setup$H, setup$off, ncol(setup$X))$Z
  if (ncol(unpenalized) > setup$nsdf + sum(sapply(setup$smooth, `[[`, "null.space.dim"))) {
    return(list(lam = I(unname(fit$sp) / unlist(lapply(setup$smooth, `[[`, "S.scale")))))
  }
  list(loglik = -as.numeric(fit$gcv.ubre))
}

models <- jsonlite::fromJSON(arguments[1], simplifyDataFrame = FALSE)
results <- suppressMessages(suppressWarnings(lapply(models, fit_model)))
jsonlite::write_json(results, arguments[2], digits = NA, auto_unbox = TRUE)
