# The peers of bench/curve_accuracy.py. Usage: Rscript curve_accuracy.R mgcv|scam <directory>
arguments <- commandArgs(TRUE)
setwd(arguments[2])

record_gam <- function(name, formula, data) {
  fit <- mgcv::gam(as.formula(formula), data = data, method = "REML")
  results <- cbind(data, formula, fitted = fitted(fit), edf = sum(fit$edf), reml = fit$gcv.ubre[[1]])
  write.csv(results, paste0(name, ".csv"), row.names = FALSE)
}

if (arguments[1] == "mgcv") {
  curves <- list(
    sleepstudy = lme4::sleepstudy[c("Reaction", "Days", "Subject")],
    ChickWeight = ChickWeight[ChickWeight$Diet == 1, c("weight", "Time", "Chick")],
    Orange = Orange[c("circumference", "age", "Tree")],
    Loblolly = Loblolly[c("height", "age", "Seed")],
    Theoph = Theoph[c("conc", "Time", "Subject")],
    Indometh = Indometh[c("conc", "time", "Subject")],
    CO2 = CO2[c("uptake", "conc", "Plant")],
    BodyWeight = nlme::BodyWeight[c("weight", "Time", "Rat")],
    Oxboys = nlme::Oxboys[c("height", "age", "Subject")],
    Ovary = nlme::Ovary[c("follicles", "Time", "Mare")]
  )
  for (name in names(curves)) {
    columns <- as.list(curves[[name]])
    data <- data.frame(y = columns[[1]], x = columns[[2]], id = factor(as.character(columns[[3]])))
    record_gam(paste0("fs_", name), 'y ~ s(x, bs="cr", k=5) + s(x, id, bs="fs", xt="cr", k=5)', data)
  }
  series <- function(values) list(as.numeric(values), as.numeric(time(values)))
  adaptive <- list(
    mcycle = MASS::mcycle[c("accel", "times")],
    faithful = faithful,
    GAGurine = MASS::GAGurine[c("GAG", "Age")],
    Boston = MASS::Boston[c("medv", "lstat")],
    geyser = MASS::geyser[c("duration", "waiting")],
    wtloss = MASS::wtloss[c("Weight", "Days")],
    Theoph = Theoph[c("conc", "Time")],
    Nile = series(Nile),
    LakeHuron = series(LakeHuron),
    WWWusage = series(WWWusage)
  )
  for (name in names(adaptive)) {
    data <- data.frame(y = adaptive[[name]][[1]], x = adaptive[[name]][[2]])
    record_gam(paste0("ad_", name), 'y ~ s(x, bs="ad", k=30)', data)
  }
} else {
  data <- read.csv("simulated.csv")
  for (rows in split(seq_len(nrow(data)), data$replicate)) {
    basis <- data$basis[rows[1]]
    data$scam[rows] <- fitted(scam::scam(y ~ s(x, bs = basis), data = data[rows, ]))
  }
  write.csv(data, "simulated.csv", row.names = FALSE)
}
