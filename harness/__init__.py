"""Real brokers, browsers and stations, which tests and benchmarks both drive. It is not shipped."""
