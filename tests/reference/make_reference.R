# Rewrites the data and R's results:  cd tests/reference && Rscript make_reference.R
# Cases share k and a row count where they can, since each new shape is compiled anew.

suppressMessages({
  library(jsonlite)
  library(mgcv)
  library(lme4)
})
invisible(Sys.setlocale("LC_COLLATE", "C")) # Python's order of factor levels
source("data.R")
source("record.R")

curves <- list(
  mcycle = c("accel", "times"), cars = c("dist", "speed"), nile = c("value", "year"),
  huron = c("value", "year"), wtloss = c("Weight", "Days"), airquality = c("Ozone", "Temp")
)
smooth <- list()
for (table in names(curves)) {
  y <- curves[[table]][1]
  x <- curves[[table]][2]
  for (degree in 1:2) for (method in c("reml", "ml")) {
    n_knots <- if (table != "mcycle") 9 - degree
    smooth[[sprintf("%s-trunc%d-%s", table, degree, method)]] <-
      record_lme(table, y, x, method, degree, n_knots)
  }
  for (bs in c("cr", "ps", "cc")) for (method in c("reml", "ml", "gcv")) {
    k <- (if (table == "mcycle") 20 else 10) + (bs == "cc")
    formula <- sprintf('%s ~ s(%s, k=%d, bs="%s")', y, x, k, bs)
    smooth[[paste(table, bs, method, sep = "-")]] <- record_gam(table, formula, method)
  }
}
mcycle_formula <- 'accel ~ s(times, k=20, bs="cr")'
write_cases("smooth", c(smooth, list(
  "weights-reml" = record_gam("mcycle", mcycle_formula, weights = "w"),
  "weights-gcv" = record_gam("mcycle", mcycle_formula, "gcv", weights = "w"),
  "fixed-lam" = record_gam("mcycle", mcycle_formula, lam = 500),
  "linear-term" = record_gam("airquality", 'Ozone ~ s(Wind, k=10, bs="cr") + Temp'),
  "factor-term" = record_gam("whiteside", 'Gas ~ s(Temp, k=10, bs="cr") + Insul')
)))

build_formula <- function(response, ..., k = 10) {
  paste(response, "~", paste(sprintf('s(%s, k=%d, bs="cr")', c(...), k), collapse = " + "))
}
four_smooths <- build_formula("y", "a", "b", "c", "idle")
write_cases("additive", list(
  "four-reml" = record_gam("additive", four_smooths),
  "four-weights" = record_gam("additive", four_smooths, weights = "w"),
  "four-ml" = record_gam("additive", four_smooths, "ml"),
  "four-gcv" = record_gam("additive", four_smooths, "gcv"),
  "four-fixed-lam" = record_gam("additive", four_smooths, lam = c(0.1, 0.01, 0.001, 1)),
  "airquality" = record_gam("airquality", build_formula("log(Ozone)", "Wind", "Temp")),
  "trees" = record_gam("trees", build_formula("Volume", "Girth", "Height")),
  "mixed-bases" = record_gam(
    "additive", 'y ~ s(a, k=10, bs="cc") + s(c, k=12, bs="ps") + g * b + log(w)'
  ),
  "by-factor" = record_gam("additive", 'y_by ~ g + s(a, k=10, bs="cr", by=g)'),
  "by-factor-whiteside" = record_gam("whiteside", 'Gas ~ Insul + s(Temp, k=10, bs="cr", by=Insul)'),
  "by-numeric" = record_gam("additive", 'y_by ~ s(a, k=10, bs="cr") + s(b, k=10, bs="cr", by=v)'),
  "te-topo" = record_gam("topo", "z ~ te(x, y, k=5)"),
  "te-airquality" = record_gam("airquality", "Ozone ~ te(Wind, Temp, k=5)"),
  "te-ps" = record_gam("topo", 'z ~ te(x, y, k=5, bs="ps")'),
  "te-ml" = record_gam("topo", "z ~ te(x, y, k=5)", "ml"),
  "te-offset" = record_gam("additive", "y_te ~ te(a, b, k=c(6, 4)) + offset(o)"),
  "no-intercept" = record_gam("whiteside", 'Gas ~ 0 + Insul + s(Temp, k=10, bs="cr")'),
  "no-constant" = record_gam("additive", 'y_by ~ 0 + v + s(a, k=10, bs="cr")'),
  "random-intercept" = record_gam("crossed", 'y ~ s(x, k=10, bs="cr") + s(person, bs="re")'),
  "random-intercept-air" = record_gam(
    "airquality", 'Ozone ~ s(Temp, k=10, bs="cr") + s(Month, bs="re")'
  )
))

# With k=10 the tensor product shares only its linear functions; with k=9 or k=5, whole margins.
build_overlap_formula <- function(response, a, b, k) {
  sprintf("%s + te(%s, %s, k=5)", build_formula(response, a, b, k = k), a, b)
}
write_cases("overlap", list(
  "linear" = record_gam("airquality", build_overlap_formula("Ozone", "Wind", "Temp", 10)),
  "linear-ml" = record_gam("airquality", build_overlap_formula("Ozone", "Wind", "Temp", 10), "ml"),
  "nested" = record_gam("airquality", build_overlap_formula("log(Ozone)", "Wind", "Temp", 5)),
  "nested-ml" = record_gam(
    "airquality", build_overlap_formula("log(Ozone)", "Wind", "Temp", 9), "ml"
  ),
  "tensor-first" = record_gam("topo", 'z ~ te(x, y, k=4) + s(x, k=6, bs="ps")'),
  "two-tensors" = record_gam("additive", "y_te ~ te(a, c, k=4) + te(a, b, k=4)"),
  "three-margins" = record_gam("additive", 'y_te ~ s(a, k=6, bs="cr") + te(a, b, c, k=3)'),
  "by-numeric" = record_gam("additive", 'y_by ~ s(b, k=6, bs="cr", by=v) + te(a, b, k=4, by=v)'),
  "by-factor" = record_gam("additive", 'y_by ~ g + s(a, k=6, bs="cr", by=g) + te(a, b, k=3, by=g)'),
  "null-cyclic" = record_gam("additive", 'y ~ s(a, k=10, bs="cr") + s(idle, k=10, bs="cc")')
))

slope_formula <- "Reaction ~ Days + (Days | Subject)"
write_cases("mixed", list(
  "sleepstudy" = record_lmer("sleepstudy", slope_formula),
  "sleepstudy-ml" = record_lmer("sleepstudy", slope_formula, "ml"),
  "sleepstudy-weights" = record_lmer("sleepstudy", slope_formula, weights = "w"),
  "sleepstudy-uncorrelated" = record_lmer("sleepstudy", "Reaction ~ Days + (Days || Subject)"),
  "penicillin" = record_lmer("penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)"),
  "pastes" = record_lmer("pastes", "strength ~ 1 + (1 | batch/cask)"),
  "dyestuff" = record_lmer("dyestuff", "Yield ~ 1 + (1 | Batch)"),
  "dyestuff2" = record_lmer("dyestuff2", "Yield ~ 1 + (1 | Batch)"),
  "orthodont" = record_lmer("orthodont", "distance ~ age * Sex + (age | Subject)"),
  "crossed-slopes" = record_lmer("crossed", "y ~ x + (x | person) + (x | item)"),
  "cbpp" = record_lmer("cbpp", "share ~ period + (1 | herd)", "ml", "size", "binomial")
))

event <- build_formula("event", "a", "b")
share <- build_formula("share", "a", "b")
diabetic <- build_formula("diabetic", "age", "bmi")
count <- paste(build_formula("count", "a", "b"), "+ offset(log(exposure))")
clumped <- paste(build_formula("clumped", "a", "b"), "+ offset(log(exposure))")
amount <- build_formula("amount", "a", "b")
families <- list()
for (link in c("logit", "probit", "cloglog")) {
  families[[paste0(link, "-pima")]] <-
    record_gam("pima", diabetic, family = "binomial", link = link)
  families[[paste0(link, "-proportions")]] <-
    record_gam("counts", share, family = "binomial", link = link, weights = "trials")
}
write_cases("families", c(families, list(
  "logit-menarche" = record_gam(
    "menarche", build_formula("share", "Age"), family = "binomial", weights = "Total"
  ),
  "logit-binary" = record_gam("counts", event, family = "binomial"),
  "logit-ml" = record_gam("counts", event, "ml", "binomial"),
  "poisson-offset" = record_gam("counts", count, family = "poisson"),
  "poisson-discoveries" = record_gam(
    "discoveries", build_formula("value", "year"), family = "poisson"
  ),
  "poisson-ml" = record_gam("counts", count, "ml", "poisson"),
  "poisson-ubre" = record_gam("counts", count, "gcv", "poisson"),
  "gamma-simulated" = record_gam("counts", amount, family = "gamma"),
  "gamma-airquality" = record_gam(
    "airquality", build_formula("Ozone", "Wind", "Temp"), family = "gamma"
  ),
  "gamma-gcv" = record_gam("counts", amount, "gcv", "gamma"),
  "negbin-offset" = record_gam("counts", clumped, family = "negbin"),
  "negbin-discoveries" = record_gam(
    "discoveries", build_formula("value", "year"), family = "negbin"
  )
)))
