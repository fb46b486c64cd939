"""Between programs and torch: a program as a module, a module as a program, and predictors."""
