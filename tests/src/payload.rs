//! Payloads that either end can make, and so check, from their size alone.

use std::sync::LazyLock;

use bytes::Bytes;

/// A prime, so that a chunk which is lost, repeated or out of place never lines up.
const PERIOD: usize = 65_521;

/// Two periods, so that one can be cut out from any offset.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut period = vec![0; PERIOD];
    fastrand::Rng::with_seed(1).fill(&mut period);
    period.repeat(2)
});

/// Noise of this size. Payloads of neighbouring sizes have nothing in common.
pub fn payload(size: usize) -> Bytes {
    let period = &NOISE[size * 31 % PERIOD..][..PERIOD];
    if size <= PERIOD {
        return Bytes::from_static(&period[..size]);
    }
    Bytes::from(period.repeat(size.div_ceil(PERIOD))).slice(..size)
}
