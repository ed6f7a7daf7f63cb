//! Drives whole protocols against each other, in virtual time, over a fabric that checks them.

mod attachments;
mod back_pressure;
mod batches;
mod calls;
mod fabric;
pub(crate) mod fuzz;
mod golden;
mod half_close;
mod hostile;
mod keepalive;
mod lending;
mod overload;
mod properties;
mod quota;
mod sharing;
mod standing;
mod wheel;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    let default = Config::default();
    // PROPTEST_RNG_SEED and PROPTEST_CASES widen the search.
    let is_set = |name| std::env::var_os(name).is_some();
    Config {
        cases: if is_set("PROPTEST_CASES") { default.cases } else { cases },
        rng_seed: if is_set("PROPTEST_RNG_SEED") { default.rng_seed } else { RngSeed::Fixed(1) },
        failure_persistence: None,
        ..default
    }
}
