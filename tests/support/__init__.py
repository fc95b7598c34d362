"""The only code that tests and benchmarks share: harnesses, fakes and builders."""
