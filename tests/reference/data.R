# Writes data/*.csv. Labels become text, so that R and pandas read the same factors.

save_table <- function(name, frame) {
  write.csv(frame, file.path("data", paste0(name, ".csv")), row.names = FALSE, quote = FALSE)
}
format_labels <- function(prefix, codes) sprintf("%s%02d", prefix, as.integer(as.character(codes)))
series_to_frame <- function(values) {
  data.frame(year = as.numeric(time(values)), value = as.numeric(values))
}

save_table("mcycle", transform(MASS::mcycle, w = ifelse(times < 14, 25, ifelse(times < 40, 1, 4))))
save_table("cars", cars)
save_table("nile", series_to_frame(Nile))
save_table("huron", series_to_frame(LakeHuron))
save_table("wtloss", MASS::wtloss)
save_table("airquality", with(na.omit(airquality), data.frame(
  Ozone, Solar = Solar.R, Wind, Temp, Month = format_labels("m", Month), Day
)))
save_table("trees", trees)
save_table("topo", MASS::topo)
save_table("whiteside", MASS::whiteside)
save_table("discoveries", series_to_frame(discoveries))
save_table("pima", with(MASS::Pima.tr, data.frame(diabetic = as.integer(type == "Yes"), age, bmi)))
save_table("menarche", with(MASS::menarche, data.frame(Age, Total, share = Menarche / Total)))
save_table("sleepstudy", transform(
  lme4::sleepstudy, Subject = format_labels("s", Subject), w = 1 / (1 + Days / 3)
))
save_table("cbpp", with(lme4::cbpp, data.frame(
  herd = format_labels("h", herd), period = format_labels("p", period), size,
  share = incidence / size
)))
save_table("penicillin", lme4::Penicillin)
save_table("pastes", lme4::Pastes[c("strength", "batch", "cask")])
save_table("dyestuff", lme4::Dyestuff)
save_table("dyestuff2", lme4::Dyestuff2)
save_table("orthodont", as.data.frame(nlme::Orthodont))

set.seed(1)
n <- 240
draw_uniform <- function(low = 0, high = 1) round(runif(n, low, high), 4)
save_table("additive", within(data.frame(
  a = draw_uniform(), b = draw_uniform(), c = draw_uniform(), idle = draw_uniform(),
  v = draw_uniform(-1, 2), w = draw_uniform(0.2, 3), o = draw_uniform(-1, 1),
  g = sample(c("p", "q", "r"), n, replace = TRUE)
), {
  bump <- 0.2 * c^11 * (10 * (1 - c))^6 + 10 * (10 * c)^3 * (1 - c)^10
  y <- round(2 * sin(pi * a) + exp(2 * b) + bump + rnorm(n), 4)
  y_by <- round(sin(2 * pi * a + as.integer(factor(g))) + v * cos(4 * b) + rnorm(n, sd = 0.5), 4)
  y_te <- round(sin(4 * a) * cos(3 * b) + o + rnorm(n, sd = 0.3), 4)
  rm(bump)
}))

set.seed(2)
save_table("counts", within(data.frame(
  a = draw_uniform(), b = draw_uniform(), exposure = draw_uniform(0.5, 4),
  trials = sample(3:20, n, replace = TRUE)
), {
  eta <- sin(2 * pi * a) + 4 * (b - 0.5)^2
  event <- rbinom(n, 1, plogis(1.5 * eta - 0.5))
  share <- rbinom(n, trials, plogis(eta - 0.5)) / trials
  count <- rpois(n, exposure * exp(eta))
  clumped <- rnbinom(n, size = 3, mu = exposure * exp(eta))
  amount <- signif(rgamma(n, shape = 4, scale = exp(eta) / 4), 5)
  rm(eta)
}))

set.seed(3)
crossed <- expand.grid(person = 1:20, item = 1:12)
draw_effects <- function(levels, sd, r) {
  MASS::mvrnorm(levels, c(0, 0), outer(sd, sd) * matrix(c(1, r, r, 1), 2))
}
u <- draw_effects(20, c(1, 0.6), 0.5)[crossed$person, ] +
  draw_effects(12, c(0.7, 0.5), -0.4)[crossed$item, ]
crossed$x <- draw_uniform(-1, 2)
crossed$y <- round(2 + u[, 1] + (0.5 + u[, 2]) * crossed$x + rnorm(n, sd = 0.6), 4)
save_table("crossed", transform(
  crossed, person = format_labels("p", person), item = format_labels("i", item)
))
