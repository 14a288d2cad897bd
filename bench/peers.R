# The peers in R:  Rscript peers.R PEER DIRECTORY, where r_peers.py wrote the job.
# A peer is a list: fit(sample), get_outputs(model), and the number of `fits` per call of `fit`.

arguments <- commandArgs(trailingOnly = TRUE)
get_path <- function(name) file.path(arguments[2], name)
job <- jsonlite::read_json(get_path("job.json"), simplifyVector = TRUE)

read_frame <- function(name) {
  path <- get_path(name)
  values <- matrix(readBin(path, "double", file.size(path) / 8), ncol = length(job$columns))
  frame <- setNames(as.data.frame(values), job$columns)
  if ("g" %in% job$columns) frame$g <- factor(frame$g)
  frame
}
data <- read_frame("data")
samples <- lapply(job$samples, read_frame)
check_data <- head(data, job$checked_rows)
formula <- if (nzchar(job$formula)) as.formula(job$formula)

make_gam_peer <- function(fitter, ...) {
  # Resampled rows keep the original knots, as ours do.
  knots <- if (identical(job$scheme, "pairs")) {
    lapply(data[job$predictors], function(x) quantile(unique(x), seq(0, 1, length.out = job$k)))
  }
  list(
    fit = function(sample) fitter(formula, data = sample, family = job$family, knots = knots, ...),
    get_outputs = function(model) predict(model, check_data, type = "response")
  )
}

# Silvapulle's slopes from an M-estimate, with k by the Hoerl-Kennard iteration.
compute_shrunk_slopes <- function(model) {
  x <- model$x[, -1]
  column_norms <- sqrt(colSums(scale(x, scale = FALSE)^2))
  r <- cor(x)
  p <- ncol(x)
  shrink <- function(k) solve(r + k * diag(p), r %*% (coef(model)[-1] * column_norms))
  update_k <- function(k) p * model$s^2 / sum(shrink(k)^2)
  threshold <- 20 * mean(diag(solve(r)))^-1.3
  k <- update_k(0)
  while (update_k(k) / k - 1 > threshold) k <- update_k(k)
  shrink(update_k(k)) / column_norms
}

peers <- list(
  gam = function() {
    make_gam_peer(mgcv::gam, method = c(reml = "REML", gcv = "GCV.Cp")[[job$method]])
  },
  gam_converged = function() {
    make_gam_peer(mgcv::gam, method = "REML", control = list(newton = list(conv.tol = 1e-9)))
  },
  bam = function() make_gam_peer(mgcv::bam),
  bam_discrete = function() make_gam_peer(mgcv::bam, discrete = TRUE),
  script = function() list(
    fit = function(sample) lapply(split(job$models, seq_len(nrow(job$models))), function(spec) {
      formula <- as.formula(spec$formula)
      rows <- head(sample, spec$row_count)
      model <- if (grepl("|", spec$formula, fixed = TRUE)) {
        lmerTest::lmer(formula, rows)
      } else {
        mgcv::gam(formula, spec$family, rows, method = "REML")
      }
      capture.output(print(summary(model)))
      model
    }),
    get_outputs = function(models) unlist(lapply(models, fitted))
  ),
  rlm = function() {
    samples <<- lapply(samples, function(sample) {
      list(x = cbind(1, as.matrix(sample[job$predictors])), y = sample$y)
    })
    rlm <- MASS::rlm
    list(
      fit = function(sample) rlm(sample$x, sample$y, k = 1.5),
      get_outputs = function(model) {
        scale(check_data[job$predictors], scale = FALSE) %*% compute_shrunk_slopes(model)
      }
    )
  },
  lmrob = function() list(
    fit = function(sample) robustbase::lmrob(formula, sample, k.max = 5000),  # 200 steps can fail
    get_outputs = function(model) predict(model, check_data)
  ),
  lmer = function() list(
    fit = function(sample) suppressMessages(lme4::lmer(formula, sample)),
    get_outputs = function(model) head(fitted(model), job$checked_rows)
  ),
  lmerTest = function() {
    lmer <- lmerTest::lmer
    list(
      fit = function(sample) {
        model <- suppressMessages(suppressWarnings(lmer(formula, sample)))
        coef(summary(model))["x", "Pr(>|t|)"]
      },
      get_outputs = identity
    )
  },
  bootMer = function() {
    model <- lme4::lmer(formula, data)
    list(fit = function(sample) lme4::bootMer(model, lme4::fixef, nsim = 10), fits = 10)
  }
)

peer <- peers[[arguments[1]]]()
times <- NULL
# A peer that takes over 3 s runs once, because its warm-up is negligible.
repeat {
  start <- Sys.time()
  models <- lapply(samples, peer$fit)
  times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
  if (job$once || times[1] > 3 || (length(times) > 1 && sum(times[-1]) > 2)) break
}
result <- list(seconds = min(times) / length(samples) / max(peer$fits, 1))
if (!is.null(peer$get_outputs)) {
  result$outputs <- lapply(models, function(model) as.numeric(peer$get_outputs(model)))
}
jsonlite::write_json(result, get_path("result.json"), auto_unbox = TRUE, digits = NA)
