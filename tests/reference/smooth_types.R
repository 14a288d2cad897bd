# Writes smooth_types.json: gam's and lm's results for thin plate splines, ti(), select=TRUE, fx=TRUE,
# ns(), bs() and bs="re". The data are public sets of R's packages datasets, MASS and nlme.
suppressMessages({library(mgcv); library(splines); library(jsonlite)})

tables <- list(
  mcycle = MASS::mcycle, topo = MASS::topo, trees = trees, rock = rock, cars = cars,
  faithful = faithful, quakes = quakes[1:400, ], swiss = swiss, mtcars = mtcars,
  airquality = na.omit(airquality), Boston = MASS::Boston[, c("medv", "lstat", "rm", "dis")],
  Orthodont = transform(as.data.frame(nlme::Orthodont), Subject = factor(as.character(Subject))),
  iris = iris
)

case <- function(table, formula, method = "REML", family = "gaussian", select = FALSE) {
  data <- tables[[table]][, all.vars(as.formula(formula))]
  fit <- gam(as.formula(formula), data = data, method = method, family = family, select = select,
             control = gam.control(newton = list(conv.tol = 1e-9)))
  terms <- summary(fit)$s.table
  list(table = table, formula = formula, method = tolower(method), family = family, select = select,
       fitted = signif(fitted(fit), 7), se = signif(predict(fit, se.fit = TRUE)$se.fit[1:5], 7),
       coef = if (is.null(terms)) I(unname(coef(fit))), edf = sum(fit$edf), criterion = unname(fit$gcv.ubre),
       p_value = if (!is.null(terms)) I(unname(terms[, 4])))
}

cases <- list(
  case("mcycle", 'accel ~ s(times, bs="tp", k=20)'),
  case("faithful", 'eruptions ~ s(waiting, bs="tp")', "ML"),
  case("topo", "z ~ s(x, y)"),
  case("trees", "Volume ~ s(Girth, Height, k=12)", "ML"),
  case("quakes", "depth ~ s(long, lat, k=50)"),
  case("quakes", "stations ~ s(long, lat, k=15) + mag", family = "poisson"),
  case("Boston", "medv ~ s(lstat, rm, dis, k=40)"),
  case("airquality", 'Ozone ~ s(Wind, bs="tp", k=6) + s(Wind, Temp, k=15)'),
  case("iris", "Sepal.Length ~ Species + s(Sepal.Width, Petal.Length, by=Species, k=8)"),
  case("airquality", 'Ozone ~ s(Wind, bs="cr", k=8) + s(Temp, bs="cr", k=8) + ti(Wind, Temp)'),
  case("Boston", "medv ~ ti(lstat) + ti(rm) + ti(lstat, rm)", "ML"),
  case("trees", 'Volume ~ Girth + Height + ti(Girth, Height, bs=c("tp", "ps"), k=c(4, 5))'),
  case("airquality", 'Ozone ~ te(Wind, Temp, bs="tp", k=4)'),
  case("swiss", 'Fertility ~ s(Agriculture, bs="cr", k=6) + s(Education, bs="cr", k=6) + s(Examination, bs="cr", k=6)', select = TRUE),
  case("mtcars", 'mpg ~ s(wt, bs="tp", k=5) + s(drat, qsec, k=8)', select = TRUE),
  case("airquality", "Ozone ~ te(Wind, Temp, k=4)", select = TRUE),
  case("cars", 'dist ~ s(speed, bs="cr", k=5, fx=TRUE)'),
  case("rock", 'perm ~ s(area, bs="cr", k=6) + s(peri, bs="tp", k=4, fx=TRUE)'),
  case("topo", "z ~ s(x, y, k=12, fx=TRUE)"),
  case("mcycle", "accel ~ ns(times, df=8)"),
  case("faithful", "eruptions ~ bs(waiting, df=6)"),
  case("cars", "dist ~ ns(speed, knots=c(10, 15), Boundary.knots=c(7, 22))"),
  case("cars", "dist ~ 0 + bs(speed, knots=15, degree=2, intercept=TRUE)"),
  case("Orthodont", 'distance ~ age + s(Subject, bs="re")')
)

used <- lapply(split(cases, sapply(cases, `[[`, "table")), function(group) {
  names <- unique(unlist(lapply(group, function(case) all.vars(as.formula(case$formula)))))
  as.list(tables[[group[[1]]$table]][, names])
})
write_json(list(tables = used, cases = cases), "smooth_types.json", auto_unbox = TRUE, digits = NA, null = "null")
