"""A package, so that package-scoped browsers close before the tests of other directories run."""
